"""Focal loss (Lin et al., 2017)."""

from typing import Any

import keras
from keras import ops

from kdet.ops.types import Tensor


def cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    """The binary cross-entropy of each element."""
    return ops.softplus(logits) - targets * logits


@keras.saving.register_keras_serializable("kdet")
class FocalLoss(keras.losses.Loss):
    """Sigmoid focal loss from logits, summed over the last axis.

    Keras's `BinaryFocalCrossentropy` averages over classes instead, and goes through clipped
    probabilities, which leave no gradient on the most wrong predictions.

    Args:
        alpha: Weight of positives; negatives get `1 - alpha`. `None` weights both by 1.
        gamma: How strongly easy examples are discounted. 0 gives cross-entropy.
    """

    def __init__(self, alpha: float | None = 0.25, gamma: float = 2.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = alpha
        self.gamma = gamma

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        loss = cross_entropy(y_true, y_pred)
        miss = ops.abs(y_true - ops.sigmoid(y_pred))
        if self.gamma == 2:  # several times faster than `power` on a CPU
            loss *= ops.square(miss)
        else:  # the floor keeps the gradient finite for gamma below 1
            loss *= ops.power(ops.maximum(miss, 1e-12), self.gamma)
        if self.alpha is not None:
            loss *= (1 - self.alpha) + (2 * self.alpha - 1) * y_true
        return ops.sum(loss, axis=-1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "alpha": self.alpha, "gamma": self.gamma}
