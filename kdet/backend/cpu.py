"""Faster forms of some operations for TensorFlow on a CPU. Elsewhere, each does the plain thing.

There, oneDNN's convolutions beat XLA's, so a step runs operation by operation and not compiled.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras

from kdet.backend import depthwise, kernel_gradient

WORTH_COMPILING = 2_000_000  # values; a compilation takes about a second
WIDE, FEW_CELLS = 256, 200  # the channels and the map at which oneDNN's kernel gradient is slow

is_exporting = ContextVar("is_exporting", default=False)


@contextmanager
def for_any_machine() -> Iterator[None]:
    """What is traced within is the same graph whichever machine traces it."""
    token = is_exporting.set(True)
    try:
        yield
    finally:
        is_exporting.reset(token)


def is_in_use() -> bool:
    if keras.backend.backend() != "tensorflow" or is_exporting.get():
        return False
    import tensorflow as tf

    return not tf.config.get_visible_devices("GPU")


def fused[T](function: Callable[[], T], *sizes: int | None) -> T:
    """Call `function`, which makes many passes over a tensor, and compile it where that pays.

    The product of `sizes` is the number of values in that tensor, for one image of a batch.
    """
    if not is_in_use() or math.prod(size or 1 for size in sizes) < WORTH_COMPILING:
        return function()
    import tensorflow as tf

    if tf.executing_eagerly():
        return function()
    return tf.function(function, jit_compile=True, autograph=False)()


def gelu(x: Any) -> Any:
    """The exact GELU. TensorFlow computes it with erfc, which is far slower on a CPU than erf."""

    def from_erf() -> Any:
        exact = keras.ops.cast(x, "float32")
        return keras.ops.cast(exact * (1 + keras.ops.erf(exact / math.sqrt(2))) / 2, x.dtype)

    return fused(from_erf, *x.shape) if is_in_use() else keras.ops.gelu(x, approximate=False)


def row_by_row[T](function: Callable[[Any], T], tables: Any) -> T:
    """`function(tables)`. A CPU takes one row of each at a time, so the work stays in its cache.

    The gradient of that loop is slow, so this is for inference.
    """
    return keras.ops.map(function, tables) if is_in_use() else function(tables)


def depthwise_for_training(inputs: Any, kernel: Any, stride: int, padding: int) -> Any | None:
    """A depthwise convolution with a faster gradient, or `None` where there is no such form."""
    size, _, _, multiplier = kernel.shape
    if is_in_use() and multiplier == 1 and 2 * padding + 1 == size:
        return depthwise.convolve(inputs, kernel, stride)
    return None


def convolution_for_training(inputs: Any, kernel: Any, stride: int, padding: int) -> Any | None:
    """A convolution with a faster kernel gradient, or `None` where that would gain nothing."""
    size, _, channels, filters = kernel.shape
    height, width = inputs.shape[1:3]
    if not (is_in_use() and size > 1 and height and width):
        return None
    if min(channels, filters) < WIDE or height * width > FEW_CELLS * stride**2:
        return None
    return kernel_gradient.convolve(inputs, kernel, stride, padding)
