"""Boxes as values that a network can predict, relative to anchors."""

import math
from dataclasses import dataclass
from typing import ClassVar

import keras
from keras import ops

from kdet.ops.boxes import centre_and_size
from kdet.ops.part import Part
from kdet.ops.types import Tensor

MAX_LOG_SCALE = math.log(1000 / 16)  # Detectron's cap, which keeps exp() finite


class Coder(Part):
    """Turns boxes [..., 4] into `values` numbers each and back. Anchors broadcast against both."""

    values: ClassVar[int] = 4

    def encode(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        """Boxes and anchors must have area. This is never called with an `OverlapLoss`."""
        raise NotImplementedError

    def decode(self, deltas: Tensor, anchors: Tensor) -> Tensor:
        raise NotImplementedError


@keras.saving.register_keras_serializable("kdet")
@dataclass(frozen=True)
class DeltaCoder(Coder):
    """R-CNN's shift of the centre and logarithms of the scales, each times its weight."""

    weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)

    def encode(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        x, y, w, h = centre_and_size(boxes)
        ax, ay, aw, ah = centre_and_size(anchors)
        deltas = ((x - ax) / aw, (y - ay) / ah, ops.log(w / aw), ops.log(h / ah))
        return ops.stack([d * weight for d, weight in zip(deltas, self.weights, strict=True)], -1)

    def decode(self, deltas: Tensor, anchors: Tensor) -> Tensor:
        parts = ops.unstack(deltas, num=4, axis=-1)
        dx, dy, dw, dh = (d / weight for d, weight in zip(parts, self.weights, strict=True))
        ax, ay, aw, ah = centre_and_size(anchors)
        x, y = ax + dx * aw, ay + dy * ah
        half_w = ops.exp(ops.minimum(dw, MAX_LOG_SCALE)) * (aw / 2)
        half_h = ops.exp(ops.minimum(dh, MAX_LOG_SCALE)) * (ah / 2)
        return ops.stack([x - half_w, y - half_h, x + half_w, y + half_h], axis=-1)


PLAIN_DELTAS = DeltaCoder()
WEIGHTED_DELTAS = DeltaCoder((10.0, 10.0, 5.0, 5.0))  # Fast R-CNN's and SSD's
