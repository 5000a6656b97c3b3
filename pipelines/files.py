"""Finding and parsing users' files, and choosing names that overwrite nothing."""

import itertools
import json
import os
from pathlib import Path
from typing import Any

import yaml

from kdet.reading import MB, FileError, read_bytes, reading

MAX_YAML_BYTES = 1 * MB
MAX_YAML_VALUES = 200_000  # with aliases written out


def read_json(path: Path) -> Any:
    with reading(path, "JSON"):
        return json.loads(read_bytes(path))


def read_yaml(path: Path, as_text: bool = False) -> dict[str, Any]:
    """A YAML mapping. With `as_text` every value stays a string, so `no` and `007` survive."""
    with reading(path, "YAML", yaml.YAMLError):
        try:
            loader = yaml.BaseLoader if as_text else yaml.SafeLoader
            content = _construct(loader(read_bytes(path, MAX_YAML_BYTES)))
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
    for node in nodes:  # which grows, to all that the aliases stand for
        if isinstance(node, yaml.CollectionNode):
            is_mapping = isinstance(node, yaml.MappingNode)
            nodes += itertools.chain(*node.value) if is_mapping else node.value
        if len(nodes) > MAX_YAML_VALUES:
            raise ValueError(f"its aliases expand past the limit of {MAX_YAML_VALUES:,} values")
    return loader.construct_document(root)


def is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def visible_files(folder: Path, suffixes: set[str], depth: int | None = None) -> list[Path]:
    """Files with one of `suffixes` in any case, sorted, without hidden ones.

    They lie at most `depth` folders down, or at any depth.
    """
    found, ends = [], tuple(suffixes)
    for parent, folders, names in os.walk(folder, followlinks=True):
        here, real = Path(parent), Path(parent).resolve()
        at_bottom = len(here.parts) - len(folder.parts) == depth
        folders[:] = [
            name
            for name in ([] if at_bottom else folders)
            if is_visible(name) and not real.is_relative_to((here / name).resolve())  # a loop
        ]
        wanted = [name for name in names if name.lower().endswith(ends)]
        found += [here / name for name in wanted if is_visible(name)]
    return sorted(found, key=lambda path: path.parts)


def unused_path(path: Path) -> Path:
    """`path`, or the first of name-2, name-3, ... that does not exist."""
    numbered = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
    return next(p for p in itertools.chain([path], numbered) if not os.path.lexists(p))
