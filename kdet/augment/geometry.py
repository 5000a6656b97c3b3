"""Flip, scale jitter and crop, composed into one resampling."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kdet.augment.base import Augmentation
from kdet.errors import InputError
from kdet.ops.boxes import area, corners
from kdet.ops.indexing import gather
from kdet.ops.types import FILL, PADDING, Batch, Tensor


@keras.saving.register_keras_serializable("kdet")
class FlipScaleCrop(Augmentation):
    """Mirrors and zooms each image, then crops it or places it at random on the same canvas.

    Args:
        flip: Probability of a left-right mirror.
        scale: Least and greatest zoom, drawn log-uniformly.
        shift: How far the image may move beyond the room that the zoom leaves, as a share of the
            canvas.
        min_visible: A box with a smaller share of its area left becomes an ignored region.
        crop: The side of a smaller canvas, which makes a step cheaper. Half the crops are then
            placed around one of the objects.
    """

    saved_settings = ("flip", "scale", "shift", "min_visible", "crop")

    def __init__(
        self,
        flip: float = 0.5,
        scale: Sequence[float] = (0.7, 1.4),
        shift: float = 0.05,
        min_visible: float = 0.3,
        crop: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if len(scale) != 2 or not 0 < scale[0] <= scale[1]:
            raise InputError(f"scale must be [least, greatest], both above 0, not {list(scale)}")
        self.flip = flip
        self.scale = tuple(scale)
        self.shift = shift
        self.min_visible = min_visible
        self.crop = crop

    def call(self, batch: Batch) -> Batch:
        size = covered = batch.images.shape[1:3]
        mirror, zoom, across, down = self.draw(batch, 4)
        low, high = (float(np.log(limit)) for limit in self.scale)
        scale = ops.exp(low + zoom * (high - low))
        if self.crop:
            size = tuple(min(side, self.crop) for side in size)
            covered = covered if batch.extents is None else ops.unstack(batch.extents, 2, axis=1)
            aimed, target = self._targets(batch)

        def offset(axis: int, place: Tensor) -> Tensor:
            room = size[axis] - scale * covered[axis]
            travel = ops.abs(room) + 2 * self.shift * size[axis]
            least, greatest = (room - travel) / 2, (room + travel) / 2
            if self.crop:  # narrowed to where the target is in view
                ends = (-scale * target[1 - axis], size[axis] - scale * target[3 - axis])
                first, last = (ops.minimum(ops.maximum(end, least), greatest) for end in ends)
                least, greatest = ops.where(aimed, first, least), ops.where(aimed, last, greatest)
            return least + place * (greatest - least)

        left, mirrored = offset(1, across), mirror < self.flip
        scale_x = ops.where(mirrored, -scale, scale)
        offset_x = ops.where(mirrored, size[1] - left, left)
        return warp(batch, (scale_x, scale), (offset_x, offset(0, down)), self.min_visible, size)

    def _targets(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """Whether each crop is placed around an object, and the corners of a random one."""
        chance, choice = self.draw(batch, 2)
        ranks = ops.cumsum(ops.cast((batch.labels >= 0) & ~batch.ignore, "float32"), axis=1)
        row = ops.argmax(ops.cast(ranks > (choice * ranks[:, -1])[:, None], "int32"), axis=1)
        return (chance < 0.5) & (ranks[:, -1] > 0), corners(gather(batch.boxes, row[:, None])[:, 0])


def warp(
    batch: Batch,
    scale: tuple[Tensor, Tensor],
    offset: tuple[Tensor, Tensor],
    min_visible: float,
    size: tuple[int, int] | None = None,
) -> Batch:
    """Move pixels and boxes to `scale * point + offset`. Both are (x, y) pairs of [B] vectors.

    `size` is the result's height and width, by default those of the images.
    """
    height, width = size or batch.images.shape[1:3]
    images = ops.swapaxes(_resampled_rows(batch.images, height, scale[1], offset[1]), 1, 2)
    images = ops.swapaxes(_resampled_rows(images, width, scale[0], offset[0]), 1, 2)

    xa, ya, xb, yb = (
        value * scale[axis % 2][:, None] + offset[axis % 2][:, None]
        for axis, value in enumerate(corners(batch.boxes))
    )
    least = [ops.minimum(xa, xb), ops.minimum(ya, yb)]  # a mirror swaps a box's sides
    moved = ops.stack([*least, ops.maximum(xa, xb), ops.maximum(ya, yb)], axis=-1)
    canvas = ops.array([0, 0, width, height], "float32")
    return crop_truth(batch._replace(images=images, boxes=moved, extents=None), canvas, min_visible)


def crop_truth(batch: Batch, window: Tensor, min_visible: float) -> Batch:
    """Clip boxes to the box `window`. Those with under `min_visible` left become ignored."""
    low, high = (ops.concatenate([corner] * 2, axis=-1) for corner in ops.split(window, 2, axis=-1))
    boxes = ops.minimum(ops.maximum(batch.boxes, low), high)
    present = (batch.labels >= 0) & (area(boxes) > 0)
    ignore = present & (batch.ignore | (area(boxes) < min_visible * area(batch.boxes)))
    labels = ops.where(present, batch.labels, PADDING)
    return batch._replace(boxes=boxes, labels=labels, ignore=ignore)


def _resampled_rows(images: Tensor, count: int, scale: Tensor, offset: Tensor) -> Tensor:
    """Linear interpolation along axis 1, with grey outside the image."""
    size, columns = images.shape[1:3]
    source = (ops.arange(count, dtype="float32") + 0.5 - offset[:, None]) / scale[:, None]
    inside = ops.cast((source >= 0) & (source <= size), "float32")[..., None]
    source = ops.clip(source - 0.5, 0, size - 1)
    rows = ops.reshape(images, (-1, size, columns * 3))
    above, below = (gather(rows, nearest(source)) for nearest in (ops.floor, ops.ceil))
    weight = (source - ops.floor(source))[..., None] * inside
    mixed = above * (inside - weight) + below * weight + FILL * (1 - inside)
    return ops.reshape(mixed, (-1, count, columns, 3))
