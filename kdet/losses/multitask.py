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
from kdet.losses.softmax import SoftmaxLoss
from kdet.ops.boxes import iou_and_union
from kdet.ops.coding import PLAIN_DELTAS, Coder
from kdet.ops.replicas import Ratio
from kdet.ops.sampling import hard_negatives
from kdet.ops.types import ANY_BOX, Tensor, Unmatched

# Without this floor, a box that misses would have no loss, so the model could learn to miss all.
LEAST_FIT = 0.1

BOX_LOSSES: dict[str, Callable[[], keras.losses.Loss]] = {
    "smooth_l1": partial(SmoothL1Loss, beta=1 / 9),
    "l1": partial(SmoothL1Loss, beta=0.0),
    "iou": IoULoss,
    "log_iou": partial(IoULoss, log=True),
    "giou": GIoULoss,
    "diou": DIoULoss,
    "ciou": CIoULoss,
}


def box_loss_named(name: str) -> keras.losses.Loss:
    if name not in BOX_LOSSES:
        raise InputError(f"unknown box loss {name!r}; use {', '.join(BOX_LOSSES)}")
    return BOX_LOSSES[name]()


def _fit(truth: Tensor, boxes: Tensor) -> Tensor:
    return ops.maximum(iou_and_union(truth, boxes)[0], LEAST_FIT)


@keras.saving.register_keras_serializable("kdet")
class MultiTaskLoss(keras.losses.Loss):
    """Class loss on rows that are not ignored plus box loss on positives.

    `y_pred` is [B, A, 4 + K]: a box, then class logits. `y_true` is [B, A, 5]: a box, then the
    class index, -1 for background or -2 to ignore the row. Boxes are in whichever form `box_loss`
    compares. Unreduced, there is one value per image, and their mean is the batch's loss.

    Args:
        class_loss: Compares one-hot rows, all zero for background, with logits. Default: focal.
            For a `SoftmaxLoss`, both have one more column at the front, for the background.
        box_loss: A loss object or a key of `BOX_LOSSES`.
        per: What the sums are divided by: each "positive" or counted "row" of the batch, or each
            "image_positive", so that every image weighs the same.
        negatives_per_positive: If set, only this many of the hardest background rows count.
        iou_targets: A positive's class target is its box's IoU with the truth and not 1, so that
            scores rank boxes by their fit. That IoU, at least 0.1, is also its weight in the box
            loss and the count. With `FocalLoss(alpha=None)` this is quality focal loss (Li et al.,
            2020).
    """

    def __init__(
        self,
        class_loss: keras.losses.Loss | None = None,
        box_loss: keras.losses.Loss | str = "smooth_l1",
        class_weight: float = 1.0,
        box_weight: float = 1.0,
        per: str = "positive",
        negatives_per_positive: int | None = None,
        iou_targets: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if per not in ("positive", "row", "image_positive"):
            raise InputError(f"per must be positive, row or image_positive, not {per!r}")
        if isinstance(box_loss, str):
            box_loss = box_loss_named(box_loss)
        self.class_loss = class_loss or FocalLoss()
        self.box_loss: keras.losses.Loss = box_loss
        self.class_weight = class_weight
        self.box_weight = box_weight
        self.per = per
        self.negatives_per_positive = negatives_per_positive
        self.iou_targets = iou_targets
        if iou_targets and self.has_background:
            raise InputError("iou_targets needs a class loss on sigmoids, not a SoftmaxLoss")

    @property
    def has_background(self) -> bool:
        return isinstance(self.class_loss, SoftmaxLoss)

    def batch_terms(
        self,
        labels: Tensor,
        logits: Tensor,
        truth: Tensor,
        deltas: Tensor,
        anchors: Tensor,
        coder: Coder = PLAIN_DELTAS,
        quality: Tensor = None,
    ) -> dict[str, Ratio]:
        """The terms, from true boxes and from deltas against `anchors`."""
        if isinstance(self.box_loss, OverlapLoss):
            return self.ratios(labels, logits, truth, coder.decode(deltas, anchors), quality)
        if quality is None and self.iou_targets:
            quality = _fit(truth, coder.decode(deltas, anchors))
        return self.ratios(labels, logits, coder.encode(truth, anchors), deltas, quality)

    def ratios(self, *parts: Tensor) -> dict[str, Ratio]:
        """The terms of the whole batch, from the arguments of `image_sums`."""
        sums, divisor = self.image_sums(*parts)
        return {name: Ratio(ops.sum(values), divisor) for name, values in sums.items()}

    def image_sums(
        self, labels: Tensor, logits: Tensor, truth: Tensor, boxes: Tensor, quality: Tensor = None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The two weighted terms, [B] each, and what their sums are to be divided by.

        A positive's `quality` is its class target, and its weight in the box loss and the count.
        """
        positive = labels >= 0
        # Replace unused boxes before the loss: masking after it would let NaN into gradients.
        unused = ANY_BOX if boxes.shape[-1] == 4 else 0.0
        truth, boxes = (ops.where(positive[..., None], b, unused) for b in (truth, boxes))
        worth = ops.cast(positive, logits.dtype)
        columns = np.arange(logits.shape[-1], dtype="int32") - int(self.has_background)
        targets = ops.cast(ops.equal(labels[..., None], columns), logits.dtype)
        if quality is None and self.iou_targets:
            quality = _fit(truth, boxes)
        if quality is not None:
            worth = ops.where(positive, ops.stop_gradient(quality), 0.0)
            targets *= worth[..., None]
        class_rows = self.class_loss.call(targets, logits)
        box_rows = self.box_loss.call(truth, boxes)

        counted = labels > int(Unmatched.IGNORED)
        if self.negatives_per_positive:
            counted = positive | hard_negatives(class_rows, labels, self.negatives_per_positive)
        counts = ops.sum(ops.cast(counted, logits.dtype) if self.per == "row" else worth, axis=1)
        scale = 1.0
        if self.per == "image_positive":
            scale, counts = 1 / ops.maximum(counts, 1.0), ops.ones_like(counts)
        class_sum = ops.sum(ops.where(counted, class_rows, 0.0), axis=1)
        box_sum = ops.sum(worth * box_rows, axis=1)
        sums = {
            "class_loss": self.class_weight * scale * class_sum,
            "box_loss": self.box_weight * scale * box_sum,
        }
        return sums, ops.sum(counts)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels = ops.cast(y_true[..., 4], "int32")
        sums, divisor = self.image_sums(labels, y_pred[..., 4:], y_true[..., :4], y_pred[..., :4])
        images = ops.cast(ops.shape(labels)[0], y_pred.dtype)
        return (sums["class_loss"] + sums["box_loss"]) * images / ops.maximum(divisor, 1.0)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        for name in ("class_loss", "box_loss"):
            config[name] = keras.saving.serialize_keras_object(getattr(self, name))
        names = ("class_weight", "box_weight", "per", "negatives_per_positive", "iou_targets")
        return config | {name: getattr(self, name) for name in names}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MultiTaskLoss":
        return cls(**keras.saving.deserialize_keras_object(config))
