"""Layers without trainable weights, which backbones from `keras.applications` need."""

from typing import Any

import keras
from keras import ops

from kdet.ops.types import Tensor


@keras.saving.register_keras_serializable("kdet")
class FrozenNorm(keras.layers.Layer):
    """Batch norm with fixed weights and statistics, which `trainable` does not thaw.

    Weights are ordered gamma, beta, mean, variance.
    """

    def __init__(self, epsilon: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon

    def build(self, input_shape: tuple[Any, ...]) -> None:
        def vector(name: str, initializer: str) -> keras.Variable:
            shape = input_shape[-1:]
            return self.add_weight(shape, initializer, trainable=False, name=name, autocast=False)

        self.gamma = vector("gamma", "ones")
        self.beta = vector("beta", "zeros")
        self.moving_mean = vector("moving_mean", "zeros")
        self.moving_variance = vector("moving_variance", "ones")

    def call(self, inputs: Tensor) -> Tensor:
        scale = self.gamma * ops.rsqrt(self.moving_variance + self.epsilon)
        bias = self.beta - self.moving_mean * scale
        return inputs * ops.cast(scale, inputs.dtype) + ops.cast(bias, inputs.dtype)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "epsilon": self.epsilon}


@keras.saving.register_keras_serializable("kdet")
class ReverseChannels(keras.layers.Layer):
    """From RGB to BGR."""

    def call(self, inputs: Tensor) -> Tensor:
        return ops.concatenate([inputs[..., n : n + 1] for n in (2, 1, 0)], axis=-1)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape
