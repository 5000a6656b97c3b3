"""Sums and random draws that give the same on several devices as on one."""

from typing import Any, NamedTuple

import keras
from keras import ops

from kdet.backend import distribution
from kdet.ops.types import Tensor


class Ratio(NamedTuple):
    """A loss that is a sum over a count, such as that of the positives."""

    total: Tensor
    divisor: Tensor


def replica_count() -> int:
    context = distribution.replica()
    return context.num_replicas_in_sync if context else 1


def global_share(term: Ratio | Tensor) -> Tensor:
    """This replica's part of the whole batch's loss. A scalar must be a mean over its images."""
    if not isinstance(term, Ratio):
        return term / replica_count()
    divisor = ops.stop_gradient(term.divisor)
    if context := distribution.replica():
        divisor = context.all_reduce("SUM", divisor)
    return term.total / ops.maximum(divisor, 1.0)


def uniform_rows(
    shape: tuple[Any, ...], generator: keras.random.SeedGenerator, axis: int = 0
) -> Tensor:
    """Values in [0, 1), with images along `axis`: this replica's rows of the whole batch's."""
    if not (context := distribution.replica()):
        return keras.random.uniform(shape, dtype="float32", seed=generator)
    shape = (*shape[:axis], context.num_replicas_in_sync, *shape[axis:])
    values = keras.random.uniform(shape, dtype="float32", seed=generator)
    return ops.take(values, context.replica_id_in_sync_group, axis=axis)
