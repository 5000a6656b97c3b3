"""The photos that joined datasets have in common."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from kdet.pipelines.datasets.dividing import ROBOFLOW_MARK, photo_name
from kdet.pipelines.datasets.formats.shared.objects import plain
from kdet.pipelines.datasets.joining.splits import Member
from kdet.pipelines.datasets.near_duplicates import look_alike_groups
from kdet.pipelines.datasets.problems import Problems
from kdet.pipelines.datasets.records import Record

REPEATED = "Images in two of the datasets, which count twice"

SAMPLE = 200  # pairs of a copy and its original that are compared
LEAST_ALIKE = 0.05  # the share of those that must look alike, since most copies are augmented


def note_repeats(
    members: Sequence[Member], splits: dict[str, list[Record]], problems: Problems
) -> None:
    """The images that two datasets bring to one split."""
    sets = Counter(digest for member in members for digest in _digests(member))
    for name, records in splits.items():
        firsts: dict[str, Record] = {}
        for record in records:
            if sets[record.digest] > 1:
                first = firsts.setdefault(record.digest, record)
                if first is not record:
                    message = (
                        f"another dataset has this {name} image too, as {first.path}; "
                        "each copy has only its own dataset's boxes"
                    )
                    problems.add(REPEATED, record.path, message)


def _digests(member: Member) -> set[str]:
    return {record.digest for records in member.records.values() for record in records} - {""}


def roboflow_originals(splits: Iterable[list[Record]]) -> dict[Path, str]:
    """The images that Roboflow made others from, each with the `photo_name` of those copies.

    It turns "my cat.jpg" into "my-cat_jpg.rf.<hash>.jpg". Unrelated sets share names such as
    1.jpg, so the names count only if some of the pictures look alike too.
    """
    records = [record for split in splits for record in split]
    copies = {plain(photo_name(r)): r for r in records if ROBOFLOW_MARK in r.path.name}
    if not copies:
        return {}
    others = (record for record in records if ROBOFLOW_MARK not in record.path.name)
    pairs = [(r, copies[name]) for r in others if (name := plain(r.path.name)) in copies]
    sample = pairs[:: len(pairs) // SAMPLE + 1]
    if sum(_look_alike(*pair) for pair in sample) <= LEAST_ALIKE * len(sample):
        return {}
    return {original.path: photo_name(copy) for original, copy in pairs}


def _look_alike(one: Record, other: Record) -> bool:
    return len(look_alike_groups(["one", "other"], [one.thumbnail, other.thumbnail])) == 1
