"""The tiles of a dataset that a model trains on, with their boxes."""

import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kdet.errors import InputError
from kdet.evaluation.types import Truth, box_areas, overlaps
from kdet.pipelines.datasets.records import Record
from kdet.pipelines.images.tiles import OVERLAP, Size, tiles_of

log = logging.getLogger(__name__)
MIN_VISIBLE = 0.5  # an object with less in a tile counts neither way there
EMPTY_SHARE = 0.25  # tiles without objects that are kept, for each one with


def tile_records(records: Sequence[Record], tile: Size) -> list[Record]:
    """A record for every tile with an object and for some without, in the order of `records`."""
    origins = [np.array([origin for origin, _ in tiles_of(r.size, tile)]) for r in records]
    keep = np.concatenate(
        [_have_objects(r, o, tile) for r, o in zip(records, origins, strict=True)]
    )
    if not keep.any():
        raise InputError("no tile holds half of any object; use a larger --tile")
    empty = np.random.default_rng(0).permutation(np.flatnonzero(~keep))
    keep[empty[: math.ceil(EMPTY_SHARE * keep.sum())]] = True
    places = (
        (r, (top, left)) for r, o in zip(records, origins, strict=True) for top, left in o.tolist()
    )
    return [
        replace(r, size=tile, whole=r.size, origin=origin, truth=_truth_in(r.truth, origin, tile))
        for r, origin in itertools.compress(places, keep)
    ]


def _have_objects(record: Record, origins: np.ndarray, tile: Size) -> np.ndarray:
    boxes = record.truth.boxes[record.truth.ordinary]
    shared, _ = overlaps(np.hstack([origins[:, ::-1], (origins + tile)[:, ::-1]]), boxes)
    return (shared >= MIN_VISIBLE * box_areas(boxes)).any(axis=1) | (record.image_label >= 0)


def _truth_in(truth: Truth, origin: Size, tile: Size) -> Truth:
    boxes = np.clip(truth.boxes - origin[::-1] * 2, 0, tile[::-1] * 2)
    visible = box_areas(boxes) / box_areas(truth.boxes)
    difficult = truth.difficult | (visible < MIN_VISIBLE)
    return truth._replace(boxes=boxes, difficult=difficult, areas=truth.areas * visible).select(
        visible > 0
    )


def warn_of_large_objects(records: Sequence[Record], tile: Size) -> None:
    cut_up = [r.truth.boxes[~r.truth.crowd] for r in records if np.greater(r.size, tile).any()]
    boxes = np.concatenate([*cut_up, np.zeros((0, 4))])
    large = (boxes[:, 2:] - boxes[:, :2] > OVERLAP * np.array(tile[::-1])).any(axis=1)
    if large.sum() > 0.01 * len(large):
        log.warning(
            "%.0f%% of the objects are longer than a quarter of a tile, so they may be found in "
            "pieces or not at all. Use a larger --tile, with --image-size to keep the cost",
            100 * large.mean(),
        )
