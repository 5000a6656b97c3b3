"""Finding and parsing users' files, and choosing names that overwrite nothing."""

import itertools
import json
import os
from pathlib import Path
from typing import Any

import yaml

from kdet.errors import InputError
from kdet.reading import reading


def read_json(path: Path) -> Any:
    with reading(path, "JSON"):
        return json.loads(path.read_bytes())


def read_yaml(path: Path, as_text: bool = False) -> dict[str, Any]:
    """A YAML mapping. With `as_text` every value stays a string, so `no` and `007` survive."""
    with reading(path, "YAML", yaml.YAMLError):
        content = yaml.load(path.read_bytes(), yaml.BaseLoader if as_text else yaml.SafeLoader)
    if not isinstance(content, dict | None):
        raise InputError(f"{path}: expected lines of the form `key: value`")
    return content or {}


def visible_files(folder: Path, suffixes: set[str]) -> list[Path]:
    """Files at any depth with one of `suffixes` in any case, sorted, without hidden ones."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        found += [path for path in paths if path.suffix.lower() in suffixes]
    return sorted(found)


def unused_path(path: Path) -> Path:
    """`path`, or the first of name-2, name-3, ... that does not exist."""
    numbered = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
    return next(p for p in itertools.chain([path], numbered) if not os.path.lexists(p))
