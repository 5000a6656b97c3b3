"""Boxes as offsets from reference boxes, in R-CNN's parametrisation."""

import math

from keras import ops

from kdet.ops.boxes import centre_and_size
from kdet.ops.types import Tensor

Weights = tuple[float, float, float, float]

UNIT_WEIGHTS: Weights = (1.0, 1.0, 1.0, 1.0)
MAX_LOG_SCALE = math.log(1000 / 16)  # Detectron's cap, which keeps exp() finite


def encode(boxes: Tensor, anchors: Tensor, weights: Weights = UNIT_WEIGHTS) -> Tensor:
    """The deltas that turn `anchors` into `boxes`. Both must have area."""
    x, y, w, h = centre_and_size(boxes)
    ax, ay, aw, ah = centre_and_size(anchors)
    deltas = ((x - ax) / aw, (y - ay) / ah, ops.log(w / aw), ops.log(h / ah))
    return ops.stack([d * weight for d, weight in zip(deltas, weights, strict=True)], axis=-1)


def decode(deltas: Tensor, anchors: Tensor, weights: Weights = UNIT_WEIGHTS) -> Tensor:
    parts = ops.unstack(deltas, num=4, axis=-1)
    dx, dy, dw, dh = (d / weight for d, weight in zip(parts, weights, strict=True))
    ax, ay, aw, ah = centre_and_size(anchors)
    x, y = ax + dx * aw, ay + dy * ah
    half_w = ops.exp(ops.minimum(dw, MAX_LOG_SCALE)) * (aw / 2)
    half_h = ops.exp(ops.minimum(dh, MAX_LOG_SCALE)) * (ah / 2)
    return ops.stack([x - half_w, y - half_h, x + half_w, y + half_h], axis=-1)
