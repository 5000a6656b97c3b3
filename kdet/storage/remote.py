"""Files and folders in object stores, such as gs://bucket/folder, through fsspec."""

import hashlib
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from kdet.errors import InputError
from kdet.storage.atomic import replacing
from kdet.storage.cache import cache_folder
from kdet.storage.paths import local_output
from kdet.storage.reading import FileError, StrPath

log = logging.getLogger(__name__)

CACHE = "remote-1"


def is_remote(path: object) -> bool:
    return isinstance(path, str) and re.match(r"[a-z][a-z0-9]+://", path) is not None


class Remote:
    """A folder in a store. Files go by their names within it, with forward slashes."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url.rstrip("/")
        with self._naming():
            # Others change the folder too, so a listing must never be remembered.
            self.files, self.root = fsspec.url_to_fs(self.url, use_listings_cache=False)

    def listing(self) -> dict[str, str]:
        """For each file, a text that changes when the file does."""
        with self._naming():
            found = self.files.find(self.root, detail=True)
        versions = {
            path.removeprefix(self.root + "/"): self._version(details)
            for path, details in found.items()
            if path.startswith(self.root + "/") and not path.endswith("/")  # that marks a folder
        }
        for name in versions:
            if {"", ".", ".."} & set(re.split(r"[/\\]", name)):
                raise FileError(f"{self.url}/{name}", "this name has no place in a folder")
        return versions

    def download(self, names: Sequence[str], folder: Path) -> None:
        if not names:
            return
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with self._naming():
            self.files.get([*map(self._path, names)], [str(folder / name) for name in names])

    def upload(self, name: str, folder: Path) -> None:
        with self._naming():
            self.files.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
            self.files.put_file(str(folder / name), self._path(name))

    def add(self, names: Sequence[str], folder: Path) -> None:
        """Upload new files, all or none. The deepest go first, as those at the top list them."""
        if taken := sorted(self.listing().keys() & set(names)):
            raise FileError(f"{self.url}/{taken[0]}", "already exists")
        paths = {self._path(name): str(folder / name) for name in names}
        try:
            with self._naming():
                for parent in {path.rpartition("/")[0] for path in paths}:
                    self.files.makedirs(parent, exist_ok=True)
                for _, group in groupby(sorted(paths, key=_depth, reverse=True), _depth):
                    level = list(group)
                    self.files.put([paths[path] for path in level], level)
        except BaseException:
            with suppress(FileError):  # the store may be out of reach
                for name in self.listing().keys() & set(names):
                    self.remove(name)
            raise

    def version(self, name: str) -> str:
        with self._naming():
            details = self.files.info(self._path(name))
        return self._version(details)

    def _version(self, details: dict[str, Any]) -> str:
        if details.keys() <= {"name", "size", "type", "created"}:  # none shows an overwrite
            with self._naming(), suppress(NotImplementedError):
                return _digest([details, self.files.modified(details["name"])])
        return _digest(details)

    def size(self, name: str) -> int | None:
        with self._naming(), suppress(FileNotFoundError):
            return self.files.size(self._path(name))
        return None

    def read(self, name: str) -> bytes | None:
        with self._naming(), suppress(FileNotFoundError):
            return self.files.cat_file(self._path(name))
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._naming():
            self.files.makedirs(self.root, exist_ok=True)
            self.files.pipe_file(self._path(name), content)

    def remove(self, name: str) -> None:
        with self._naming():
            self.files.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}"

    @contextmanager
    def _naming(self) -> Iterator[None]:
        """Turn whatever the store's client raises into an error that names the folder."""
        try:
            yield
        except ImportError as error:
            remedy = "install kdet[gcs]" if self.url.startswith("gs://") else str(error)
            raise InputError(f"{self.url}: {remedy}") from error
        except Exception as error:  # the stores' clients share no base class
            raise FileError(self.url, f"{type(error).__name__}: {error}") from error


def local_folder(path: StrPath) -> Path:
    """`path` itself, or an up-to-date copy of the remote folder."""
    if not is_remote(path):
        return Path(path)
    remote = Remote(str(path))
    if not (versions := remote.listing()):
        raise FileError(path, "no such folder; a remote dataset is given as its folder")
    return _mirrored(remote, versions, remote.url)


def local_file(url: str) -> Path:
    """An up-to-date copy of a remote file."""
    folder, _, name = url.rpartition("/")
    remote = Remote(folder)
    return _mirrored(remote, {name: remote.version(name)}, url) / name


@contextmanager
def uploading(url: str) -> Iterator[Path]:
    """A temporary folder, whose files are uploaded to the folder `url` if the block succeeds.

    Each file that is there already has an empty stand-in, so that code for local folders sees
    which names are taken. Nothing is overwritten. If the upload fails, the local files stay.
    """
    remote = Remote(url)
    taken = remote.listing()
    folder = Path(tempfile.mkdtemp(prefix="kdet-upload-"))
    try:
        for name in taken:
            with suppress(FileExistsError, NotADirectoryError):  # a store may hold both a and a/b
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).touch()
        yield folder
    except BaseException:
        shutil.rmtree(folder)
        raise
    files = {f.relative_to(folder).as_posix(): f for f in folder.rglob("*") if f.is_file()}
    try:
        remote.add(
            [name for name, f in files.items() if name not in taken or f.stat().st_size], folder
        )
    except FileError as error:
        raise InputError(f"{error}. The files to upload are kept in {folder}") from error
    shutil.rmtree(folder)


@contextmanager
def writing_to(out: StrPath) -> Iterator[Path]:
    """The local folder `out`, which need not exist, or `uploading` if it is a URL."""
    if is_remote(out):
        with uploading(str(out)) as folder:
            yield folder
    else:
        yield local_output(out)


def _mirrored(remote: Remote, versions: dict[str, str], key: str) -> Path:
    from filelock import FileLock

    home = cache_folder(CACHE) / _digest(key)
    copy, index = home / "files", home / "versions.json"
    home.mkdir(parents=True, exist_ok=True)

    def note(held: dict[str, str]) -> None:
        with replacing(index) as place:
            place.write_text(json.dumps(held))

    with FileLock(home / "lock"):
        held = json.loads(index.read_text()) if index.exists() else {}
        good = {name for name in versions if held.get(name) == versions[name]}
        for file in copy.rglob("*"):
            if file.is_file() and file.relative_to(copy).as_posix() not in good:
                file.unlink()
        if wanted := [name for name in versions if not (copy / name).exists()]:
            log.info("Copying %d files from %s to %s", len(wanted), remote.url, copy)
            note({name: versions[name] for name in versions.keys() - set(wanted)})
            remote.download(wanted, copy)
            note(versions)
    return copy


def _depth(path: str) -> int:
    return path.count("/")


def _digest(value: Any) -> str:
    text = json.dumps(value, default=str, sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
