"""Outputs in a store, URLs where none can be taken, and full disks."""

import errno
import os
from pathlib import Path

import click
import fsspec
import pytest
from click.testing import CliRunner

import kdet
from kdet.cli.console import Commands
from kdet.storage.atomic import replacing
from kdet.storage.paths import unused_path
from kdet.storage.remote import uploading
from tests.helpers.commands import refusal
from tests.helpers.disks import files_limited_to

pytestmark = pytest.mark.one_backend


@pytest.fixture(params=["memory", "file"])
def url(request, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return f"{request.param}://{tmp_path}/out"


def content(url):
    files, root = fsspec.url_to_fs(url)
    return {path.removeprefix(f"{root}/"): files.cat_file(path) for path in files.find(root)}


def test_an_upload_adds_files_and_overwrites_none(url):
    for text in ("first", "second"):
        with uploading(url) as folder:
            (folder / "deep").mkdir(exist_ok=True)
            unused_path(folder / "deep/a [1].txt").write_text(text)
        assert not folder.exists()
    expected = {"deep/a [1].txt": b"first", "deep/a [1]-2.txt": b"second"}
    assert content(url) == expected
    with pytest.raises(kdet.InputError, match="already exists"), uploading(url) as folder:
        (folder / "deep/a [1].txt").write_text("third")
    assert content(url) == expected


def test_a_block_that_fails_uploads_nothing(url):
    with pytest.raises(ZeroDivisionError), uploading(url) as folder:
        (folder / "a").write_text("a")
        raise ZeroDivisionError
    assert content(url) == {} and not folder.exists()


def test_a_failed_upload_leaves_no_part_and_keeps_the_local_files(url, monkeypatch):
    store = type(fsspec.url_to_fs(url)[0])
    put_file = store.put_file

    def put_deep_files(self, local, remote, **options):
        if "deep" not in remote:
            raise ConnectionError("gone")
        put_file(self, local, remote, **options)

    monkeypatch.setattr(store, "put_file", put_deep_files)
    with pytest.raises(kdet.InputError, match="gone") as caught, uploading(url) as folder:
        (folder / "deep").mkdir()
        for name in ("a", "deep/b"):
            (folder / name).write_text(name)
    assert content(url) == {}
    assert str(folder) in str(caught.value) and (folder / "a").read_text() == "a"


def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kdet.InputError, match="memory://b/c: "), replacing(Path("memory://b/c")):
        pass
    assert "to a URL" in refusal("import", "darknet", "a", "b", "--out", "memory://b/c.keras")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_names_the_file_and_leaves_the_old_one(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(OSError) as caught, files_limited_to(100), replacing(path) as place:
        place.write_bytes(bytes(101))
    assert caught.value.filename == str(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG])
@pytest.mark.parametrize("has_number", [True, False])  # TensorFlow's errors have only the text
def test_a_full_disk_is_one_message_in_any_command(number, has_number):
    @click.command()
    def write():
        text = os.strerror(number)
        raise OSError(number, text) if has_number else RuntimeError(f"a; {text} [Op:Save]")

    result = CliRunner().invoke(Commands(commands=[write]), ["write"], catch_exceptions=False)
    assert result.stderr == f"Error: cannot write: {os.strerror(number)}\n"
