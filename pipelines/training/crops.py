"""Image and crop sizes for training on crops, from the sizes of a dataset's objects.

A step costs what its crop does, so small objects can be enlarged, as long as the large ones
still fit in a crop.
"""

import math
from collections.abc import Sequence
from statistics import geometric_mean

import numpy as np

from kdet.evaluation.types import joined, rows_by_label
from kdet.pipelines.datasets.anchor_check import box_sizes
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.outliers import without_overfull

MULTIPLE = 32
TYPICAL_SIDE = 64  # pixels; more gains little
LARGE = 0.95  # the quantile of the objects' longer sides that must fit
ROOM = 0.75  # of a crop that such an object may take, since zooming enlarges it


def side_for_crops(dataset: Dataset, least: int, crop: int) -> int:
    """The images' longer side: from `least` to twice `crop`, but no more than they have."""
    typical, large = _object_sides(dataset, (least, least))
    own = np.median([max(record.size) for record in dataset.split("train")])
    side = min(least * TYPICAL_SIDE / typical, least * ROOM * crop / large, own, 2 * crop)
    return max(round(side / MULTIPLE) * MULTIPLE, least)


def crop_for(dataset: Dataset, image_size: int | Sequence[int], least: int) -> int:
    """A side from `least` up, or 0 if that would hold the whole canvas."""
    height, width = np.broadcast_to(image_size, 2).tolist()
    cells = math.ceil(_object_sides(dataset, (height, width))[1] / ROOM / MULTIPLE)
    crop = max(cells * MULTIPLE, least)
    return crop if crop < max(height, width) else 0


def _object_sides(dataset: Dataset, canvas: tuple[int, int]) -> list[float]:
    """The longer side of a typical object, and of a large one or the largest class's median.

    AP weighs every class the same, so the typical side is the geometric mean of their medians.
    """
    sides = box_sizes(dataset, canvas, "letterbox", None).max(axis=1)
    truth, _ = joined([record.truth for record in without_overfull(dataset.split("train"))])
    classes = rows_by_label(truth.labels[truth.ordinary])
    medians = [np.median(sides[rows]) for rows in classes.values()]
    return [geometric_mean(medians), float(max(np.quantile(sides, LARGE), *medians))]
