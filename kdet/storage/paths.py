"""Finding users' files, and choosing names that overwrite nothing."""

import itertools
import os
import re
from pathlib import Path

from kdet.storage.reading import FileError, StrPath


def is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def visible_files(folder: Path, suffixes: set[str], depth: int | None = None) -> list[Path]:
    """Files with one of `suffixes` in any case, sorted, without hidden ones.

    They lie at most `depth` folders down, or at any depth.
    """
    found, ends = [], tuple(suffixes)
    for parent, folders, names in os.walk(folder, followlinks=True):
        here, real = Path(parent), Path(parent).resolve()
        if len(here.parts) - len(folder.parts) == depth:
            folders.clear()
        # A link to a folder above this one would be followed for ever.
        visible = filter(is_visible, folders)
        folders[:] = [name for name in visible if not real.is_relative_to((here / name).resolve())]
        found += [here / name for name in names if name.lower().endswith(ends) and is_visible(name)]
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
