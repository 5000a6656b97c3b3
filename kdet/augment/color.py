"""Colour jitter as one affine map of RGB per image."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from kdet.augment.base import Augmentation
from kdet.ops.types import Batch

# Matrices act on row vectors. _GREY replaces a colour by its luma, _CHROMA keeps the rest, and
# _QUARTER_TURN rotates that rest about the grey axis.
_GREY = np.outer([0.299, 0.587, 0.114], np.ones(3)).astype("float32")
_CHROMA = np.eye(3, dtype="float32") - _GREY
_CROSS_WITH_GREY = np.array([[0, 1, -1], [-1, 0, 1], [1, -1, 0]]) / 3**0.5
_QUARTER_TURN = (_CROSS_WITH_GREY @ _CHROMA).astype("float32")


@keras.saving.register_keras_serializable("kdet")
class ColorJitter(Augmentation):
    """Scales brightness, contrast and saturation by up to 1 ± their value.

    Hue turns by up to ± `hue` of the colour circle. Each of the four happens with
    `probability`.
    """

    saved_settings = ("brightness", "contrast", "saturation", "hue", "probability")

    def __init__(
        self,
        brightness: float = 0.2,
        contrast: float = 0.2,
        saturation: float = 0.3,
        hue: float = 0.015,
        probability: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.brightness = brightness
        self.contrast = contrast
        self.saturation = saturation
        self.hue = hue
        self.probability = probability

    def call(self, batch: Batch) -> Batch:
        # A draw under `probability` is spread from -1 to 1. Any other changes nothing.
        draws = [
            ops.where(value < self.probability, 2 * value / self.probability - 1, 0.0)
            for value in self.draw(batch, 4)
        ]
        draws = [value[:, None, None] for value in draws]
        brightness = 1 + self.brightness * draws[0]
        contrast = 1 + self.contrast * draws[1]
        saturation = 1 + self.saturation * draws[2]
        angle = 2 * math.pi * self.hue * draws[3]

        height, width = batch.images.shape[1:3]
        pixels = ops.reshape(batch.images, (-1, height * width, 3))
        mean_grey = ops.matmul(ops.mean(pixels, axis=1, keepdims=True), _GREY)
        chroma = saturation * (ops.cos(angle) * _CHROMA + ops.sin(angle) * _QUARTER_TURN)
        pixels = ops.matmul(pixels, brightness * contrast * (chroma + _GREY))
        pixels = ops.clip(pixels + brightness * (1 - contrast) * mean_grey, 0.0, 255.0)
        return batch._replace(images=ops.reshape(pixels, (-1, height, width, 3)))
