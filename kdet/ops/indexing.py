"""Gathering and scattering within each image of a batch."""

from keras import ops

from kdet.ops.types import Tensor


def gather(values: Tensor, indices: Tensor) -> Tensor:
    """Rows `indices` [B, N] of `values` [B, M, ...], as [B, N, ...].

    One flat lookup, where `take_along_axis` would broadcast the indices over the trailing axes.
    """
    return ops.take(*joined(values, indices), axis=0)


def joined(values: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """All images' rows as one table [B * M, ...], and `indices` [B, N] as rows of that table."""
    images, rows = ops.shape(values)[:2]
    first_row = ops.arange(images, dtype="int32")[:, None] * rows
    flat = ops.reshape(values, (-1, *values.shape[2:]))
    return flat, ops.cast(indices, "int32") + first_row


def last_claimants(claims: Tensor, count: int) -> Tensor:
    """[B, count]: the last row of `claims` [B, M] that names each place, else a negative number.

    A claim of -1 names none.
    """
    images, rows = ops.shape(claims)
    places = ops.arange(images, dtype="int32")[:, None] * (count + 1) + claims + 1
    claimants = ops.reshape(ops.zeros_like(claims) + ops.arange(rows, dtype="int32"), (-1,))
    last = ops.segment_max(claimants, ops.reshape(places, (-1,)), images * (count + 1))
    return ops.reshape(last, (-1, count + 1))[:, 1:]
