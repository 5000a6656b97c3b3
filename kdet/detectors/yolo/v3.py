"""YOLO v3 (Redmon and Farhadi, 2018)."""

from typing import Any

import keras
from keras import ops

from kdet.detectors.yolo.anchored import AnchoredYolo, Assigned
from kdet.detectors.yolo.base import total
from kdet.losses.focal import cross_entropy
from kdet.ops.types import Batch, Tensor


@keras.saving.register_keras_serializable("kdet")
class YoloV3(AnchoredYolo):
    """[yolo] heads at several scales, with a sigmoid for each class, so a box may have several.

    Args:
        anchors_per_object: Above 1, an object also trains further anchors of a similar shape, as
            in YOLO v4.
        iou_targets: The target of objectness is the box's IoU with the truth, as in YOLO v2.
        **kwargs: See `Yolo`.
    """

    saved_settings = (*AnchoredYolo.saved_settings, "anchors_per_object", "iou_targets")

    def __init__(
        self, *args: Any, anchors_per_object: int = 1, iou_targets: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.anchors_per_object = anchors_per_object
        self.iou_targets = iou_targets

    def class_scores(self, logits: Tensor) -> Tensor:
        return ops.sigmoid(logits)

    def loss_from(
        self, raw: Tensor, assigned: Assigned, batch: Batch, training: bool
    ) -> dict[str, Tensor]:
        chosen, targets = assigned.raw, assigned.codes[0]
        # Darknet applies target - sigmoid(t) to the logit, which is the gradient of cross-entropy.
        centre = cross_entropy(targets[..., :2], chosen[..., :2])
        size = ops.square(targets[..., 2:] - chosen[..., 2:4]) / 2
        own = assigned.size_weight * ops.sum(centre + size, axis=-1)
        classes = ops.sum(cross_entropy(assigned.labels, chosen[..., 5:]), axis=-1)
        objectness = cross_entropy(assigned.iou if self.iou_targets else 1.0, chosen[..., 4])
        return {
            "class_loss": total(classes, assigned.counted),
            "box_loss": total(self.box_term(own, assigned.boxes, assigned.codes), assigned.counted),
            "object_loss": total(objectness, assigned.counted)
            + total(ops.softplus(raw[..., 4]), assigned.background),
        }
