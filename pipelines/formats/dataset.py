"""A dataset's splits, and fitting its classes to a model's."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kdet.errors import InputError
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
        if not any(len(r.truth.labels) for records in splits.values() for r in records):
            raise InputError(f"{path}: no boxes were found in this {format} dataset")
        if {"train", "val"} <= splits.keys():
            return cls(path, format, annotations.class_names, splits)
        divided = next(name for name in ("train", "val", UNSPLIT, "test") if name in splits)
        pool = splits[divided]
        # Ranking by a hash of the name gives the same split on every machine and with every
        # --seed, and nearly the same one after images are added.
        ranked = sorted(range(len(pool)), key=lambda n: _digest(pool[n].path.name))
        count = min(max(round(VAL_SHARE * len(pool)), 1), MAX_VAL_IMAGES)
        splits["val"] = [pool[n] for n in sorted(ranked[:count])]
        splits["train"] = [pool[n] for n in sorted(ranked[count:])]
        splits[divided if divided == "test" else UNSPLIT] = pool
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
        """Like `split`, but "val" of a dataset that kdet divided depends on the model.

        It is every image that the model did not train on. So a test folder is evaluated whole,
        and the folder that the model came from does not leak its training images.
        """
        if name != "val" or self.divided is None:
            return self.split(name)
        pool = self.splits["test" if self.divided == "test" else UNSPLIT]
        seen = set(trained_on.split())
        unseen = [record for record in pool if not seen or image_key(record) not in seen]
        if not unseen:
            raise InputError(f"{self.path}: the model trained on every image; use --split all")
        if len(unseen) < len(pool):
            log.warning("Leaving out %d images that the model trained on", len(pool) - len(unseen))
        elif self.divided == "train":
            return self.split("val")
        return unseen

    def relabelled(self, records: Sequence[Record], class_names: Sequence[str]) -> list[Record]:
        """`records` with labels that index a model's `class_names`. Classes pair by name."""
        index = {name: label for label, name in enumerate(class_names)}
        table = np.array([index.get(name, -1) for name in self.class_names], np.int32)
        used = np.unique(np.concatenate([record.truth.labels for record in records]))
        if unknown := [self.class_names[label] for label in used if table[label] < 0]:
            raise InputError(
                f"{self.path}: the model does not have its classes {_some(unknown)}; "
                f"the model's classes are {_some(class_names)}"
            )
        return [replace(r, truth=r.truth._replace(labels=table[r.truth.labels])) for r in records]


def image_key(record: Record) -> str:
    """Recognises an image after its dataset was moved or relabelled."""
    return _digest(f"{record.path.name}/{record.path.stat().st_size}")


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=6).hexdigest()


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" * (len(names) > 8))
