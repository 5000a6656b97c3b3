"""The classes that a user wants to have reported."""

import difflib
from collections.abc import Iterable

from kdet.errors import InputError, listed
from kdet.evaluation.names import pair_names
from kdet.pipelines.inference.opening import Model

Classes = str | Iterable[str]


def chosen_labels(model: Model, classes: Classes | None) -> list[int]:
    """The labels for "cat,dog" or a list of names, in that order. None means all.

    In a class tree, the classes below a chosen one follow, since a terrier is a dog.
    """
    if classes is None:
        return list(range(len(model.class_names)))
    items = [classes] if isinstance(classes, str) else list(classes)
    names = [name for item in items for name in _names_in(str(item), model.class_names)]
    if not names:
        raise InputError("classes: name at least one")
    labels = dict.fromkeys(_label(name, model.class_names) for name in names)
    for label, parent in enumerate(model.parents):  # a parent comes before its children
        if parent in labels:
            labels[label] = None
    return list(labels)


def _names_in(item: str, known: list[str]) -> list[str]:
    """Commas separate names, unless they are part of one."""
    if item in known:
        return [item]
    return [name.strip() for name in item.split(",") if name.strip()]


def _label(name: str, known: list[str]) -> int:
    if (label := pair_names([name], known)[0]) >= 0:
        return label
    by_lower = {other.lower(): other for other in known}
    if near := difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.7):
        raise InputError(f"the model has no class {name!r}; did you mean {by_lower[near[0]]!r}?")
    raise InputError(f"the model has no class {name!r}; it has {listed(known, 100)}")
