"""Mosaic (Bochkovskiy et al., 2020)."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kdet.augment.base import Augmentation
from kdet.augment.geometry import crop_truth
from kdet.ops.types import Batch, Tensor

PARTS = 4


@keras.saving.register_keras_serializable("kdet")
class Mosaic(Augmentation):
    """Cuts each image at 20 to 80% on both axes and fills three parts from others in the batch.

    Put it after `FlipScaleCrop`, so that the parts differ in zoom and position. The result has four
    times the rows of truth. A batch of fewer than four images is left as it is.
    """

    saved_settings = ("probability", "min_visible")

    def __init__(self, probability: float = 0.5, min_visible: float = 0.3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.probability = probability
        self.min_visible = min_visible

    def call(self, batch: Batch) -> Batch:
        height, width = batch.images.shape[1:3]
        sources = [batch, *(_rolled(batch, shift) for shift in range(1, PARTS))]
        chance, across, down = self.draw(batch, 3)
        # A picture that has only a class label would bring objects without boxes.
        boxed = ops.all(ops.stack([source.image_labels < 0 for source in sources]), axis=0)
        enough = ops.greater_equal(ops.shape(batch.images)[0], PARTS)
        mixed = (chance < self.probability) & boxed & enough
        # A cut at the far corner leaves an image whole.
        x = ops.where(mixed, ops.round(width * (0.2 + 0.6 * across)), float(width))
        y = ops.where(mixed, ops.round(height * (0.2 + 0.6 * down)), float(height))

        left = (x[:, None] > np.arange(width, dtype="float32"))[:, None, :, None]
        top = (y[:, None] > np.arange(height, dtype="float32"))[:, :, None, None]
        a, b, c, d = (source.images for source in sources)
        images = ops.where(top, ops.where(left, a, b), ops.where(left, c, d))

        def window(x1: Tensor, y1: Tensor, x2: Tensor, y2: Tensor) -> Tensor:
            return ops.stack([0 * x + corner for corner in (x1, y1, x2, y2)], axis=-1)[:, None]

        windows = [
            window(x1, y1, x2, y2)
            for y1, y2 in ((0, y), (y, height))
            for x1, x2 in ((0, x), (x, width))
        ]
        parts = [crop_truth(*pair, self.min_visible) for pair in zip(sources, windows, strict=True)]
        truth = {
            name: ops.concatenate([getattr(part, name) for part in parts], axis=1)
            for name in ("boxes", "labels", "ignore")
        }
        return batch._replace(images=images, extents=None, **truth)


def _rolled(batch: Batch, shift: int) -> Batch:
    """Roll the images by a lookup: XLA's Triton emitter fails on a `roll` that is concatenated."""
    count = ops.shape(batch.images)[0]
    rows = (ops.arange(count, dtype="int32") - shift) % count
    return Batch(*(t if t is None else ops.take(t, rows, axis=0) for t in batch))
