"""Unpacking a zip or tar download into the cache."""

import errno
import logging
import lzma
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from kdet.errors import listed
from kdet.storage.atomic import NO_ROOM, scratch_folder
from kdet.storage.cache import cache_folder, file_key
from kdet.storage.reading import MB, FileError, StrPath

log = logging.getLogger(__name__)

MAX_MEMBERS = 2_000_000
MAX_GROWTH = 100  # times the archive's own size
LEAST_ALLOWANCE = 256 * MB  # a small archive may grow to this

_SUFFIX = re.compile(r"\.(zip|tar(\.(gz|bz2|xz))?|tgz)$", re.IGNORECASE)
_UTF8_NAMES = 0x800  # the flag of a zip member
_ENCRYPTED = 0x1
_DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    *(EOFError, ValueError, NotImplementedError, OverflowError),
)


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None  # only a plain file has content
    is_folder: bool


def is_archive(path: StrPath) -> bool:
    return bool(_SUFFIX.search(str(path)))


def unpacked(path: Path) -> Path:
    """The folder with an archive's content, which stands until the archive changes.

    Any other path passes through.
    """
    if not is_archive(path) or not path.is_file():
        return path
    name = _SUFFIX.sub("", path.name).lstrip(".") or "archive"
    folder = cache_folder("archives-1") / file_key(path) / name
    if folder.is_dir():
        return folder
    log.info("Unpacking %s into %s", path, folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(folder.parent, folder) as scratch:
            _extract(path, scratch / name)
            if not folder.is_dir():  # another process may have been quicker
                (scratch / name).rename(folder)
    except FileError:
        raise
    except (OSError, *_DAMAGE) as error:
        if isinstance(error, OSError) and error.errno in (*NO_ROOM, errno.EACCES, errno.EROFS):
            cause = f"cannot be unpacked into {folder}: {error.strerror}; see KDET_CACHE"
            raise FileError(path, cause) from error
        if not folder.is_dir():
            cause = f"the archive is damaged or incomplete: {' '.join(str(error).split()):.200}"
            raise FileError(path, cause) from error
    return folder


def _extract(archive: Path, folder: Path) -> None:
    """Only plain files are written, so no link can lead a later one out of `folder`."""
    folder.mkdir()
    allowance = max(MAX_GROWTH * archive.stat().st_size, LEAST_ALLOWANCE)
    free, total, others = shutil.disk_usage(folder).free, 0, []
    is_zip = archive.suffix.lower() == ".zip"
    for count, member in enumerate(_zip_members(archive) if is_zip else _tar_members(archive), 1):
        total += max(member.size, 0)
        if count > MAX_MEMBERS:
            raise FileError(archive, f"holds more than the limit of {MAX_MEMBERS:,} files")
        if total > allowance:
            limit = f"the limit of {allowance // MB:,} MB for an archive of its size"
            raise FileError(archive, f"unpacks to more than {limit}; unpack it yourself")
        if total > free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        parts = member.name.replace("\\", "/").split("/")
        if ".." in parts or re.match("[A-Za-z]:", parts[0]):
            raise FileError(archive, f"{member.name!r} would be unpacked outside its folder")
        target = folder.joinpath(*parts)  # this drops a leading slash, as tar and unzip do
        if member.is_folder:
            target.mkdir(parents=True, exist_ok=True)
        elif member.open and (source := member.open()):
            target.parent.mkdir(parents=True, exist_ok=True)
            with source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        else:
            others.append(repr(member.name))
    if others:
        log.warning("%s: links and special files are not unpacked: %s", archive, listed(others))


def _zip_members(archive: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as opened:
        for info in opened.infolist():
            if info.flag_bits & _ENCRYPTED:
                raise FileError(archive, "needs a password; unpack it yourself")
            name = info.filename
            if not info.flag_bits & _UTF8_NAMES:
                with suppress(UnicodeError):  # macOS writes UTF-8 names without the flag
                    name = name.encode("cp437").decode()
            content = None if stat.S_ISLNK(info.external_attr >> 16) else partial(opened.open, info)
            yield _Member(name, info.file_size, content, name.endswith(("/", "\\")))


def _tar_members(archive: Path) -> Iterator[_Member]:
    with tarfile.open(archive) as opened:
        for info in opened:
            content = partial(opened.extractfile, info) if info.isfile() else None
            yield _Member(info.name, info.size, content, info.isdir())
