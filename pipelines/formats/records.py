"""What every reader gives, and the checks that every box goes through."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kdet.errors import InputError
from kdet.evaluation.types import Truth, box_areas

log = logging.getLogger(__name__)

UNSPLIT = "all"  # the name of a set of images that the dataset assigns to no split


@dataclass(frozen=True, slots=True)
class Record:
    """One image, with boxes in its upright pixels."""

    path: Path
    size: tuple[int, int]  # height, width
    truth: Truth
    image_id: int | str  # how a COCO results file refers to the image
    category_ids: Mapping[int | str, int]  # and to each class: id to label
    image_label: int = -1  # the class of an image that has a label in place of boxes


class Annotations(NamedTuple):
    class_names: list[str]
    splits: dict[str, list[Record]]  # any of "train", "val", "test", or only UNSPLIT


class Object(NamedTuple):
    """One box as a file states it."""

    box: Sequence[float]
    label: int
    crowd: bool = False
    difficult: bool = False
    area: float | None = None


@dataclass
class Notes:
    """Counts what reading changed or assumed, so that none of it is silent."""

    places: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, what: str, where: object, count: int = 1) -> None:
        if count:
            self.places[what] += [str(where)] * count

    def report(self) -> None:
        for what, places in self.places.items():
            distinct = list(dict.fromkeys(places))
            shown = ", ".join(distinct[:2]) + (", ..." if len(distinct) > 2 else "")
            log.warning("%s: %d (%s)", what, len(places), shown)

    def check_size(self, stated: tuple[float, float], real: tuple[int, int], where: object) -> None:
        if all(stated) and stated != real:
            self.add("Images whose stated size is wrong; the real size is used", where)


def make_truth(
    objects: Sequence[Object], size: tuple[float, float], where: object, notes: Notes
) -> Truth:
    """Clip `objects` to an image of `size`, and drop those with no area."""
    stated = np.array([item.box for item in objects], float).reshape(-1, 4)
    if not np.isfinite(stated).all():
        raise InputError(f"{where}: a box has a coordinate that is not a finite number")
    boxes = np.clip(stated, 0, (size[1], size[0]) * 2)
    areas = box_areas(boxes)
    has_area = areas > 0
    # Less than a pixel is rounding, or a 0 in a file that counts from 1.
    overhanging = has_area & (np.abs(boxes - stated) > 1).any(axis=1)
    notes.add("Boxes clipped to the image", where, int(overhanging.sum()))
    notes.add("Boxes dropped for having no area in the image", where, int((~has_area).sum()))
    truth = Truth(
        boxes,
        np.array([item.label for item in objects], np.int32),
        np.array([item.crowd for item in objects], bool),
        np.array([item.difficult for item in objects], bool),
        np.array([item.area or area for item, area in zip(objects, areas, strict=True)], float),
    )
    return truth.select(has_area)


def ids_from_zero(class_names: Sequence[str]) -> dict[int | str, int]:
    """Category ids for formats that have none."""
    return {label: label for label in range(len(class_names))}
