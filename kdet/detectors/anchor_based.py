"""The family of detectors that classify and refine a fixed set of anchors."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from kdet.detectors.base import Detector
from kdet.losses.multitask import MultiTaskLoss
from kdet.ops.coding import UNIT_WEIGHTS, Weights, decode, encode
from kdet.ops.indexing import gather
from kdet.ops.types import Batch, Tensor


class AnchorDetector(Detector):
    """Its network gives "class_logits" [B, A, K] and "box_deltas" [B, A, 4].

    A member supplies `anchors` and `match`.
    """

    loss_names = ("class_loss", "box_loss")
    delta_weights: ClassVar[Weights] = UNIT_WEIGHTS

    def __init__(
        self, network: keras.Model, class_names: Sequence[str], loss: MultiTaskLoss, **kwargs: Any
    ) -> None:
        super().__init__(network, class_names, **kwargs)
        self.objective = loss  # Keras owns the attribute `loss`

    @classmethod
    def box_loss_options(cls, box_loss: keras.losses.Loss | str, weight: float) -> dict[str, Any]:
        return {"loss": MultiTaskLoss(box_loss=box_loss, box_weight=weight)}

    def anchors(self, image_size: tuple[int, int]) -> np.ndarray:
        """[A, 4], in the order of the network's rows."""
        raise NotImplementedError

    def match(self, anchors: Tensor, batch: Batch) -> Tensor:
        """[B, A]: each anchor's row of truth, or an `Unmatched` value."""
        raise NotImplementedError

    def loss_terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        anchors, logits, deltas = self._forward(batch.images, training)
        matches = self.match(anchors, batch)
        positive, rows = matches >= 0, ops.maximum(matches, 0)
        labels = ops.where(positive, gather(batch.labels, rows), matches)
        truth = ops.where(positive[..., None], gather(batch.boxes, rows), anchors)
        if self.objective.compares_boxes:
            compared = truth, decode(deltas, anchors, self.delta_weights)
        else:
            compared = encode(truth, anchors, self.delta_weights), deltas
        terms = self.objective.terms(labels, logits, *compared)
        return {name: ops.mean(values) for name, values in terms.items()}

    def candidates(self, images: Tensor) -> tuple[Tensor, Tensor]:
        anchors, logits, deltas = self._forward(images, training=False)
        return decode(deltas, anchors, self.delta_weights), ops.sigmoid(logits)

    def _forward(self, images: Tensor, training: bool) -> tuple[Tensor, Tensor, Tensor]:
        anchors = self.anchors(tuple(images.shape[1:3]))
        outputs = self.network(images, training=training)
        # The reshape restores the static row count, which a free batch size hides.
        logits, deltas = (
            ops.reshape(ops.cast(outputs[key], "float32"), (-1, len(anchors), values))
            for key, values in (("class_logits", len(self.class_names)), ("box_deltas", 4))
        )
        return ops.convert_to_tensor(anchors), logits, deltas

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "loss": keras.saving.serialize_keras_object(self.objective)}
