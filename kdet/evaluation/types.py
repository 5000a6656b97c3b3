"""One image's truth and detections, as NumPy arrays without padding."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Truth(NamedTuple):
    boxes: np.ndarray  # [n, 4] xyxy
    labels: np.ndarray  # [n] indices into the class list
    crowd: np.ndarray  # [n] bool: a region of many objects, where detections count neither way
    difficult: np.ndarray  # [n] bool: one object that need not be found
    areas: np.ndarray  # [n] what COCO's size ranges go by: the mask's area if known, else the box's

    @property
    def ordinary(self) -> np.ndarray:
        """[n] bool: the objects that must be found."""
        return ~(self.crowd | self.difficult)

    def select(self, rows: np.ndarray) -> "Truth":
        return Truth(*(field[rows] for field in self))


class Detections(NamedTuple):
    boxes: np.ndarray  # [n, 4] xyxy
    scores: np.ndarray  # [n]
    labels: np.ndarray  # [n]

    def select(self, rows: np.ndarray | slice) -> "Detections":
        return Detections(*(field[rows] for field in self))


def joined[Table: (Truth, Detections)](images: Sequence[Table]) -> tuple[Table, np.ndarray]:
    """The rows of all `images`, and the index of each row's image."""
    table = type(images[0])(*map(np.concatenate, zip(*images, strict=True)))
    return table, np.repeat(np.arange(len(images)), [len(image.labels) for image in images])


def rows_by_label(labels: np.ndarray) -> defaultdict[int, np.ndarray]:
    """Each label's rows, in their order. A label that does not occur has none."""
    order = np.argsort(labels, kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    groups = zip(present.tolist(), np.split(order, starts[1:]), strict=False)
    return defaultdict(lambda: order[:0], groups)


def box_areas(boxes: np.ndarray) -> np.ndarray:
    return np.prod(np.maximum(boxes[..., 2:] - boxes[..., :2], 0), axis=-1)


def overlaps(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shared area and IoU [m, n] of boxes [m, 4] and [n, 4]."""
    a, b = a[:, None].astype(float), b[None]
    width, height = (
        (np.minimum(a[..., n + 2], b[..., n + 2]) - np.maximum(a[..., n], b[..., n])).clip(0)
        for n in (0, 1)
    )
    shared = width * height
    return shared, shared / np.maximum(box_areas(a) + box_areas(b) - shared, 1e-12)
