"""The IoU family. Each compares `xyxy` boxes [..., 4] and gives one value per pair."""

import math
from typing import Any

import keras
from keras import ops

from kdet.ops.boxes import EPSILON, centre_and_size, enclosing_size, iou_and_union, ratio
from kdet.ops.types import Tensor


class OverlapLoss(keras.losses.Loss):
    """The base of losses that compare boxes. A detector gives deltas to any other box loss."""


@keras.saving.register_keras_serializable("kdet")
class IoULoss(OverlapLoss):
    """1 - IoU, or with `log=True` UnitBox's -ln IoU (Yu et al., 2016), capped at IoU 1e-7."""

    def __init__(self, log: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.log = log

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        iou, _ = iou_and_union(y_true, y_pred)
        return -ops.log(ops.maximum(iou, 1e-7)) if self.log else 1 - iou

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "log": self.log}


@keras.saving.register_keras_serializable("kdet")
class GIoULoss(OverlapLoss):
    """1 - IoU plus the empty share of the enclosing box (Rezatofighi et al., 2019)."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        iou, union = iou_and_union(y_true, y_pred)
        width, height = enclosing_size(y_true, y_pred)
        return 1 - iou + ratio(width * height - union, width * height)


@keras.saving.register_keras_serializable("kdet")
class DIoULoss(OverlapLoss):
    """1 - IoU plus the squared relative distance of the centres (Zheng et al., 2020)."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return 1 - iou_and_union(y_true, y_pred)[0] + _centre_distance(y_true, y_pred)


@keras.saving.register_keras_serializable("kdet")
class CIoULoss(OverlapLoss):
    """DIoU loss plus a term for the aspect ratio (Zheng et al., 2020).

    That term's weight is constant in the gradient, as in the paper.
    """

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        iou, _ = iou_and_union(y_true, y_pred)
        v = 4 / math.pi**2 * ops.square(_aspect_angle(y_true) - _aspect_angle(y_pred))
        alpha = ops.stop_gradient(ratio(v, 1 - iou + v))
        return 1 - iou + _centre_distance(y_true, y_pred) + alpha * v


def _centre_distance(a: Tensor, b: Tensor) -> Tensor:
    ax, ay, _, _ = centre_and_size(a)
    bx, by, _, _ = centre_and_size(b)
    width, height = enclosing_size(a, b)
    return ratio(ops.square(ax - bx) + ops.square(ay - by), ops.square(width) + ops.square(height))


def _aspect_angle(boxes: Tensor) -> Tensor:
    _, _, width, height = centre_and_size(boxes)
    return ops.arctan2(width, ops.maximum(height, EPSILON))
