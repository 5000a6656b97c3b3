"""Writing files so that a crash never leaves half of one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write, which becomes `path` only once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
        partial = Path(scratch, path.name)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        except OSError as error:
            if error.errno and error.filename is None:  # a full disk's error names no file
                raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
            raise
        partial.replace(path)
