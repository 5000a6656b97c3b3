"""The Darknet layers that Keras does not have."""

from typing import Any

import keras
from keras import ops

from kdet.ops.types import Tensor


class Reorg(keras.layers.Layer):
    """YOLO v2's passthrough, which released weights depend on.

    It is not space-to-depth: it reinterprets the channels-first buffer, and so also moves values
    between positions.
    """

    def __init__(self, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stride = stride

    def call(self, inputs: Tensor) -> Tensor:
        (height, width, channels), step = inputs.shape[1:], self.stride
        x = ops.transpose(inputs, (0, 3, 1, 2))
        x = ops.reshape(x, (-1, channels // step**2, height, step, width, step))
        x = ops.transpose(x, (0, 3, 5, 1, 2, 4))
        x = ops.reshape(x, (-1, channels * step**2, height // step, width // step))
        return ops.transpose(x, (0, 2, 3, 1))

    def compute_output_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        sides = (None if side is None else side // self.stride for side in shape[1:3])
        return (shape[0], *sides, shape[3] * self.stride**2)


class LocallyConnected(keras.layers.Layer):
    """A convolution with its own kernel and bias at each position."""

    def __init__(self, filters: int, size: int, stride: int, padding: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.size = size
        self.stride = stride
        self.padding = padding

    def build(self, shape: tuple[Any, ...]) -> None:
        _, height, width, filters = self.compute_output_shape(shape)
        window = (self.size, self.size, shape[3])
        spread = keras.initializers.RandomNormal(stddev=(2 / (self.size**2 * shape[3])) ** 0.5)
        self.kernel = self.add_weight((height, width, *window, filters), spread, name="kernel")
        self.bias = self.add_weight((height, width, filters), "zeros", name="bias")

    def call(self, inputs: Tensor) -> Tensor:
        height, width, filters = self.bias.shape
        side, step = (self.padding, self.padding), self.stride
        x = ops.pad(inputs, ((0, 0), side, side, (0, 0)))
        windows = [
            x[:, row::step, column::step][:, :height, :width]
            for row in range(self.size)
            for column in range(self.size)
        ]
        kernel = ops.reshape(self.kernel, (height, width, -1, filters))
        return ops.einsum("bhwi,hwio->bhwo", ops.concatenate(windows, axis=-1), kernel) + self.bias

    def compute_output_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        sides = ((side + 2 * self.padding - self.size) // self.stride + 1 for side in shape[1:3])
        return (shape[0], *sides, self.filters)
