"""Darknet's .names, .tree and .map files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kdet.errors import InputError
from kdet.storage.reading import StrPath, numbered_lines


class WordTree(NamedTuple):
    names: list[str]
    parents: list[int]  # -1 at the top


def read_names(path: StrPath) -> list[str]:
    return distinct([line for _, line in numbered_lines(Path(path))])


def distinct(names: Sequence[str]) -> list[str]:
    """Homonyms, which WordNet is full of, get their class index: "crane", "crane (517)"."""
    first = {name: index for index, name in reversed(list(enumerate(names)))}
    return [name if first[name] == n else f"{name} ({n})" for n, name in enumerate(names)]


def read_tree(path: StrPath) -> WordTree:
    """One `name parent_index` line for each class. Parents come first; siblings are adjacent."""
    names: list[str] = []
    parents: list[int] = []
    opened = set()
    for number, line in numbered_lines(Path(path)):
        where = f"{path}, line {number}"
        try:
            name, index = line.rsplit(maxsplit=1)
            parent = int(index)
        except ValueError as error:
            raise InputError(f"{where}: expected `name parent_index`") from error
        if not -1 <= parent < len(names):
            raise InputError(f"{where}: the parent must be -1 or an earlier node, counted from 0")
        if parent in opened and parent != parents[-1]:
            raise InputError(f"{where}: {name} is apart from its siblings; they must be adjacent")
        opened.add(parent)
        names.append(name)
        parents.append(parent)
    if not names:
        raise InputError(f"{path}: the tree is empty")
    return WordTree(distinct(names), parents)


def renamed_by_map(tree: WordTree, path: StrPath, class_names: Sequence[str]) -> WordTree:
    """Name nodes after a dataset's classes. The file has the node of each class, in their order."""
    lines = numbered_lines(Path(path))
    if len(lines) != len(class_names):
        raise InputError(f"{path}: has {len(lines)} lines for {len(class_names)} classes")
    names = [f"{name} ({n})" if name in class_names else name for n, name in enumerate(tree.names)]
    for (number, node), name in zip(lines, class_names, strict=True):
        if not node.isdecimal() or int(node) >= len(names) or names[int(node)] in class_names:
            raise InputError(f"{path}, line {number}: {node} is not an unused node of the tree")
        names[int(node)] = name
    return tree._replace(names=names)


def tree_text(tree: WordTree) -> str:
    """The text of a .tree file. Spaces become "_", since Darknet ends a name at the first one."""
    names = ["_".join(name.split()) for name in tree.names]
    return "".join(f"{name} {parent}\n" for name, parent in zip(names, tree.parents, strict=True))
