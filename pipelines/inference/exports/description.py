"""What every export says about itself, in any format, and the numbering of its versions."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kdet.evaluation.types import Detections
from kdet.pipelines.images.tiles import Size
from kdet.sizes import check_size
from kdet.storage.reading import FileError, reading

if TYPE_CHECKING:
    from kdet.detectors.base import Detector

# Version 1 had `trained_on` and no `report_threshold`, and `serving_default` gave the long list.
FORMAT_VERSION = 2
DESCRIPTION = "assets.extra/kdet.json"  # its place in a SavedModel
INCOMPLETE = "the export is incomplete or damaged"
DEFAULT_SCORE = 0.3  # for a model without a `report_threshold`


class Thresholds(NamedTuple):
    """Those of an export's graph, which may differ from the detector's."""

    score_threshold: float  # of the long list, so nothing below it can be had
    report_threshold: float  # where the default outputs cut that list
    nms_threshold: float


_COPIED = (
    *("name", "class_names", "image_size", "resize", "tile", "max_detections"),
    *("parents", "search_size", "max_proposals", "bit_depth"),
)
# What earlier SavedModels lack. Their graph resizes.
_ABSENT = {
    "trained_on": "",
    "training_images": 0,
    "report_threshold": None,
    "resize": "letterbox",
    "tile": None,
    "bit_depth": 16,
}


class Export:
    """One version of an export, with its `Thresholds` and the attributes of its detector."""

    format_version: int
    name: str
    class_names: list[str]
    image_size: Size
    resize: str
    tile: Size | None = None
    score_threshold: float
    report_threshold: float | None
    nms_threshold: float
    max_detections: int
    parents: Sequence[int]
    search_size: int
    max_proposals: int
    bit_depth: int
    trained_on: str
    training_images: int  # how many there were

    def __init__(self, description: str, file: Path) -> None:
        with reading(file, "JSON"):
            settings = _ABSENT | json.loads(description)
            if (version := settings["format_version"]) > FORMAT_VERSION:
                raise FileError(file, f"has format version {version}; upgrade kdet to open it")
            self.format_version = version
            for key in (*_COPIED, *Thresholds._fields, "trained_on", "training_images"):
                check_size(key, settings[key])
                setattr(self, key, settings[key])
            self.image_size = _sides(self.image_size)
            self.tile = _sides(self.tile) if self.tile else None
            self.score_threshold = float(self.score_threshold)
            self.nms_threshold = float(self.nms_threshold)
            if self.report_threshold is not None:
                self.report_threshold = float(self.report_threshold)
            self.class_names = list(map(str, self.class_names))

    def detect_in(self, source: Path | np.ndarray) -> tuple[Size, Detections]:
        """A picture's upright size, and all above `score_threshold`, whatever the export's cut."""
        raise NotImplementedError


def describe(model: "Detector", thresholds: Thresholds) -> dict[str, Any]:
    attributes = {key: getattr(model, key) for key in _COPIED} | thresholds._asdict()
    attributes["training_images"] = len(model.trained_on.split())
    attributes |= {"parents": [*map(int, model.parents)], "needs_proposals": model.search_size > 0}
    return {"format_version": FORMAT_VERSION, **attributes}


def unpadded(found: dict[str, Any]) -> list[Detections]:
    """Each image's first "count" rows of a batch's outputs."""
    columns = (np.asarray(found[key]) for key in ("count", *Detections._fields))
    return [Detections(*rows).select(slice(count)) for count, *rows in zip(*columns, strict=True)]


def versions(folder: Path) -> list[Path]:
    """An export folder's numbered entries, oldest first."""
    numbered = (path for path in folder.iterdir() if path.name.isdecimal())
    return sorted(numbered, key=lambda path: int(path.name))


def _sides(size: Sequence[int]) -> Size:
    height, width = map(int, size)
    return height, width
