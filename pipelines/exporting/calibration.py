"""int8 from training images, which set its ranges and show how much must stay in float."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kdet.detectors.base import Detector
from kdet.evaluation.types import Detections, overlaps
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.records import Record
from kdet.pipelines.images.canvas import fitted
from kdet.pipelines.images.pillow_files import upright_pixels
from kdet.pipelines.images.tiles import cut
from kdet.pipelines.inference.exports.portable import PortableModel
from kdet.pipelines.portable.formats import Format

log = logging.getLogger(__name__)

MOST_IMAGES = 100
COMPARED_IMAGES = 32
FLOAT_SHARES = (0.0, 0.04, 0.12, 0.25, 0.5)  # of the layers, tried in turn
MOST_DRIFT = 0.05  # beyond that of rounding only the weights


def quantize(file: Path, format: Format, canvases: np.ndarray) -> None:
    """Rewrite a float file in int8, with as few layers in float as keep its detections in place."""

    def detections() -> list[Detections]:
        return list(map(PortableModel(file, format).detect_on_canvas, compared))

    def drift_with(float_share: float) -> float:
        file.write_bytes(quantized(float_share))
        return drift(detections(), expected)

    compared = canvases[_spread(len(canvases), COMPARED_IMAGES)]
    expected = detections()
    quantized = format.for_writing().quantizer(file.read_bytes(), canvases[:, None])
    allowed = drift_with(1.0) + MOST_DRIFT
    share = next((share for share in FLOAT_SHARES if drift_with(share) <= allowed), 1.0)
    if share == 1.0:
        file.write_bytes(quantized(share))
        log.warning("int8 arithmetic moves this model's boxes, so only its weights are in int8")
    elif share:
        log.info("The first %.0f%% of the layers compute in float, for accuracy", 100 * share)


def drift(found: Sequence[Detections], expected: Sequence[Detections]) -> float:
    """The mean change of a detection's score plus half its loss of IoU. Sure ones count most."""
    total = weight = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        iou = overlaps(theirs.boxes, ours.boxes)[1] * (theirs.labels[:, None] == ours.labels)
        changes = np.abs(theirs.scores[:, None] - ours.scores) + (1 - iou) / 2
        lost = theirs.scores + 0.5  # as if it had a score and an IoU of 0
        least = np.minimum(changes.min(axis=1, initial=np.inf), lost)
        total += float(least @ np.square(theirs.scores))
        weight += float(np.square(theirs.scores).sum())
    return total / weight if weight else 0.0


def training_canvases(model: Detector, dataset: Dataset) -> np.ndarray:
    """[N, H, W, 3]: pictures from all over the train split, as the model sees them."""
    records = dataset.split("train")
    views = (_view(model, records[row]) for row in _spread(len(records), MOST_IMAGES))
    return np.stack([fitted(view, model.image_size, model.resize).pixels for view in views])


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _view(model: Detector, record: Record) -> np.ndarray:
    """The whole picture, or a tile around its first object. Objects set the widest ranges."""
    pixels = upright_pixels(record.path, model.bit_depth)
    if not model.tile:
        return pixels
    boxes = record.truth.boxes
    centre = (boxes[0, :2] + boxes[0, 2:])[::-1] / 2 if len(boxes) else np.zeros(2)
    room = np.subtract(pixels.shape[:2], model.tile).clip(0)
    top, left = (centre - np.divide(model.tile, 2)).clip(0, room).astype(int)
    return cut(pixels, (top, left), model.tile)
