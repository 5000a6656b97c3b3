"""YOLO v3 (Redmon and Farhadi, 2018)."""

import keras
from keras import ops

from kdet.detectors.yolo.anchored import AnchoredYolo, Assigned
from kdet.detectors.yolo.base import total
from kdet.losses.focal import cross_entropy
from kdet.ops.types import Batch, Tensor


@keras.saving.register_keras_serializable("kdet")
class YoloV3(AnchoredYolo):
    """[yolo] heads at several scales, with a sigmoid for each class, so a box may have several."""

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
        return {
            "class_loss": total(classes, assigned.counted),
            "box_loss": total(self.box_term(own, assigned.boxes, assigned.codes), assigned.counted),
            "object_loss": total(ops.softplus(-chosen[..., 4]), assigned.counted)
            + total(ops.softplus(raw[..., 4]), assigned.background),
        }
