"""Large pictures as overlapping tiles at full resolution.

Neighbours share at least a quarter of a tile. Each tile answers for the objects whose centre is
nearer to it than to a neighbour, so it sees the whole of any that fits in that overlap.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from kdet.ops.types import FILL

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


def cut(image: tf.Tensor, origin: Size | tf.Tensor, tile: Size) -> tf.Tensor:
    """A picture smaller than the tile is padded, so that it keeps its scale."""
    piece = image[origin[0] : origin[0] + tile[0], origin[1] : origin[1] + tile[1]]
    height, width = tile[0] - tf.shape(piece)[0], tile[1] - tf.shape(piece)[1]
    return tf.pad(piece, [[0, height], [0, width], [0, 0]], constant_values=FILL)
