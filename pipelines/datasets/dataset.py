"""A dataset's splits, and fitting its classes to a model's."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kdet.errors import InputError, listed
from kdet.evaluation.names import pair_names
from kdet.pipelines.datasets.dividing import (
    ROBOFLOW_MARK,
    divide_by_name,
    photo_name,
    short_hash,
)
from kdet.pipelines.datasets.joining.overlap import roboflow_originals
from kdet.pipelines.datasets.joining.request import Request
from kdet.pipelines.datasets.problems import ONLY_IN_VAL, Problems
from kdet.pipelines.datasets.records import UNSPLIT, Entry, Record

log = logging.getLogger(__name__)

SHARED = "Images shared between splits"
NOT_TRAINED_ON = "Images in both train and val, left out of training"
ROBOFLOW_SHARED = "Roboflow copies of one photo in two splits"
ROBOFLOW_NOT_TRAINED_ON = "Roboflow copies of a val photo, left out of training"


@dataclass(frozen=True, repr=False)
class Dataset:
    path: Path  # of the first, if several were joined
    format: str  # such as "COCO", or "COCO+VOC" for several
    class_names: list[str]
    splits: dict[str, list[Record]]
    divided: str | None = None  # the set that kdet cut into "train" and "val", if it had to
    stated: dict[str, list[Record]] = field(default_factory=dict)  # the splits before that
    left_out: dict[str, list[Entry]] = field(default_factory=dict)  # missing or damaged images
    problems: Problems = field(default_factory=Problems)
    val_path: Path | None = None  # of a separate validation set
    roboflow_copies: frozenset[Path] = frozenset()  # "train" images that show a "val" photo
    request: Request = field(default_factory=Request)  # how to read it again

    @property
    def is_joined(self) -> bool:
        return len(self.request.data) > 1

    @property
    def name(self) -> str:
        """What messages call it."""
        return " + ".join(self.request.data) if self.is_joined else str(self.path)

    def __repr__(self) -> str:
        names = [name for name in ("train", "val", "test") if name in self.splits]
        sizes = ", ".join(f"{len(self.splits[name])} {name}" for name in names)
        how = " (a seeded split)" if self.divided else ""
        empty = sum(not len(r.truth.labels) for records in self.stated.values() for r in records)
        counts = {"without objects": empty, "left out": sum(map(len, self.left_out.values()))}
        how += "".join(f", {count} {what}" for what, count in counts.items() if count)
        return f"{self.name}: {self.format}, {len(self.class_names)} classes, {sizes} images{how}"

    def split(self, name: str) -> list[Record]:
        """A split's records. "train" comes without copies of "val" images, unless all are."""
        if not self.splits.get(name):
            present = ", ".join(name for name, records in self.splits.items() if records)
            raise InputError(f"{self.name}: there are no {name} images; it has {present}")
        if name != "train":
            return list(self.splits[name])
        records = _without(self.splits["train"], self.splits["val"])
        return [record for record in records if record.path not in self.roboflow_copies]

    def used_splits(self) -> dict[str, list[Record]]:
        """Train, val and test, with no set beside the two parts that it is divided into."""
        names = ("train", "val") if self.divided == "test" else ("train", "val", "test")
        return {name: self.splits[name] for name in names if name in self.splits}

    def with_name_split(self) -> "Dataset":
        """The dataset as the first release's runs saw it.

        It is divided by base names alone, and trains on Roboflow's copies of "val" photos.
        """
        if self.divided is None:
            return replace(self, roboflow_copies=frozenset()) if self.roboflow_copies else self
        train, val = divide_by_name(self.splits[UNSPLIT])
        return replace(self, splits=self.splits | {"train": train, "val": val})

    def unreadable(self, name: str) -> list[Entry]:
        """The images that were left out of a split, or of the set that it was cut from."""
        source = self.divided if name in ("train", "val", UNSPLIT) else None
        return self.left_out.get(source or name, [])

    def evaluation_split(self, name: str, trained_on: str = "") -> list[Record]:
        """Like `split`, but never silent about images that the model trained on."""
        records = self.split(name)
        if name == "train" or not trained_on:
            return records
        seen = set(trained_on.split())
        unseen = [record for record in records if image_key(record) not in seen]
        if known := len(records) - len(unseen):
            log.warning("The model trained on %d of these %d images", known, len(records))
        if self.divided:
            names = {key.partition(":")[0] for key in seen}
            uses = Counter(record.path.name for record in self.splits[UNSPLIT])
            own_names = [record.path.name for record in unseen if uses[record.path.name] == 1]
            if namesakes := sum(short_hash(name) in names for name in own_names):
                message = "%d of these images are named like ones that the model trained on"
                log.warning(message, namesakes)
        return records

    def relabelled(
        self, records: Sequence[Record], class_names: Sequence[str], partly: bool = False
    ) -> list[Record]:
        """`records` with labels that index a model's `class_names`. Classes pair by name.

        With `partly`, the boxes of classes that the model lacks are left out, unless all are.
        """
        table = np.array(pair_names(self.class_names, class_names), np.int32)
        used = np.unique(np.concatenate([record.truth.labels for record in records]))
        if unknown := [self.class_names[label] for label in used if table[label] < 0]:
            lack = f"{self.name}: the model does not have its classes {_some(unknown)}"
            if not partly or len(unknown) == len(used):
                raise InputError(f"{lack}; the model's classes are {_some(class_names)}")
            log.warning("%s, so their boxes are left out; --classes can rename them", lack)
        labels = ((r, r.truth._replace(labels=table[r.truth.labels])) for r in records)
        return [replace(r, truth=t.select(t.labels >= 0) if unknown else t) for r, t in labels]


def with_notes(dataset: Dataset) -> Dataset:
    """Note what the splits share or lack, and which Roboflow copies to leave out of training."""
    splits, originals = dataset.stated, {}
    if dataset.is_joined:  # each set was divided alone, so a photo may be on both sides
        splits = dataset.used_splits()
        originals = roboflow_originals(splits.values())
    _note_shared(splits, dataset.problems)
    copies = _note_roboflow_copies(splits, originals, dataset.problems)
    dataset = replace(dataset, roboflow_copies=copies)
    if dataset.splits.get("train") and dataset.splits.get("val"):
        _note_classes_only_in_val(dataset)
    return dataset


def _without(records: list[Record], others: list[Record]) -> list[Record]:
    """Drop copies of `others`. If that leaves no boxes, keep all: it is a test of overfitting."""
    taken = {record.digest for record in others} - {""}
    rest = [record for record in records if record.digest not in taken]
    return rest if any(len(record.truth.labels) for record in rest) else records


def _note_shared(splits: dict[str, list[Record]], problems: Problems) -> None:
    train = splits.get("train", [])
    spared = len(_without(train, splits.get("val", []))) < len(train)
    for (name, records), (later, others) in itertools.combinations(splits.items(), 2):
        paths = {record.digest: record.path for record in records if record.digest}
        dropped = spared and {name, later} == {"train", "val"}
        for record in (record for record in others if record.digest in paths):
            message = f"this {later} image is shared with {name}, as {paths[record.digest]}"
            if dropped:
                message += "; it is left out of training"
            problems.add(NOT_TRAINED_ON if dropped else SHARED, record.path, message)


def _note_roboflow_copies(
    splits: dict[str, list[Record]], originals: dict[Path, str], problems: Problems
) -> frozenset[Path]:
    """Returns the "train" images to leave out. Copies with equal bytes are `_note_shared`'s."""

    def photo_of(record: Record) -> str | None:
        if ROBOFLOW_MARK in record.path.name:
            return photo_name(record)
        return originals.get(record.path)

    left_out: frozenset[Path] = frozenset()
    for (name, records), (later, others) in itertools.combinations(splits.items(), 2):
        photos = {photo_of(r): r.path for r in others if photo_of(r) is not None}
        exact = {record.digest for record in others} - {""}
        rest = [record for record in records if record.digest not in exact]
        copies = [record for record in rest if photo_of(record) in photos]
        # If most would go, the names may not tell the photos apart: image_jpg.rf.<hash>.jpg.
        boxed = [sum(len(r.truth.labels) > 0 for r in group) for group in (copies, rest)]
        dropped = (name, later) == ("train", "val") and 2 * boxed[0] <= boxed[1] and boxed[1] > 0
        if dropped:
            left_out = frozenset(record.path for record in copies)
        for record in copies:
            twin = photos[photo_of(record)]
            message = f"this {name} image is a Roboflow copy of the same photo as {twin} in {later}"
            if record.path in originals:
                message = (
                    f"this {name} image is the original of the Roboflow copy {twin} in {later}"
                )
            if dropped:
                message += "; it is left out of training"
            problems.add(
                ROBOFLOW_NOT_TRAINED_ON if dropped else ROBOFLOW_SHARED, record.path, message
            )
    return left_out


def _note_classes_only_in_val(dataset: Dataset) -> None:
    train, val = (
        Counter(np.concatenate([record.truth.labels for record in dataset.split(name)]).tolist())
        for name in ("train", "val")
    )
    for label in sorted(val.keys() - train.keys()):
        name = dataset.class_names[label]
        message = f"the class {name!r} has no box in train, and {val[label]} in val"
        dataset.problems.add(ONLY_IN_VAL, dataset.val_path or dataset.path, message)


def image_key(record: Record) -> str:
    """Recognises an image after its dataset was moved or relabelled."""
    return f"{short_hash(record.path.name)}:{record.path.stat().st_size}"


def _some(names: Sequence[str]) -> str:
    return listed([repr(name) for name in names])
