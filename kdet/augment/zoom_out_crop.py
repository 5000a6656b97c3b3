"""SSD's zoom-out and IoU-constrained crop, composed into one resampling."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kdet.augment.base import Augmentation
from kdet.augment.geometry import warp
from kdet.ops.boxes import centre_and_size, corners, pairwise_iou
from kdet.ops.indexing import gather
from kdet.ops.replicas import uniform_rows
from kdet.ops.types import PADDING, Batch, Tensor

TRIES = 50
# One is drawn for each image. No crop reaches the first, so the whole canvas stays.
LEAST_IOUS = np.array([2.0, 0.0, 0.1, 0.3, 0.5, 0.7, 0.9], "float32")


@keras.saving.register_keras_serializable("kdet")
class ZoomOutCrop(Augmentation):
    """Puts half the images on a larger canvas, crops that, stretches it to size and mirrors it.

    A crop has 30 to 100% of each side, an aspect ratio within 2, a drawn least IoU with some
    object, and an object's centre inside. Only objects whose centre is inside stay.

    Args:
        flip: Probability of a left-right mirror.
        zoom_out: The greatest canvas, in image sizes.
    """

    saved_settings = ("flip", "zoom_out")

    def __init__(self, flip: float = 0.5, zoom_out: float = 4.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.flip = flip
        self.zoom_out = zoom_out

    def call(self, batch: Batch) -> Batch:
        height, width = batch.images.shape[1:3]
        mirror, expand, zoom, across, down, mode = (d[:, None] for d in self.draw(batch, 6))
        canvas = ops.where(expand < 0.5, 1 + zoom * (self.zoom_out - 1), 1.0)
        shape = (4, ops.shape(batch.images)[0], TRIES)
        draws = uniform_rows(shape, self.generator, axis=1)
        wide, tall, left, top = ops.unstack(draws, num=4)
        # The whole canvas is the last try, and always passes.
        wide, tall, left, top = (
            ops.pad(shares, ((0, 0), (0, 1)), constant_values=1.0)
            for shares in (0.3 + 0.7 * wide, 0.3 + 0.7 * tall, left, top)
        )
        x1 = width * (canvas * (1 - wide) * left - (canvas - 1) * across)
        y1 = height * (canvas * (1 - tall) * top - (canvas - 1) * down)
        crops = ops.stack([x1, y1, x1 + width * canvas * wide, y1 + height * canvas * tall], -1)

        is_object = ((batch.labels >= 0) & ~batch.ignore)[:, None, :]
        least_iou = ops.take(LEAST_IOUS, ops.cast(mode * len(LEAST_IOUS), "int32"))
        holds_centre = _holds_centres(crops, batch.boxes)
        best_iou = ops.max(ops.where(is_object, pairwise_iou(crops, batch.boxes), 0.0), axis=2)
        passes = (best_iou >= least_iou) & ops.any(is_object & holds_centre, axis=2)
        passes &= (wide <= 2 * tall) & (tall <= 2 * wide)
        first = ops.min(ops.where(passes, np.arange(TRIES + 1, dtype="int32"), TRIES), axis=1)

        stays = gather(holds_centre, first[:, None])[:, 0] | batch.ignore
        labels = ops.where(stays, batch.labels, PADDING)
        x1, y1, x2, y2 = corners(gather(crops, first[:, None])[:, 0])
        mirrored = mirror[:, 0] < self.flip
        x1, x2 = ops.where(mirrored, x2, x1), ops.where(mirrored, x1, x2)
        scale = (width / (x2 - x1), height / (y2 - y1))
        return warp(batch._replace(labels=labels), scale, (-x1 * scale[0], -y1 * scale[1]), 0.0)


def _holds_centres(crops: Tensor, boxes: Tensor) -> Tensor:
    """[B, crops, boxes]: whether the centre of each box lies inside each crop."""
    x, y, _, _ = centre_and_size(boxes[:, None])
    x1, y1, x2, y2 = corners(crops[:, :, None])
    return (x1 < x) & (x < x2) & (y1 < y) & (y < y2)
