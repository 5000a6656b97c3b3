"""Reading users' files with errors that name them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kdet.errors import InputError

StrPath = str | os.PathLike[str]

_MALFORMED = (ValueError, TypeError, AttributeError, OverflowError, SyntaxError)


@contextmanager
def reading(path: Path, kind: str, *also: type[Exception]) -> Iterator[None]:
    """Report whatever a parser raises as an `InputError` about `path`."""
    malformed: tuple[type[Exception], ...] = _MALFORMED + also
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except KeyError as error:
        raise InputError(f"{path}: not valid {kind}: {error} is missing") from error
    except malformed as error:
        cause = re.sub(r"\s+", " ", str(error))
        raise InputError(f"{path}: not valid {kind}: {cause}") from error


def read_text(path: Path) -> str:
    with reading(path, "UTF-8 text"):
        return path.read_text(encoding="utf-8-sig")


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number from 1."""
    lines = enumerate(read_text(path).splitlines(), start=1)
    return [(number, line.strip()) for number, line in lines if line.strip()]
