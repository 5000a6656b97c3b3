"""What makes a step on several devices equal a step on one, under `tf.distribute`.

Anywhere else there is one replica. JAX shards the arrays of a single program, so it needs none of
this.
"""

from typing import Any, NamedTuple

import keras
from keras import ops

from kdet.ops.fusing import F, compiled, on_tensorflow_cpu
from kdet.ops.types import Tensor


class Ratio(NamedTuple):
    """A loss that is a sum over a count, such as that of the positives."""

    total: Tensor
    divisor: Tensor


def replica_count() -> int:
    context = _context()
    return context.num_replicas_in_sync if context else 1


def global_share(term: Ratio | Tensor) -> Tensor:
    """This replica's part of the whole batch's loss. A scalar must be a mean over its images."""
    if not isinstance(term, Ratio):
        return term / replica_count()
    divisor = ops.stop_gradient(term.divisor)
    if context := _context():
        divisor = context.all_reduce("SUM", divisor)
    return term.total / ops.maximum(divisor, 1.0)


def uniform_rows(
    shape: tuple[Any, ...], generator: keras.random.SeedGenerator, axis: int = 0
) -> Tensor:
    """Values in [0, 1), with images along `axis`: this replica's rows of the whole batch's."""
    if not (context := _context()):
        return keras.random.uniform(shape, dtype="float32", seed=generator)
    shape = (*shape[:axis], context.num_replicas_in_sync, *shape[axis:])
    values = keras.random.uniform(shape, dtype="float32", seed=generator)
    return ops.take(values, context.replica_id_in_sync_group, axis=axis)


def compiled_in_replica(function: F) -> F:
    """Keras turns XLA off under a strategy, because replicas cannot talk from inside it.

    `function` must not talk. On GPUs it is then compiled by itself, and so is its gradient.
    """
    return compiled(function) if _context() and not on_tensorflow_cpu() else function


def _context() -> Any:
    if keras.backend.backend() != "tensorflow":
        return None
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    return context if context and context.num_replicas_in_sync > 1 else None
