"""Flip, scale jitter and crop, composed into one resampling."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kdet.augment.base import Augmentation
from kdet.errors import InputError
from kdet.ops.boxes import area, corners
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
    """

    def __init__(
        self,
        flip: float = 0.5,
        scale: Sequence[float] = (0.7, 1.4),
        shift: float = 0.05,
        min_visible: float = 0.3,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if len(scale) != 2 or not 0 < scale[0] <= scale[1]:
            raise InputError(f"scale must be [least, greatest], both above 0, not {list(scale)}")
        self.flip = flip
        self.scale = tuple(scale)
        self.shift = shift
        self.min_visible = min_visible

    def call(self, batch: Batch) -> Batch:
        height, width = batch.images.shape[1:3]
        mirror, zoom, place_x, place_y = self.draw(batch, 4)
        low, high = (float(np.log(limit)) for limit in self.scale)
        scale = ops.exp(low + zoom * (high - low))
        travel = ops.abs(1 - scale) + 2 * self.shift
        left = width * ((1 - scale) / 2 + (place_x - 0.5) * travel)
        top = height * ((1 - scale) / 2 + (place_y - 0.5) * travel)
        mirrored = mirror < self.flip
        scale_x = ops.where(mirrored, -scale, scale)
        offset_x = ops.where(mirrored, width - left, left)
        return warp(batch, (scale_x, scale), (offset_x, top), self.min_visible)

    def get_config(self) -> dict[str, Any]:
        names = ("flip", "scale", "shift", "min_visible")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def warp(
    batch: Batch, scale: tuple[Tensor, Tensor], offset: tuple[Tensor, Tensor], min_visible: float
) -> Batch:
    """Move pixels and boxes to `scale * point + offset`. Both are (x, y) pairs of [B] vectors."""
    height, width = batch.images.shape[1:3]
    rows = _resampling_matrix(height, scale[1], offset[1])
    columns = _resampling_matrix(width, scale[0], offset[0])
    images = ops.matmul(rows, ops.reshape(batch.images - FILL, (-1, height, width * 3)))
    images = ops.einsum("bxw,bhwc->bhxc", columns, ops.reshape(images, (-1, height, width, 3)))

    xa, ya, xb, yb = (
        value * scale[axis % 2][:, None] + offset[axis % 2][:, None]
        for axis, value in enumerate(corners(batch.boxes))
    )
    sorted_corners = [
        pick(a, b) for pick in (ops.minimum, ops.maximum) for a, b in ((xa, xb), (ya, yb))
    ]
    moved = ops.stack(sorted_corners, axis=-1)
    canvas = ops.array([0, 0, width, height], "float32")
    return crop_truth(batch._replace(images=images + FILL, boxes=moved), canvas, min_visible)


def crop_truth(batch: Batch, window: Tensor, min_visible: float) -> Batch:
    """Clip boxes to the box `window`. Those with under `min_visible` left become ignored."""
    low, high = (ops.concatenate([corner] * 2, axis=-1) for corner in ops.split(window, 2, axis=-1))
    boxes = ops.minimum(ops.maximum(batch.boxes, low), high)
    present = (batch.labels >= 0) & (area(boxes) > 0)
    ignore = present & (batch.ignore | (area(boxes) < min_visible * area(batch.boxes)))
    labels = ops.where(present, batch.labels, PADDING)
    return batch._replace(boxes=boxes, labels=labels, ignore=ignore)


def _resampling_matrix(size: int, scale: Tensor, offset: Tensor) -> Tensor:
    """Bilinear weights [B, output, input]. A row that samples outside the image sums to 0."""
    centres = np.arange(size, dtype="float32") + 0.5
    source = (centres[None, :] - offset[:, None]) / scale[:, None]
    inside = ops.cast((source >= 0) & (source <= size), "float32")
    source = ops.clip(source, 0.5, size - 0.5)
    return ops.relu(inside[:, :, None] - ops.abs(source[:, :, None] - centres))
