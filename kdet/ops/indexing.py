"""Gathering within each image of a batch."""

from keras import ops

from kdet.ops.types import Tensor


def gather(values: Tensor, indices: Tensor) -> Tensor:
    """Rows `indices` [B, N] of `values` [B, M, ...], as [B, N, ...].

    One flat lookup, where `take_along_axis` would broadcast the indices over the trailing axes.
    """
    images, rows = ops.shape(values)[:2]
    first_row = ops.arange(images, dtype="int32")[:, None] * rows
    flat = ops.reshape(values, (-1, *values.shape[2:]))
    return ops.take(flat, ops.cast(indices, "int32") + first_row, axis=0)
