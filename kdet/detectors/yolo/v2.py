"""YOLO v2 (Redmon and Farhadi, 2017)."""

from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from kdet.detectors.yolo.anchored import AnchoredYolo, Assigned, box_codes
from kdet.detectors.yolo.base import total
from kdet.losses.focal import cross_entropy
from kdet.ops.replicas import replica_count
from kdet.ops.types import Batch, Tensor

PRIOR_WEIGHT = 0.01


@keras.saving.register_keras_serializable("kdet")
class YoloV2(AnchoredYolo):
    """One [region] head, with a softmax over classes and objectness that learns the IoU.

    For the first `prior_images`, predictions without an object are drawn towards their anchors.
    """

    saved_settings = (*AnchoredYolo.saved_settings, "prior_images")

    def __init__(self, *args: Any, prior_images: int = 12_800, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.prior_images = prior_images
        self.images_seen = self.add_weight(
            (), "zeros", "float32", trainable=False, autocast=False, name="images_seen"
        )

    def successor(self, class_names: Sequence[str], **changes: Any) -> Self:
        changes.setdefault("prior_images", 0)  # the boxes are already trained
        return super().successor(class_names, **changes)

    def class_scores(self, logits: Tensor) -> Tensor:
        # Keras's `softmax` warns when there is one class.
        return ops.exp(ops.log_softmax(logits)) if self.head()["softmax"] else ops.sigmoid(logits)

    def class_error(self, one_hot: Tensor, logits: Tensor) -> Tensor:
        if self.head()["softmax"]:
            return -ops.sum(one_hot * ops.log_softmax(logits), axis=-1)
        return ops.sum(cross_entropy(one_hot, logits), axis=-1)

    def loss_from(
        self, raw: Tensor, assigned: Assigned, batch: Batch, training: bool
    ) -> dict[str, Tensor]:
        head, counted = self.head(), assigned.counted
        error = ops.sum(ops.square(assigned.codes[0] - assigned.codes[1]), axis=-1)
        own = head["coord_scale"] * assigned.size_weight * error / 2
        box_loss = total(self.box_term(own, assigned.boxes, assigned.codes), counted)
        if training:
            drift = ops.sum(ops.square(box_codes(raw) - ops.array([0.5, 0.5, 0.0, 0.0])), axis=-1)
            early = ops.less(self.images_seen, self.prior_images)
            box_loss += PRIOR_WEIGHT * total(drift / 2, assigned.free & early)
            self.images_seen.assign_add(ops.cast(ops.shape(raw)[0] * replica_count(), "float32"))

        wanted = assigned.iou if head["rescore"] else 1.0
        missed = total(ops.square(ops.sigmoid(assigned.raw[..., 4]) - wanted), counted)
        imagined = total(ops.square(ops.sigmoid(raw[..., 4])), assigned.background)
        classes = self.class_error(assigned.own_label, assigned.raw[..., 5:])
        return {
            "class_loss": head["class_scale"] * total(classes, counted),
            "box_loss": box_loss,
            "object_loss": (head["object_scale"] * missed + head["noobject_scale"] * imagined) / 2,
        }
