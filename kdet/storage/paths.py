"""Finding users' files, and choosing names that overwrite nothing."""

import itertools
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from kdet.storage.reading import FileError, StrPath


class Content(NamedTuple):
    folders: list[Path]
    files: dict[str, list[str]]  # names, by their last suffix in lower case


_remembered: ContextVar[dict[Path, Content] | None] = ContextVar("contents", default=None)


def is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def content_of(folder: Path) -> Content:
    """Without hidden names. It is empty for what is no folder or cannot be read."""
    remembered = _remembered.get()
    if remembered is not None and folder in remembered:
        return remembered[folder]
    content = Content([], defaultdict(list))
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        for entry in entries:
            if not is_visible(name := entry.name):
                continue
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                content.folders.append(folder / name)
            else:
                content.files[name[name.rfind(".") :].lower()].append(name)
    content.folders.sort()
    if remembered is not None:
        remembered[folder] = content
    return content


@contextmanager
def listing_folders_once() -> Iterator[None]:
    """For work that searches the same large folders many times, and writes to none."""
    token = _remembered.set({})
    try:
        yield
    finally:
        _remembered.reset(token)


def visible_files(
    folder: Path, suffixes: set[str], depth: int | None = None, apart_from: Iterable[Path] = ()
) -> list[Path]:
    """Files with one of `suffixes` in any case, sorted, without hidden ones.

    They lie at most `depth` folders down, or at any depth. Each folder is read once, however many
    links lead to it, and a link to one of `apart_from` is not followed.
    """
    found, ends = [], tuple(suffixes)
    seen, barred = set(), {other.resolve() for other in apart_from}
    waiting = deque([folder])
    while waiting:
        here = waiting.popleft()
        if (real := here.resolve()) in seen:
            continue
        seen.add(real)
        content = content_of(here)
        for suffix, names in content.files.items():
            if any(suffix.endswith(end) or end.endswith(suffix) for end in ends):
                found += [here / name for name in names if name.lower().endswith(ends)]
        if len(here.parts) - len(folder.parts) == depth:
            continue
        for inner in content.folders:
            if not inner.is_symlink():
                waiting.appendleft(inner)
            elif (target := inner.resolve()) not in barred and not real.is_relative_to(target):
                waiting.append(inner)  # links go last, so a folder goes by its own name if it can
    return sorted(found, key=lambda path: path.parts)


def local_output(path: StrPath) -> Path:
    """`path`, unless it is a URL. As a `Path`, gs://bucket would mean a local folder `gs:`."""
    if re.match(r"[a-z][a-z0-9]+:/", Path(path).as_posix()):
        url = re.sub(r":/+", "://", Path(path).as_posix(), count=1)
        raise FileError(url, "this cannot be written to a URL; give a local path")
    return Path(path)


def unused_path(path: Path) -> Path:
    """`path`, or the first of name-2, name-3, ... that does not exist."""
    numbered = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
    return next(p for p in itertools.chain([path], numbered) if not os.path.lexists(p))
