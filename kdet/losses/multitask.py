"""The weighted sum of a class loss and a box loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from kdet.errors import InputError
from kdet.losses.focal import FocalLoss
from kdet.losses.iou import CIoULoss, DIoULoss, GIoULoss, IoULoss, OverlapLoss
from kdet.losses.smooth_l1 import SmoothL1Loss
from kdet.ops.types import Tensor, Unmatched

BOX_LOSSES: dict[str, Callable[[], keras.losses.Loss]] = {
    "smooth_l1": partial(SmoothL1Loss, beta=1 / 9),
    "l1": partial(SmoothL1Loss, beta=0.0),
    "iou": IoULoss,
    "log_iou": partial(IoULoss, log=True),
    "giou": GIoULoss,
    "diou": DIoULoss,
    "ciou": CIoULoss,
}

_ANY_BOX = np.array([0, 0, 1, 1], "float32")


def box_loss_named(name: str) -> keras.losses.Loss:
    if name not in BOX_LOSSES:
        raise InputError(f"unknown box loss {name!r}; use {', '.join(BOX_LOSSES)}")
    return BOX_LOSSES[name]()


@keras.saving.register_keras_serializable("kdet")
class MultiTaskLoss(keras.losses.Loss):
    """Class loss on rows that are not ignored plus box loss on positives, per positive.

    `y_pred` is [B, A, 4 + K]: a box, then class logits. `y_true` is [B, A, 5]: a box, then the
    class index, -1 for background or -2 to ignore the row. Boxes are in whichever form `box_loss`
    compares. Unreduced, there is one value per image, and their mean is the batch's loss.

    Args:
        class_loss: Compares one-hot rows, all zero for background, with logits. Default: focal.
        box_loss: A loss object or a key of `BOX_LOSSES`.
    """

    def __init__(
        self,
        class_loss: keras.losses.Loss | None = None,
        box_loss: keras.losses.Loss | str = "smooth_l1",
        class_weight: float = 1.0,
        box_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(box_loss, str):
            box_loss = box_loss_named(box_loss)
        self.class_loss = class_loss or FocalLoss()
        self.box_loss: keras.losses.Loss = box_loss
        self.class_weight = class_weight
        self.box_weight = box_weight

    @property
    def compares_boxes(self) -> bool:
        """Whether the box loss wants `xyxy` boxes rather than deltas."""
        return isinstance(self.box_loss, OverlapLoss)

    def terms(
        self, labels: Tensor, logits: Tensor, true_boxes: Tensor, boxes: Tensor
    ) -> dict[str, Tensor]:
        """The two weighted terms, [B] each, from the parts of `y_true` and `y_pred`."""
        positive = labels >= 0
        one_hot = ops.equal(labels[..., None], np.arange(logits.shape[-1], dtype="int32"))
        class_rows = self.class_loss.call(ops.cast(one_hot, logits.dtype), logits)
        # Replace unused boxes before the loss: masking after it would let NaN into gradients.
        true_boxes, boxes = (
            ops.where(positive[..., None], b, _ANY_BOX) for b in (true_boxes, boxes)
        )
        box_rows = self.box_loss.call(true_boxes, boxes)

        positives = ops.sum(ops.cast(positive, logits.dtype))
        scale = ops.cast(ops.shape(labels)[0], logits.dtype) / ops.maximum(positives, 1.0)
        counted = labels > int(Unmatched.IGNORED)
        class_sum = ops.sum(ops.where(counted, class_rows, 0.0), axis=1)
        box_sum = ops.sum(ops.where(positive, box_rows, 0.0), axis=1)
        return {
            "class_loss": self.class_weight * scale * class_sum,
            "box_loss": self.box_weight * scale * box_sum,
        }

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels = ops.cast(y_true[..., 4], "int32")
        terms = self.terms(labels, y_pred[..., 4:], y_true[..., :4], y_pred[..., :4])
        return terms["class_loss"] + terms["box_loss"]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "class_loss": keras.saving.serialize_keras_object(self.class_loss),
            "box_loss": keras.saving.serialize_keras_object(self.box_loss),
            "class_weight": self.class_weight,
            "box_weight": self.box_weight,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MultiTaskLoss":
        return cls(**keras.saving.deserialize_keras_object(config))
