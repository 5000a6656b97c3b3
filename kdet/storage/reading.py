"""Reading users' files with errors that name them."""

import itertools
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from kdet.errors import InputError

StrPath = str | os.PathLike[str]

MB = 1 << 20
MAX_FILE_BYTES = 1024 * MB
MAX_YAML_BYTES = 1 * MB
MAX_YAML_VALUES = 200_000  # with aliases written out

_MALFORMED = (ValueError, TypeError, AttributeError, OverflowError, SyntaxError, RecursionError)


class FileError(InputError):
    """A mistake at a place in a file. `line` counts from 1."""

    def __init__(self, path: StrPath, cause: str, line: int | None = None) -> None:
        super().__init__(path, cause, line)
        self.path, self.cause, self.line = path, cause, line

    def __str__(self) -> str:
        return f"{place(self.path, self.line)}: {self.cause}"


def place(path: StrPath, line: int | None) -> str:
    return f"{path}, line {line}" if line else str(path)


@contextmanager
def reading(
    path: Path, kind: str, *also: type[Exception], line: int | None = None
) -> Iterator[None]:
    """Report whatever a parser raises as a `FileError` about `path`."""
    malformed: tuple[type[Exception], ...] = _MALFORMED + also
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise FileError(path, str(error.strerror or error)) from error
    except KeyError as error:
        raise FileError(path, f"not valid {kind}: {error} is missing", line) from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"not valid {error.encoding.upper()} text; save it as UTF-8"
        raise FileError(path, cause, line) from error
    except malformed as error:
        cause = re.sub(r"\s+", " ", str(error))
        line = line or getattr(error, "lineno", None)
        raise FileError(path, f"not valid {kind}: {cause}", line) from error


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    with reading(path, "file"):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) and not stat.S_ISFIFO(status.st_mode):
            raise FileError(path, "not a file")
        if status.st_size > limit:
            raise FileError(path, f"larger than the limit of {limit // MB:,} MB for such a file")
        return path.read_bytes()


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    with reading(path, "text"):
        return read_bytes(path, limit).decode("utf-8-sig")


def numbered_lines(path: Path, limit: int = MAX_FILE_BYTES) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number from 1."""
    lines = enumerate(read_text(path, limit).splitlines(), start=1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def read_json(path: Path, limit: int = MAX_FILE_BYTES) -> Any:
    with reading(path, "JSON"):
        return json.loads(read_bytes(path, limit))


def read_yaml(path: Path, as_text: bool = False) -> dict[str, Any]:
    """A YAML mapping. With `as_text` every value stays a string, so `no` and `007` survive."""
    return parse_yaml(read_bytes(path, MAX_YAML_BYTES), path, as_text)


def parse_yaml(data: bytes, path: Path, as_text: bool = False) -> dict[str, Any]:
    """Like `read_yaml`, for `data` that is a part of the file at `path`."""
    with reading(path, "YAML", yaml.YAMLError):
        try:
            loader = yaml.BaseLoader if as_text else yaml.SafeLoader
            content = _construct(loader(data))
        except yaml.reader.ReaderError as error:
            raise FileError(path, "not valid UTF-8 text; save it as UTF-8") from error
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else None
            raise FileError(path, f"not valid YAML: {error.problem}", line) from error
    if not isinstance(content, dict | None):
        raise FileError(path, "expected lines of the form `key: value`")
    return content or {}


def _construct(loader: yaml.BaseLoader | yaml.SafeLoader) -> Any:
    if (root := loader.get_single_node()) is None:
        return None
    nodes = [root]
    for node in nodes:  # the list grows until it holds every value, with aliases written out
        if isinstance(node, yaml.MappingNode):
            nodes += itertools.chain(*node.value)
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        if len(nodes) > MAX_YAML_VALUES:
            raise ValueError(f"its aliases expand past the limit of {MAX_YAML_VALUES:,} values")
    return loader.construct_document(root)
