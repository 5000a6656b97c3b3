"""Large pictures as overlapping tiles at full resolution.

Neighbours share at least a quarter of a tile. Each tile answers for the objects whose centre is
nearer to it than to a neighbour, so it sees the whole of any that fits in that overlap.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kdet.evaluation.suppression import suppressed
from kdet.evaluation.types import Detections, box_areas, joined
from kdet.padding import FILL

OVERLAP = 0.25
# Two tiles may place one object's centre a little differently. So that neither loses it, each
# answers for this share of a tile beyond its border.
SLACK = 0.02

Size = tuple[int, int]


class Tile(NamedTuple):
    origin: Size  # top and left
    core: tuple[float, float, float, float]  # the box, in the picture, that it answers for


def tiles_of(size: Size, tile: Size) -> list[Tile]:
    rows, columns = (_spans(*pair) for pair in zip(size, tile, strict=True))
    return [
        Tile((top, left), (x1, y1, x2, y2))
        for (top, y1, y2), (left, x1, x2) in itertools.product(rows, columns)
    ]


def _spans(length: int, side: int) -> list[tuple[int, float, float]]:
    room = max(length - side, 0)
    starts = np.linspace(0, room, math.ceil(room / (side * (1 - OVERLAP))) + 1).round().astype(int)
    borders = np.array([0, *(starts[:-1] + starts[1:] + side) / 2, length])
    lows, highs = borders[:-1] - SLACK * side, borders[1:] + SLACK * side
    return list(zip(starts.tolist(), lows.tolist(), highs.tolist(), strict=True))


def cut(image: np.ndarray, origin: Size, tile: Size) -> np.ndarray:
    """A picture smaller than the tile is padded, so that it keeps its scale."""
    piece = image[origin[0] : origin[0] + tile[0], origin[1] : origin[1] + tile[1]]
    height, width = np.subtract(tile, piece.shape[:2])
    return np.pad(piece, [(0, height), (0, width), (0, 0)], constant_values=FILL)


def merged(
    parts: Sequence[tuple[Tile, Detections]], size: Size, nms_threshold: float
) -> Detections:
    """One picture's detections from those of its tiles, best first."""
    owned = []
    for tile, found in parts:
        boxes = np.minimum(found.boxes + tile.origin[::-1] * 2, size[::-1] * 2).astype("float32")
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        inside = ((centres >= tile.core[:2]) & (centres <= tile.core[2:])).all(axis=1)
        owned.append(found._replace(boxes=boxes).select(inside & (box_areas(boxes) > 0)))
    found = joined(owned)[0]
    return suppressed(found.select(np.argsort(-found.scores, kind="stable")), nms_threshold)
