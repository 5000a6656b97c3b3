"""Finding users' files, and choosing names that overwrite nothing."""

import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from kdet.storage.reading import FileError, StrPath


def is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def visible_files(
    folder: Path, suffixes: set[str], depth: int | None = None, apart_from: Iterable[Path] = ()
) -> list[Path]:
    """Files with one of `suffixes` in any case, sorted, without hidden ones.

    They lie at most `depth` folders down, or at any depth. Each folder is read once, however many
    links lead to it, and a link to one of `apart_from` is not followed.
    """
    found, ends = [], tuple(suffixes)
    seen, barred = set(), {other.resolve() for other in apart_from}
    starts = [folder]
    for start in starts:  # links join the list, so a folder goes by its own name if it has one
        for parent, folders, names in os.walk(start):
            here, real = Path(parent), Path(parent).resolve()
            if real in seen:
                folders.clear()
                continue
            seen.add(real)
            if len(here.parts) - len(folder.parts) == depth:
                folders.clear()
            folders[:] = sorted(filter(is_visible, folders))
            for link in filter(os.path.islink, (here / name for name in folders)):
                if (target := link.resolve()) not in barred and not real.is_relative_to(target):
                    starts.append(link)
            found += [here / n for n in names if n.lower().endswith(ends) and is_visible(n)]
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
