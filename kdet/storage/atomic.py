"""Writing files so that a crash or a full disk never leaves half of one."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kdet.errors import InputError
from kdet.storage.paths import local_output

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write, which becomes `path` only once it is whole and on the disk."""
    local_output(path).parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(path.parent, path) as scratch:
        partial = scratch / path.name
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)


@contextmanager
def scratch_folder(parent: Path, goal: Path) -> Iterator[Path]:
    """A hidden folder in `parent` for work on `goal`, which a full disk's error then names."""
    try:
        with (
            tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as scratch,
            raising_no_room(),
        ):
            yield Path(scratch)
    except OSError as error:
        is_hidden = error.errno in NO_ROOM and ".partial-" in f"{error.filename}{error.filename2}"
        if error.errno and (error.filename is None or is_hidden):
            raise OSError(error.errno, os.strerror(error.errno), str(goal)) from error
        raise


@contextmanager
def raising_no_room() -> Iterator[None]:
    """Turn a library's own error about a full disk, which has only its text, into an OSError."""
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:
        for number in NO_ROOM:
            if os.strerror(number) in str(error):
                raise OSError(number, os.strerror(number)) from error
        raise
