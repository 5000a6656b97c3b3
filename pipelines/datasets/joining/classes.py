"""One class list for several datasets, and the setting that keeps, renames and merges classes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kdet.errors import InputError, listed
from kdet.evaluation.names import composed, pair_names
from kdet.pipelines.datasets.problems import LOOK_ALIKE, Problems
from kdet.pipelines.datasets.records import Record
from kdet.storage.reading import StrPath

ClassChoice = str | Iterable[str] | Mapping[str, str]

OTHERS = "*"  # stands for the classes that a choice does not name
DROPPED = -1


def class_map(choice: ClassChoice) -> dict[str, str]:
    """The new name of each class to keep, from "cat,car=vehicle", a list of such, or a mapping."""
    pairs: Iterable[tuple[object, object]]
    if isinstance(choice, Mapping):
        pairs = choice.items()
    elif isinstance(choice, Iterable):
        items = choice.split(",") if isinstance(choice, str) else choice
        pairs = map(_pair, items)
    else:
        pairs = [(choice, choice)]
    names: dict[str, str] = {}
    for old, new in pairs:
        old, new = _name(old), _name(new)
        if names.setdefault(old, new) != new:
            raise InputError(f"classes: {old!r} cannot become both {names[old]!r} and {new!r}")
    return names


def _pair(item: object) -> tuple[object, object]:
    if isinstance(item, str) and "=" in item:
        old, _, new = item.rpartition("=")
        return old, new
    return item, item


def _name(value: object) -> str:
    if type(value) not in (str, int) or not str(value).strip():
        raise InputError(f"classes: expected names, or pairs such as car=vehicle, not {value!r}")
    return composed(str(value).strip())


def add_names(names: list[str], more: Sequence[str]) -> dict[str, int]:
    """Extend `names` by those of `more` that pair with none. Returns the label of each."""
    distinct = list(dict.fromkeys(map(composed, more)))
    labels = {}
    for name, label in zip(distinct, pair_names(distinct, names), strict=True):
        labels[name] = label if label >= 0 else len(names)
        if label < 0:
            names.append(name)
    return {name: labels[composed(name)] for name in more}


def chosen_classes(names: Sequence[str], choice: dict[str, str]) -> tuple[list[str], np.ndarray]:
    """The new class list, in the order of `choice`, and each old label's new one or `DROPPED`."""
    named = [old for old in choice if old != OTHERS]
    labels = dict(zip(named, pair_names(named, names), strict=True))
    if unknown := [repr(old) for old, label in labels.items() if label < 0]:
        present = listed([repr(name) for name in names], 100)
        raise InputError(f"classes: the data has no {listed(unknown)}; its classes are {present}")
    others = sorted(set(range(len(names))) - set(labels.values()))
    new_labels: dict[str, int] = {}
    table = np.full(len(names), DROPPED, np.int32)
    for old, new in choice.items():
        for label in others if old == OTHERS else [labels[old]]:
            name = names[label] if new == OTHERS else new
            table[label] = new_labels.setdefault(name, len(new_labels))
    return list(new_labels), table


def with_labels(records: Iterable[Record], table: np.ndarray) -> list[Record]:
    """Each label becomes the one that `table` has for it. A `DROPPED` box goes."""
    ids: dict[int, dict[int | str, int]] = {}  # a split's records share theirs
    changed = []
    for record in records:
        if id(old := record.category_ids) not in ids:
            ids[id(old)] = {key: DROPPED if n < 0 else int(table[n]) for key, n in old.items()}
        truth = record.truth._replace(labels=table[record.truth.labels])
        truth = truth.select(truth.labels >= 0)
        changed.append(replace(record, truth=truth, category_ids=ids[id(old)]))
    return changed


def note_look_alikes(names: Sequence[str], dataset: StrPath, problems: Problems) -> None:
    """They may be meant, so they stay apart."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"[\s_]+", " ", name.strip().casefold())].append(name)
    for first, *others in groups.values():
        for other in others:
            remedy = f"to merge them, pass --classes '{other}={first},{OTHERS}'"
            message = f"{first!r} and {other!r} are separate classes; {remedy}"
            problems.add(LOOK_ALIKE, dataset, message)
