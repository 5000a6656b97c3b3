"""YOLO9000 (Redmon and Farhadi, 2017)."""

import logging
from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from kdet.detectors.yolo.anchored import Assigned
from kdet.detectors.yolo.base import occupied, total
from kdet.detectors.yolo.v2 import YoloV2
from kdet.errors import InputError
from kdet.losses.hierarchical import HierarchicalLoss
from kdet.ops.indexing import gather
from kdet.ops.tree import descend, log_probabilities
from kdet.ops.types import Batch, Tensor

log = logging.getLogger(__name__)


@keras.saving.register_keras_serializable("kdet")
class Yolo9000(YoloV2):
    """YOLO v2 whose classes form a tree, and which also learns from labels of whole images.

    Each box gets one class, the deepest that is likely enough, and its objectness as the score.

    Args:
        parents: Each class's parent, or -1 at the top. Default: all are at the top.
        tree_threshold: The probability that a class needs for prediction to descend to it.
    """

    saved_settings = (*YoloV2.saved_settings, "parents", "tree_threshold")
    learns_from_image_labels = True

    def __init__(
        self,
        class_names: Sequence[str],
        *args: Any,
        parents: Sequence[int] | None = None,
        tree_threshold: float = 0.5,
        **kwargs: Any,
    ) -> None:
        parents = [-1] * len(class_names) if parents is None else list(parents)
        if len(parents) != len(class_names) or any(not -1 <= p < n for n, p in enumerate(parents)):
            raise InputError("parents must give each class an earlier class, or -1")
        super().__init__(class_names, *args, **kwargs)
        self.parents = parents
        self.tree_threshold = tree_threshold

    def successor(self, class_names: Sequence[str], **changes: Any) -> Self:
        if list(class_names) != self.class_names and "parents" not in changes:
            if max(self.parents) >= 0:
                log.warning(
                    "The new classes are not those of the model's tree, so they form no tree"
                )
            changes["parents"] = None
        return super().successor(class_names, **changes)

    def class_scores(self, logits: Tensor) -> Tensor:
        nodes = descend(logits, self.parents, self.tree_threshold)
        return ops.one_hot(nodes, len(self.class_names), dtype="float32")

    def class_error(self, one_hot: Tensor, logits: Tensor) -> Tensor:
        return HierarchicalLoss(self.parents).call(one_hot, logits)

    def loss_from(
        self, raw: Tensor, assigned: Assigned, batch: Batch, training: bool
    ) -> dict[str, Tensor]:
        # In an image with only a label, the prediction that believes most in it answers for it.
        labelled = (batch.image_labels >= 0)[:, None]
        one_hot = ops.one_hot(batch.image_labels[:, None], len(self.class_names), dtype="float32")
        frozen = ops.stop_gradient(raw)
        belief = ops.sum(one_hot * log_probabilities(frozen[..., 5:], self.parents), axis=-1)
        row = ops.argmax(belief + ops.log_sigmoid(frozen[..., 4]), axis=1)[:, None]

        # As in Darknet, the others are background and its own objectness is left alone. The paper
        # raises it, which makes an early wrong choice last.
        background = assigned.background & ~occupied(row, labelled, raw.shape[1])
        terms = super().loss_from(raw, assigned._replace(background=background), batch, training)
        classes = total(self.class_error(one_hot, gather(raw, row)[..., 5:]), labelled)
        terms["class_loss"] += self.head()["class_scale"] * classes
        return terms
