"""XLA for parts of a step that is not compiled as a whole.

On a CPU, oneDNN's convolutions beat XLA's, so TensorFlow runs the step operation by operation.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import keras

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

WORTH_COMPILING = 2_000_000  # values; a compilation takes about a second


def on_tensorflow_cpu() -> bool:
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.config.get_visible_devices("GPU")


def compiled(function: F) -> F:
    """Only for TensorFlow. The function's gradient is compiled too."""
    import tensorflow as tf

    return tf.function(function, jit_compile=True, autograph=False)


def fused(function: Callable[[], T], *sizes: int | None) -> T:
    """Call `function`, which makes many passes over a tensor, and compile it where that pays.

    The product of `sizes` is that tensor's values, or in a batch those of one image.
    """
    if not on_tensorflow_cpu() or math.prod(size or 1 for size in sizes) < WORTH_COMPILING:
        return function()
    import tensorflow as tf

    return function() if tf.executing_eagerly() else compiled(function)()
