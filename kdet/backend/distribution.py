"""The replica that a step runs in, under `tf.distribute`.

Anywhere else there is one replica. JAX shards the arrays of a single program, so it has none.
"""

from collections.abc import Callable
from typing import Any

import keras

from kdet.backend import cpu


def replica() -> Any:
    """TensorFlow's context of this replica, or `None` unless there are several."""
    if keras.backend.backend() != "tensorflow":
        return None
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    return context if context and context.num_replicas_in_sync > 1 else None


def compiled_in_replica(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keras turns XLA off under a strategy, because replicas cannot exchange values inside it.

    `function` must exchange none. On GPUs it is then compiled by itself, and so is its gradient.
    """
    if not replica() or cpu.is_in_use():
        return function
    import tensorflow as tf

    return tf.function(function, jit_compile=True, autograph=False)
