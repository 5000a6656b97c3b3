"""A kernel's gradient as one matrix product, for TensorFlow on a CPU.

oneDNN's own takes up to four times as long where the kernel is larger than the maps, as in a
ResNet's last stage.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

type Tensor = Any


def convolve(inputs: Tensor, kernel: Tensor, stride: int, padding: int) -> Tensor:
    """`inputs` have a static height and width, and get `padding` zeros on all sides."""
    padded = ops.pad(inputs, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    outputs = ops.conv(padded, ops.stop_gradient(kernel), stride, "valid", "channels_last")

    @ops.custom_gradient
    def tied(outputs: Tensor, kernel: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
        def gradient(upstream: Tensor) -> tuple[Tensor, Tensor]:
            patches = _patches(padded, kernel.shape[0], stride)
            rows = ops.reshape(upstream, (-1, kernel.shape[-1]))
            return upstream, ops.reshape(ops.matmul(ops.transpose(patches), rows), kernel.shape)

        return outputs, gradient

    return tied(outputs, kernel)


def _patches(maps: Tensor, size: int, stride: int) -> Tensor:
    """A row for each place of the kernel. A lookup is faster than `extract_patches`."""
    _, height, width, channels = maps.shape
    cells = np.arange(height * width, dtype="int32").reshape(height, width)
    windows = np.lib.stride_tricks.sliding_window_view(cells, (size, size))[::stride, ::stride]
    values = ops.take(ops.reshape(maps, (-1, height * width, channels)), windows.ravel(), axis=1)
    return ops.reshape(values, (-1, size * size * channels))
