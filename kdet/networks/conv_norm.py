"""Convolution and batch norm as one layer."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kdet.backend import cpu
from kdet.ops.types import Tensor

EPSILON = 1e-5  # PyTorch's and Darknet's; Keras defaults to 1e-3


@keras.saving.register_keras_serializable("kdet")
class ConvNorm(keras.layers.Layer):
    """A convolution, padded equally on all sides as in PyTorch, then batch norm.

    Whenever the statistics are fixed (in inference, in a layer that is not trainable, or with
    `frozen_norm`), the norm is folded into the kernel and costs no pass over the activations.
    Weights are ordered kernel, gamma, beta, mean, variance.
    """

    momentum = 0.9  # of the moving statistics
    input_mean: np.ndarray | None = None  # if set, `moving_mean` lacks the `response` to it

    def __init__(
        self,
        filters: int,
        size: int,
        stride: int = 1,
        frozen_norm: bool = False,
        padding: int | None = None,
        groups: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.size = size
        self.stride = stride
        self.frozen_norm = frozen_norm
        self.padding = size // 2 if padding is None else padding
        self.groups = groups

    def build(self, input_shape: tuple[Any, ...]) -> None:
        shape = (self.size, self.size, input_shape[-1] // self.groups, self.filters)
        self.kernel = self.add_weight(shape, "he_normal", name="kernel", autocast=False)

        def vector(name: str, initializer: str, trainable: bool) -> keras.Variable:
            return self.add_weight(
                (self.filters,), initializer, trainable=trainable, name=name, autocast=False
            )

        self.gamma = vector("gamma", "ones", not self.frozen_norm)
        self.beta = vector("beta", "zeros", not self.frozen_norm)
        self.moving_mean = vector("moving_mean", "zeros", False)
        self.moving_variance = vector("moving_variance", "ones", False)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if training and self.trainable and not self.frozen_norm:
            outputs = ops.cast(self._convolve(inputs, self.kernel, training), "float32")
            mean, variance = ops.moments(outputs, axes=[0, 1, 2])
            for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
                moving.assign(self.momentum * moving + (1 - self.momentum) * value)
            scale, bias = self._affine(mean, variance)
            return ops.cast(outputs * scale + bias, self.compute_dtype)
        mean = self.moving_mean
        if self.input_mean is not None:
            mean = mean + self.response(self.input_mean)
        scale, bias = self._affine(mean, self.moving_variance)
        outputs = self._convolve(inputs, self.kernel * scale, training)
        return outputs + ops.cast(bias, self.compute_dtype)

    def response(self, channels: np.ndarray) -> Tensor:
        """What the convolution gives where every cell of its input has these values."""
        by_group = channels.reshape(self.groups, -1, 1).swapaxes(0, 1)
        sums = ops.reshape(ops.sum(self.kernel, axis=(0, 1)), (len(by_group), self.groups, -1))
        return ops.reshape(ops.sum(sums * by_group, axis=0), (self.filters,))

    def _affine(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.gamma * ops.rsqrt(variance + EPSILON)
        return scale, self.beta - mean * scale

    def _convolve(self, inputs: Tensor, kernel: Tensor, training: bool) -> Tensor:
        kernel = ops.cast(kernel, self.compute_dtype)
        depthwise = self.groups > 1 and self.groups == inputs.shape[-1]
        if depthwise:
            kernel = ops.reshape(kernel, (self.size, self.size, self.groups, -1))
        if training and self.trainable and (depthwise or self.groups == 1):
            faster = cpu.depthwise_for_training if depthwise else cpu.convolution_for_training
            if (outputs := faster(inputs, kernel, self.stride, self.padding)) is not None:
                return outputs
        same = self.stride == 1 and 2 * self.padding + 1 == self.size
        if self.padding and not same:
            side = (self.padding, self.padding)
            inputs = ops.pad(inputs, ((0, 0), side, side, (0, 0)))
        how = (self.stride, "same" if same else "valid", "channels_last")
        if self.groups == 1:
            return ops.conv(inputs, kernel, *how)
        if depthwise:
            return ops.depthwise_conv(inputs, kernel, *how)
        # Without XLA, TensorFlow has no grouped convolution on a CPU.
        parts = zip(*(ops.split(t, self.groups, axis=-1) for t in (inputs, kernel)), strict=True)
        return ops.concatenate([ops.conv(*part, *how) for part in parts], axis=-1)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        growth = 2 * self.padding - self.size
        sides = (None if n is None else (n + growth) // self.stride + 1 for n in input_shape[1:3])
        return (input_shape[0], *sides, self.filters)

    def get_config(self) -> dict[str, Any]:
        names = ("filters", "size", "stride", "frozen_norm", "padding", "groups")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
