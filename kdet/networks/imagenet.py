"""The input scaling that ImageNet weights expect."""

from collections.abc import Sequence

from keras import layers

from kdet.ops.types import Tensor

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


def standardized(
    images: Tensor, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
) -> Tensor:
    offset = [-centre / spread for centre, spread in zip(mean, std, strict=True)]
    return layers.Rescaling([1 / spread for spread in std], offset)(images)
