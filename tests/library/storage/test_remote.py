"""Datasets and run folders in an object store. fsspec's memory store stands in for a bucket."""

import signal
import sys

import fsspec
import pytest

import kdet
from kdet.pipelines.training.run_folder import claimed
from kdet.storage.remote import local_folder
from tests.helpers.commands import refusal, run
from tests.helpers.runs import after_steps, write_settings

pytestmark = pytest.mark.one_backend


@pytest.fixture
def store():
    files = fsspec.filesystem("memory")
    yield files
    files.rm("/bucket", recursive=True)


def test_a_copy_follows_its_folder_and_fetches_only_what_changed(store):
    store.pipe({"/bucket/set/a [1].txt": b"a", "/bucket/set/b/c": b"c", "/bucket/set2/d": b"d"})
    copy = local_folder("memory://bucket/set")
    kept = (copy / "a [1].txt").stat().st_mtime_ns
    store.rm("/bucket/set/b/c")
    store.pipe("/bucket/set/e", b"old")
    local_folder("memory://bucket/set/")
    store.pipe("/bucket/set/e", b"new")
    assert local_folder("memory://bucket/set") == copy
    found = {path.name: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    assert found == {"a [1].txt": b"a", "e": b"new"}
    assert (copy / "a [1].txt").stat().st_mtime_ns == kept

    store.pipe("/bucket/set/../../outside", b"x")
    with pytest.raises(kdet.InputError, match="has no place in a folder"):
        local_folder("memory://bucket/set")
    assert "no such folder" in refusal("check", "memory://bucket/gone")


def test_a_missing_client_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert "install kdet[gcs]" in refusal("check", "gs://bucket/set")


@pytest.mark.slow
def test_a_run_in_a_store_resumes_and_is_evaluated_there(store, tmp_path, monkeypatch):
    settings = write_settings(tmp_path, epochs=2)
    store.put(str(tmp_path / "data"), "/bucket/data", recursive=True)
    places = {"data": "memory://bucket/data", "out": "memory://bucket/run"}
    after_steps(monkeypatch, lambda _: signal.raise_signal(signal.SIGINT), (0, 4))
    with pytest.raises(KeyboardInterrupt):
        kdet.train(config=settings, **places)
    assert store.exists("/bucket/run/checkpoint/latest.npz")
    assert "already exists" in refusal("train", "--config", settings, "--out", places["out"])

    printed = run("train", "--resume", "--out", places["out"])
    assert run("eval", places["out"], "--data", places["data"]) == printed
    names = {name.split("/")[3] for name in store.find("/bucket/run")}
    assert names == {
        *("best.keras", "last.keras", "config.yaml", "history.csv", "metrics.json"),
        *("logs", "samples", "report.html"),
    }


def test_a_run_that_was_taken_over_writes_no_more(store):
    with claimed("memory://bucket/run", resume=False) as first:
        first.config.write_text("format_version: 1")
        first.publish()
        with claimed("memory://bucket/run", resume=True) as second:
            second.publish()
            first.config.write_text("again")
            with pytest.raises(kdet.InputError, match="another run has taken over"):
                first.publish()
    assert store.cat("/bucket/run/config.yaml") == b"format_version: 1"
