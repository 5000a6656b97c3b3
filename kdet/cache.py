"""The folder for results that are slow to make and safe to delete."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def cache_folder(kind: str) -> Path:
    """Under KDET_CACHE, or else the user's cache folder. `kind` carries the format version."""
    return Path(os.environ.get("KDET_CACHE") or platformdirs.user_cache_dir("kdet"), kind)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write, which becomes `path` only once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
        try:
            yield (partial := Path(scratch, path.name))
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        except OSError as error:
            if error.errno and error.filename is None:  # as from a full disk
                raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
            raise
        partial.replace(path)
