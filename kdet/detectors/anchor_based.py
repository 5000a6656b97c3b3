"""The family of detectors that classify and refine a fixed set of anchors."""

import numpy as np
from keras import ops

from kdet.detectors.multitask import MultiTaskDetector
from kdet.ops.coding import decode
from kdet.ops.fusing import fused
from kdet.ops.matching import matched_truth
from kdet.ops.types import Batch, Tensor


class AnchorDetector(MultiTaskDetector):
    """Its network gives "class_logits" [B, A, K] and "box_deltas" [B, A, 4].

    A member supplies `anchors` and `match`.
    """

    def anchors(self, image_size: tuple[int, int]) -> np.ndarray:
        """[A, 4], in the order of the network's rows."""
        raise NotImplementedError

    def match(self, anchors: Tensor, batch: Batch) -> Tensor:
        """[B, A]: each anchor's row of truth, or an `Unmatched` value."""
        raise NotImplementedError

    def loss_terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        anchors, logits, deltas = self._forward(batch.images, training)
        matches = fused(lambda: self.match(anchors, batch), batch.labels.shape[1], logits.shape[1])
        labels, truth = matched_truth(matches, batch, anchors)
        parts = (labels, logits, truth, deltas, anchors, self.delta_weights)
        losses = (self.objective, self.objective.class_loss, self.objective.box_loss)
        if any(not type(loss).__module__.startswith("kdet.") for loss in losses):
            return self.objective.batch_terms(*parts)  # XLA may not know a user's operations
        return fused(lambda: self.objective.batch_terms(*parts), *logits.shape[1:])

    def candidates(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        anchors, logits, deltas = self._forward(inputs, training=False)
        return decode(deltas, anchors, self.delta_weights), self.class_scores(logits)

    def _forward(self, images: Tensor, training: bool) -> tuple[Tensor, Tensor, Tensor]:
        anchors = self.anchors(tuple(images.shape[1:3]))
        outputs = self.network(images, training=training)
        columns = len(self.class_names) + self.has_background
        # The reshape restores the static row count, which a free batch size hides.
        logits, deltas = (
            ops.reshape(ops.cast(outputs[key], "float32"), (-1, len(anchors), values))
            for key, values in (("class_logits", columns), ("box_deltas", 4))
        )
        return ops.convert_to_tensor(anchors), logits, deltas
