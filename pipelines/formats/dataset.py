"""A dataset's splits, and fitting its classes to a model's."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kdet.errors import InputError
from kdet.evaluation.names import pair_names
from kdet.pipelines.formats.records import UNSPLIT, Annotations, Record

log = logging.getLogger(__name__)

VAL_SHARE = 0.2
MAX_VAL_IMAGES = 5000


@dataclass(frozen=True, repr=False)
class Dataset:
    path: Path
    format: str
    class_names: list[str]
    splits: dict[str, list[Record]]
    divided: str | None = None  # the set that kdet cut into "train" and "val", if it had to

    @classmethod
    def from_annotations(cls, path: Path, format: str, annotations: Annotations) -> "Dataset":
        splits = {name: records for name, records in annotations.splits.items() if records}
        boxes = [
            r.truth.boxes for records in splits.values() for r in records if r.truth.boxes.size
        ]
        if not boxes:
            raise InputError(f"{path}: no boxes were found in this {format} dataset")
        if all(part.max() <= 1.5 for part in boxes):
            raise InputError(f"{path}: the boxes are fractions of the image; {format} needs pixels")
        if {"train", "val"} <= splits.keys():
            return cls(path, format, annotations.class_names, splits)
        divided = next(name for name in ("train", "val", UNSPLIT, "test") if name in splits)
        pool = splits[divided]
        # Ranking by a hash of the name gives the same split on every machine and with every
        # --seed, and nearly the same one after images are added. Roboflow's augmented copies,
        # photo.rf.<hash>.jpg, stay together.
        keys = [_digest(record.path.name.partition(".rf.")[0]) for record in pool]
        ranked = sorted(set(keys))
        held_out = set(ranked[: min(max(round(VAL_SHARE * len(ranked)), 1), MAX_VAL_IMAGES)])
        splits["val"] = [r for r, key in zip(pool, keys, strict=True) if key in held_out]
        splits["train"] = [r for r, key in zip(pool, keys, strict=True) if key not in held_out]
        splits[UNSPLIT] = pool
        return cls(path, format, annotations.class_names, splits, divided)

    def __repr__(self) -> str:
        sizes = ", ".join(
            f"{len(self.splits[n])} {n}" for n in ("train", "val", "test") if n in self.splits
        )
        how = " (a seeded split)" if self.divided else ""
        return f"{self.path}: {self.format}, {len(self.class_names)} classes, {sizes} images{how}"

    def split(self, name: str) -> list[Record]:
        if not self.splits.get(name):
            present = ", ".join(name for name, records in self.splits.items() if records)
            raise InputError(f"{self.path}: there are no {name} images; it has {present}")
        return self.splits[name]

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
            log.warning(
                "%d of these images are named like ones that the model trained on", namesakes
            )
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


def image_key(record: Record) -> str:
    """Recognises an image after its dataset was moved or relabelled."""
    return f"{_digest(record.path.name)}:{record.path.stat().st_size}"


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=6).hexdigest()


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" * (len(names) > 8))
