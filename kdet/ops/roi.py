"""Features of fixed size for regions of any size. Boxes [B, R, 4] are in image pixels."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from kdet.ops.boxes import area, corners
from kdet.ops.indexing import gather, joined
from kdet.ops.types import Tensor


def pyramid_levels(boxes: Tensor, strides: Sequence[int]) -> Tensor:
    """[B, R]: which map each box is pooled from. One of 224 px goes to that of stride 16."""
    side = ops.sqrt(area(boxes))[..., None]
    least_sides = np.array(strides[1:], "float32") * 224 / 16
    return ops.sum(ops.cast(side >= least_sides, "int32"), axis=-1)


def roi_align(
    maps: Sequence[Tensor],
    boxes: Tensor,
    strides: Sequence[int],
    size: int = 7,
    samples: int = 2,
    aligned: bool = True,
    apply: Callable[[Any, Any], Tensor] = operator.call,
) -> Tensor:
    """[B, R, size, size, C]: the mean of `samples` squared bilinear samples in each bin.

    Each box is read from the map [B, H, W, C] that `pyramid_levels` gives it. Beyond a cell from
    the map, samples are 0. `aligned=False` is the first published form, half a cell off.

    `apply(function, tables)` makes the sums. It may take the rows of the tables one at a time.
    """
    levels = pyramid_levels(boxes, strides)

    def of_level(values: Sequence[int], dtype: str) -> Tensor:
        return ops.take(np.array(values, dtype), levels)

    heights, widths = zip(*(x.shape[1:3] for x in maps), strict=True)
    cells = np.multiply(heights, widths)
    x1, y1, x2, y2 = corners(boxes / of_level(strides, "float32")[..., None])
    rows, row_weights = _taps(y1, y2, of_level(heights, "float32"), size, samples, aligned)
    columns, column_weights = _taps(x1, x2, of_level(widths, "float32"), size, samples, aligned)
    rows = rows * of_level(widths, "int32")[..., None, None]
    rows += of_level(np.cumsum(cells) - cells, "int32")[..., None, None]

    regions, channels, taps = boxes.shape[1], maps[0].shape[-1], (2 * samples) ** 2
    flat = [ops.reshape(x, (-1, n, channels)) for x, n in zip(maps, cells.tolist(), strict=True)]
    indices = rows[:, :, :, None, :, None] + columns[:, :, None, :, None, :]
    weights = row_weights[:, :, :, None, :, None] * column_weights[:, :, None, :, None, :]
    table, indices = joined(
        ops.concatenate(flat, axis=1), ops.reshape(indices, (-1, regions * size * size * taps))
    )

    def weighted_sums(bins: Sequence[Tensor]) -> Tensor:
        values = ops.take(table, ops.reshape(bins[0], (-1, taps)), axis=0)
        return ops.matmul(ops.cast(ops.reshape(bins[1], (-1, 1, taps)), values.dtype), values)

    bins = [ops.reshape(x, (-1, regions * taps)) for x in (indices, weights)]
    pooled = apply(weighted_sums, bins)
    return ops.reshape(pooled, (-1, regions, size, size, channels))


def _taps(
    low: Tensor, high: Tensor, cells: Tensor, size: int, samples: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    """Along one axis, the cells that each bin reads and their weights: [B, R, size, taps]."""
    low, length = (low - 0.5, high - low) if aligned else (low, ops.maximum(high - low, 1.0))
    low, length, cells = (value[..., None, None] for value in (low, length, cells))
    shares = (np.arange(size * samples, dtype="float32") + 0.5) / (size * samples)
    points = low + length * shares.reshape(size, samples)
    weight = ops.cast((points >= -1) & (points <= cells), "float32") / samples
    points = ops.minimum(ops.relu(points), cells - 1)
    before = ops.floor(points)
    indices = ops.concatenate([before, ops.minimum(before + 1, cells - 1)], axis=-1)
    weights = [weight * (1 - (points - before)), weight * (points - before)]
    return ops.cast(indices, "int32"), ops.concatenate(weights, axis=-1)


def roi_pool(features: Tensor, boxes: Tensor, stride: int, size: int = 7) -> Tensor:
    """[B, R, size, size, C]: Fast R-CNN's maximum over whole cells. Boxes must lie in the image.

    Maxima over windows whose sides are powers of two are tabulated first. Two such windows cover
    a bin on each axis, so each bin is the maximum of four lookups, whatever its size.
    """
    height, width, channels = features.shape[1:]
    x1, y1, x2, y2 = corners(ops.cast(ops.floor(boxes / stride + 0.5), "int32"))
    row_windows, row_kinds, rows, has_rows = _bins(y1, y2, height, size)
    column_windows, column_kinds, columns, has_columns = _bins(x1, x2, width, size)
    tables = [
        ops.reshape(table, (-1, height * width, channels))
        for tall in _window_maxima(features, row_windows, axis=1)
        for table in _window_maxima(tall, column_windows, axis=2)
    ]
    table = ops.concatenate(tables, axis=1)
    rows = [row_kinds * (len(column_windows) * height * width) + row * width for row in rows]
    columns = [column_kinds * (height * width) + column for column in columns]

    regions = boxes.shape[1]
    a, b, c, d = (
        gather(table, ops.reshape(row[..., None] + column[:, :, None], (-1, regions * size**2)))
        for row in rows
        for column in columns
    )
    maxima = ops.maximum(ops.maximum(a, b), ops.maximum(c, d))
    filled = ops.cast(has_rows[..., None] & has_columns[:, :, None], maxima.dtype)
    return ops.reshape(maxima, (-1, regions, size, size, channels)) * filled[..., None]


def _bins(
    first: Tensor, last: Tensor, cells: int, size: int
) -> tuple[list[int], Tensor, list[Tensor], Tensor]:
    """Along one axis: the window lengths, and [B, R, size] each bin's choice among them, the two
    places where that window starts, and whether the bin has any cell."""
    # Caffe and torchvision find the edges in float32, which sometimes lengthens the last bin.
    edges = np.outer(np.arange(cells + 2, dtype="float32") / size, np.arange(size + 1, dtype="f"))
    starts, ends = np.floor(edges[:, :-1]).astype("int32"), np.ceil(edges[:, 1:]).astype("int32")
    windows = [2**power for power in range(max(int((ends - starts).max() - 1).bit_length(), 1))]
    extent = ops.clip(last - first + 1, 1, cells + 1)
    start, end = (
        ops.clip(ops.take(offsets, extent, axis=0) + first[..., None], 0, cells)
        for offsets in (starts, ends)
    )
    too_short = (end - start)[..., None] > 2 * np.array(windows, "int32")
    kind = ops.sum(ops.cast(too_short, "int32"), axis=-1)
    places = [start, end - ops.take(np.array(windows, "int32"), kind)]
    return windows, kind, [ops.clip(place, 0, cells - 1) for place in places], end > start


def _window_maxima(x: Tensor, windows: Sequence[int], axis: int) -> list[Tensor]:
    """For each length, the maximum from each cell on. Windows that wrap round are never read."""
    tables = [x]
    for window in windows[:-1]:
        tables.append(ops.maximum(tables[-1], ops.roll(tables[-1], [-window], [axis])))
    return tables
