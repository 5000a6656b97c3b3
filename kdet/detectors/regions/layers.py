"""The layers that turn regions into rows [B * R, ...] of a network."""

import operator
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kdet.backend import cpu
from kdet.errors import InputError
from kdet.networks.backbones.imagenet import IMAGENET_MEAN
from kdet.ops.boxes import centre_and_size
from kdet.ops.roi import roi_align, roi_pool
from kdet.ops.types import Tensor

POOLED_SIZE = 7
CONTEXT = 227 / 195  # 16 px on each side of a crop of 227


class RoIPooling(keras.layers.Layer):
    """From maps and boxes to flat features, by "max", "align" or torchvision's "unaligned"."""

    def __init__(self, method: str, strides: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs, autocast=False)
        if method not in ("align", "unaligned", "max" if len(strides) == 1 else "align"):
            raise InputError("pooling must be align, unaligned or, without a pyramid, max")
        self.method = method
        self.strides = tuple(strides)

    def call(self, maps: list[Tensor], boxes: Tensor, training: bool = False) -> Tensor:
        if self.method == "max":
            pooled = roi_pool(maps[0], boxes, self.strides[0], POOLED_SIZE)
        else:
            pooled = roi_align(
                maps[: len(self.strides)],
                boxes,
                self.strides,
                POOLED_SIZE,
                aligned=self.method == "align",
                apply=operator.call if training else cpu.row_by_row,
            )
        return ops.reshape(pooled, (-1, POOLED_SIZE**2 * pooled.shape[-1]))

    def compute_output_spec(self, maps: list[Tensor], boxes: Tensor, **_: Any) -> Tensor:
        return keras.KerasTensor((None, POOLED_SIZE**2 * maps[0].shape[-1]), maps[0].dtype)


class WarpedCrops(keras.layers.Layer):
    """Each box and its context, stretched to a square. Outside the image is the mean colour."""

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs, autocast=False)
        self.size = size

    def call(self, images: Tensor, boxes: Tensor) -> Tensor:
        x, y, width, height = centre_and_size(boxes)
        across, down = width * (CONTEXT / 2), height * (CONTEXT / 2)
        wider = ops.stack([x - across, y - down, x + across, y + down], axis=-1)
        mean = np.array(IMAGENET_MEAN, "float32")
        crops = roi_align([ops.cast(images, "float32") - mean], wider, [1], self.size, samples=1)
        return ops.reshape(crops + mean, (-1, self.size, self.size, 3))

    def compute_output_spec(self, images: Tensor, boxes: Tensor) -> Tensor:
        return keras.KerasTensor((None, self.size, self.size, 3), "float32")
