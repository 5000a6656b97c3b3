"""The train, val and test images of one dataset or several, each of which keeps its own split."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kdet.pipelines.datasets.dividing import divide
from kdet.pipelines.datasets.formats.layout import split_of_dataset
from kdet.pipelines.datasets.records import UNSPLIT, Entry, Record, id_text

log = logging.getLogger(__name__)

ORDER = ("train", UNSPLIT, "val", "test")


class Member(NamedTuple):
    """One dataset's checked images, by the splits that its files state."""

    records: dict[str, list[Record]]
    left_out: dict[str, list[Entry]]


class Splits(NamedTuple):
    """The fields are those of a `Dataset`."""

    splits: dict[str, list[Record]]
    divided: str | None
    stated: dict[str, list[Record]]
    left_out: dict[str, list[Entry]]


def held_out_by_name(members: list[Member], paths: Sequence[Path]) -> list[Member]:
    """Beside a set to train on, pets/valid/ or test.zip is the split that its name says."""
    named = {}
    for n, (member, path) in enumerate(zip(members, paths, strict=True)):
        if member.records.keys() == {UNSPLIT} and split_of_dataset(path) in ("val", "test"):
            named[n] = split_of_dataset(path)
    if not any(_is_trainable(member) for n, member in enumerate(members) if n not in named):
        return members
    members = list(members)
    for n, split in named.items():
        log.info("%s is taken as %s images, by its name", paths[n], split)
        records, left_out = members[n]
        members[n] = Member({split: records[UNSPLIT]}, {split: left_out[UNSPLIT]})
    return members


def _is_trainable(member: Member) -> bool:
    return bool(member.records.get("train") or member.records.get(UNSPLIT))


def joined_splits(members: Sequence[Member], classes: int, has_val: bool = False) -> Splits:
    """A set is divided as it would be alone, if it lacks "train" or "val".

    The exceptions are a lone val or test set beside one that can be trained on, and all sets
    if that or `has_val` brings validation images for them.
    """
    members = [_in_order(member) for member in members]
    trainable = [_is_trainable(member) for member in members]
    held_out = [m for m, is_trainable in zip(members, trainable, strict=True) if not is_trainable]
    has_val |= any(trainable) and any("val" in member.records for member in held_out)
    parts = []
    for member, is_trainable in zip(members, trainable, strict=True):
        if has_val or (any(trainable) and not is_trainable):
            parts.append(_undivided(member))
        else:
            parts.append(_alone(member))
    if len(parts) == 1:
        return parts[0]
    parts = _with_distinct_ids(parts, classes)
    sources = {part.divided for part in parts if part.splits}
    if not sources or None in sources:
        return _concatenated([_as_divided(part) for part in parts], None)
    divided = sources.pop() if len(sources) == 1 else UNSPLIT
    return _concatenated([_renamed(part, part.divided, divided) for part in parts], divided)


def _in_order(member: Member) -> Member:
    records = {name: member.records[name] for name in ORDER if member.records.get(name)}
    return Member(records, member.left_out)


def _undivided(member: Member) -> Splits:
    """Images in no split are for training."""
    whole = Splits(member.records, None, member.records, member.left_out)
    if "train" not in member.records:
        whole = _renamed(whole, UNSPLIT, "train")
    return whole._replace(splits=dict(whole.stated))


def _alone(member: Member) -> Splits:
    names = member.records.keys()
    if not names or ("val" in names and not names.isdisjoint(("train", UNSPLIT))):
        return _undivided(member)
    divided = next(name for name in ("train", "val", UNSPLIT, "test") if name in names)
    splits = member.records | {UNSPLIT: member.records[divided]}
    splits["train"], splits["val"] = divide(splits[UNSPLIT])
    return Splits(splits, divided, member.records, member.left_out)


def _renamed(part: Splits, old: str | None, new: str | None) -> Splits:
    """A stated split under another name."""
    if old is None or new is None:
        return part
    stated = {new if name == old else name: records for name, records in part.stated.items()}
    left_out = {new if name == old else name: entries for name, entries in part.left_out.items()}
    return part._replace(stated=stated, left_out=left_out)


def _as_divided(part: Splits) -> Splits:
    """As if the files stated kdet's division."""
    if part.divided is None:
        return part
    splits = {name: records for name, records in part.splits.items() if name != UNSPLIT}
    return Splits(splits, None, splits, _renamed(part, part.divided, "train").left_out)


def _concatenated(parts: list[Splits], divided: str | None) -> Splits:
    def joined[T](groups: list[dict[str, list[T]]]) -> dict[str, list[T]]:
        names = (name for name in ORDER if any(name in group for group in groups))
        return {name: [item for group in groups for item in group.get(name, ())] for name in names}

    splits, stated = joined([p.splits for p in parts]), joined([p.stated for p in parts])
    return Splits(splits, divided, stated, joined([p.left_out for p in parts]))


def _with_distinct_ids(parts: list[Splits], classes: int) -> list[Splits]:
    """If sets share a split, results name a class by its place in the list.

    If image ids clash there too, each starts with the number of its set, as in 2/17.
    """
    uses = Counter(name for part in parts for name in part.splits)
    ids = Counter(
        key
        for part in parts
        for key in {(name, id_text(r.image_id)) for name, rs in part.splits.items() for r in rs}
    )
    clash = max(ids.values(), default=0) > 1
    by_place: dict[int | str, int] = {label: label for label in range(classes)}

    def renamed(records: list[Record], number: int) -> list[Record]:
        keys = [f"{number}/{record.image_id}" if clash else record.image_id for record in records]
        pairs = zip(records, keys, strict=True)
        return [replace(record, image_id=key, category_ids=by_place) for record, key in pairs]

    for number, part in enumerate(parts, start=1):
        if any(uses[name] > 1 for name in part.splits):
            parts[number - 1] = part._replace(
                splits={name: renamed(records, number) for name, records in part.splits.items()},
                stated={name: renamed(records, number) for name, records in part.stated.items()},
            )
    return parts
