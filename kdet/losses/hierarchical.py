"""Cross-entropy over a WordTree (Redmon and Farhadi, 2017)."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kdet.ops.tree import log_probabilities
from kdet.ops.types import Tensor


@keras.saving.register_keras_serializable("kdet")
class HierarchicalLoss(keras.losses.Loss):
    """The softmax cross-entropy among siblings, summed over a one-hot label and its ancestors.

    Nodes below the label or off its path get no gradient, so an inner node is a valid label.

    Args:
        parents: Each class's parent, or -1 at the top. Parents come before their children.
    """

    def __init__(self, parents: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.parents = list(parents)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return -ops.sum(y_true * log_probabilities(y_pred, self.parents), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "parents": self.parents}
