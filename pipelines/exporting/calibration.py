"""The training images from which int8 takes its ranges."""

import numpy as np

from kdet.detectors.base import Detector
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.records import Record
from kdet.pipelines.images.canvas import fitted
from kdet.pipelines.images.pillow_files import upright_pixels
from kdet.pipelines.images.tiles import cut

MOST_IMAGES = 100


def training_canvases(model: Detector, dataset: Dataset) -> np.ndarray:
    """[N, H, W, 3]: pictures from all over the train split, as the model sees them."""
    records = dataset.split("train")
    rows = np.linspace(0, len(records) - 1, min(len(records), MOST_IMAGES)).round().astype(int)
    views = (_view(model, records[row]) for row in rows)
    return np.stack([fitted(view, model.image_size, model.resize).pixels for view in views])


def _view(model: Detector, record: Record) -> np.ndarray:
    """The whole picture, or a tile around its first object. Objects set the widest ranges."""
    pixels = upright_pixels(record.path)
    if not model.tile:
        return pixels
    boxes = record.truth.boxes
    centre = (boxes[0, :2] + boxes[0, 2:])[::-1] / 2 if len(boxes) else np.zeros(2)
    room = np.subtract(pixels.shape[:2], model.tile).clip(0)
    top, left = (centre - np.divide(model.tile, 2)).clip(0, room).astype(int)
    return cut(pixels, (top, left), model.tile)
