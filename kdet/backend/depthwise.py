"""Depthwise convolution with a gradient that is fast in TensorFlow on a CPU.

oneDNN has fast gradients only for 3x3 kernels of stride 1; others take up to 30 times as long.
Both gradients are themselves depthwise convolutions, and those it does fast.
"""

from collections.abc import Callable
from typing import Any

from keras import ops

type Tensor = Any


def convolve(inputs: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """`kernel` is [k, k, C, 1] with k odd, and the inputs are padded by k // 2 on all sides."""
    dense = _same if kernel.shape[0] == 3 else ops.custom_gradient(_with_gradient)
    outputs = dense(inputs, kernel)
    if stride == 1:
        return outputs
    # This takes every other cell, several times as fast as a slice does.
    return ops.average_pool(outputs, 1, stride, "valid", "channels_last")


def _same(inputs: Tensor, kernel: Tensor) -> Tensor:
    return ops.depthwise_conv(inputs, kernel, 1, "same", "channels_last")


def _with_gradient(inputs: Tensor, kernel: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
    size, _, channels, _ = kernel.shape
    height, width = ops.shape(inputs)[1:3]

    def as_channels(maps: Tensor) -> Tensor:
        return ops.reshape(ops.transpose(maps, (1, 2, 0, 3)), (height, width, -1))

    def gradient(upstream: Tensor) -> tuple[Tensor, Tensor]:
        # Each image's own gradient map slides over its inputs.
        side = (size // 2, size // 2)
        padded = ops.pad(as_channels(inputs), (side, side, (0, 0)))[None]
        parts = ops.depthwise_conv(
            padded, as_channels(upstream)[..., None], 1, "valid", "channels_last"
        )
        of_kernel = ops.sum(ops.reshape(parts, (size, size, -1, channels, 1)), axis=2)
        return _same(upstream, ops.flip(kernel, (0, 1))), of_kernel

    return _same(inputs, kernel), gradient
