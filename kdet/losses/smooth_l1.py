"""Smooth L1 loss (Girshick, 2015)."""

from typing import Any

import keras
from keras import ops

from kdet.ops.types import Tensor


@keras.saving.register_keras_serializable("kdet")
class SmoothL1Loss(keras.losses.Loss):
    """Quadratic for errors below `beta` and L1 above, summed over the last axis.

    `beta=0` is plain L1.
    """

    def __init__(self, beta: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.beta = beta

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if self.beta == 0:
            mean = keras.losses.mean_absolute_error(y_true, y_pred)
        else:
            mean = keras.losses.huber(y_true, y_pred, delta=self.beta) / self.beta
        return mean * ops.cast(ops.shape(y_pred)[-1], mean.dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "beta": self.beta}
