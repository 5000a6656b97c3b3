"""Softmax cross-entropy with a background class."""

import keras
from keras import ops

from kdet.ops.types import Tensor


@keras.saving.register_keras_serializable("kdet")
class SoftmaxLoss(keras.losses.Loss):
    """Cross-entropy from one-hot rows and logits. Column 0 is the background.

    A subclass tells `MultiTaskLoss` that the logits have that column.
    """

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return -ops.sum(y_true * ops.log_softmax(y_pred), axis=-1)
