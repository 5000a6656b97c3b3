"""The input scaling that ImageNet weights expect."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

from kdet.ops.types import Tensor


class PixelStatistics(NamedTuple):
    """The mean and standard deviation of red, green and blue, on a scale of 0 to 255."""

    mean: Sequence[float]
    std: Sequence[float]


IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
IMAGENET = PixelStatistics(IMAGENET_MEAN, IMAGENET_STD)


def standardized(images: Tensor, pixels: PixelStatistics = IMAGENET) -> Tensor:
    offset = [-centre / spread for centre, spread in zip(pixels.mean, pixels.std, strict=True)]
    return layers.Rescaling([1 / spread for spread in pixels.std], offset)(images)


def statistics_of(backbone: keras.Model) -> PixelStatistics:
    """The mean and std by which `backbone` standardises its input, or else ImageNet's."""
    for layer in backbone.layers:
        if isinstance(layer, layers.Rescaling):
            std = np.ones(3) / layer.scale
            return PixelStatistics((-std * layer.offset).tolist(), std.tolist())
    return IMAGENET
