"""A dataset's splits, and fitting its classes to a model's."""

import hashlib
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kdet.errors import InputError, listed
from kdet.evaluation.names import pair_names
from kdet.pipelines.datasets.problems import Problems
from kdet.pipelines.datasets.records import UNSPLIT, Entry, Record

log = logging.getLogger(__name__)

VAL_SHARE = 0.2
MAX_VAL_IMAGES = 5000

SHARED = "Images shared between splits"
NOT_TRAINED_ON = "Images in both train and val, left out of training"


@dataclass(frozen=True, repr=False)
class Dataset:
    path: Path
    format: str
    class_names: list[str]
    splits: dict[str, list[Record]]
    divided: str | None = None  # the set that kdet cut into "train" and "val", if it had to
    stated: dict[str, list[Record]] = field(default_factory=dict)  # the splits before that
    left_out: dict[str, list[Entry]] = field(default_factory=dict)  # missing or damaged images
    problems: Problems = field(default_factory=Problems)
    val_path: Path | None = None  # of a separate validation set

    def __repr__(self) -> str:
        names = [name for name in ("train", "val", "test") if name in self.splits]
        sizes = ", ".join(f"{len(self.splits[name])} {name}" for name in names)
        how = " (a seeded split)" if self.divided else ""
        empty = sum(not len(r.truth.labels) for records in self.stated.values() for r in records)
        counts = {"without objects": empty, "left out": sum(map(len, self.left_out.values()))}
        how += "".join(f", {count} {what}" for what, count in counts.items() if count)
        return f"{self.path}: {self.format}, {len(self.class_names)} classes, {sizes} images{how}"

    def split(self, name: str) -> list[Record]:
        """A split's records. "train" comes without copies of "val" images, unless all are."""
        if not self.splits.get(name):
            present = ", ".join(name for name, records in self.splits.items() if records)
            raise InputError(f"{self.path}: there are no {name} images; it has {present}")
        return _without(self.splits[name], self.splits["val"] if name == "train" else [])

    def with_name_split(self) -> "Dataset":
        """The dataset divided by base names alone, as the runs of the first release saw it."""
        if self.divided is None:
            return self
        train, val = _divide(self.splits[UNSPLIT])
        return replace(self, splits=self.splits | {"train": train, "val": val})

    def unreadable(self, name: str) -> list[Entry]:
        """The images that were left out of a split, or of the set that it was cut from."""
        source = self.divided if name in ("train", "val", UNSPLIT) else None
        return self.left_out.get(source or name, [])

    def evaluation_split(self, name: str, trained_on: str = "") -> list[Record]:
        """Like `split`, but never silent about images that the model trained on.

        "val" of a dataset that kdet divided is every image that the model has not seen. So a test
        folder is evaluated whole, and the folder that the model came from does not leak.
        """
        open_choice = name == "val" and self.divided is not None
        records = self.split(UNSPLIT if open_choice else name)
        seen = set(trained_on.split())
        unseen = [record for record in records if not seen or image_key(record) not in seen]
        known = len(records) - len(unseen)
        if not open_choice:
            if known and name != "train":
                log.warning("The model trained on %d of these images", known)
            return records
        if not unseen:
            raise InputError(
                f"{self.path}: the model trained on every image; --split all evaluates them anyway"
            )
        if known:
            log.warning("Leaving out %d images that the model trained on", known)
        elif self.divided == "train":
            unseen = self.split("val")
        names = {key.partition(":")[0] for key in seen}
        if namesakes := sum(_digest(record.path.name) in names for record in unseen):
            message = "%d of these images are named like ones that the model trained on"
            log.warning(message, namesakes)
        return unseen

    def relabelled(self, records: Sequence[Record], class_names: Sequence[str]) -> list[Record]:
        """`records` with labels that index a model's `class_names`. Classes pair by name."""
        table = np.array(pair_names(self.class_names, class_names), np.int32)
        used = np.unique(np.concatenate([record.truth.labels for record in records]))
        if unknown := [self.class_names[label] for label in used if table[label] < 0]:
            raise InputError(
                f"{self.path}: the model does not have its classes {_some(unknown)}; "
                f"the model's classes are {_some(class_names)}"
            )
        return [replace(r, truth=r.truth._replace(labels=table[r.truth.labels])) for r in records]


def with_train_and_val(dataset: Dataset) -> Dataset:
    """Put freshly read splits in order, and divide one if there is no "train" or no "val"."""
    names = [name for name in ("train", UNSPLIT, "val", "test") if dataset.splits.get(name)]
    stated = {name: dataset.splits[name] for name in names}
    if UNSPLIT in stated and "val" in stated and "train" not in stated:
        stated = {"train": stated.pop(UNSPLIT), **stated}
        dataset.left_out["train"] = dataset.left_out.pop(UNSPLIT)
    _note_shared(stated, dataset.problems)
    splits, divided = dict(stated), None
    if splits and not {"train", "val"} <= splits.keys():
        divided = next(name for name in ("train", "val", UNSPLIT, "test") if name in splits)
        splits[UNSPLIT] = splits[divided]
        splits["train"], splits["val"] = _divide(splits[UNSPLIT])
    return replace(dataset, splits=splits, divided=divided, stated=stated)


def _divide(pool: list[Record]) -> tuple[list[Record], list[Record]]:
    """Train and val. Ranking by a hash of the name gives the same split on every machine and
    with every --seed, and nearly the same one after images are added.

    Copies of a file stay together, and so do Roboflow's augmented ones, photo.rf.<hash>.jpg.
    """
    own = [_digest(record.path.name.partition(".rf.")[0]) for record in pool]
    first: dict[str, str] = {}
    keys = [first.setdefault(r.digest or key, key) for r, key in zip(pool, own, strict=True)]
    if len(first) <= 1:  # all are copies of one image, so only their names can divide them
        keys = own
    ranked = sorted(set(keys))
    held_out = set(ranked[: min(max(round(VAL_SHARE * len(ranked)), 1), MAX_VAL_IMAGES)])
    pairs = list(zip(pool, keys, strict=True))
    return [r for r, k in pairs if k not in held_out], [r for r, k in pairs if k in held_out]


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


def image_key(record: Record) -> str:
    """Recognises an image after its dataset was moved or relabelled."""
    return f"{_digest(record.path.name)}:{record.path.stat().st_size}"


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=6).hexdigest()


def _some(names: Sequence[str]) -> str:
    return listed([repr(name) for name in names])
