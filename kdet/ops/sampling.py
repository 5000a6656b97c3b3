"""Choosing the rows that a loss counts, with static shapes."""

import numpy as np
from keras import ops

from kdet.ops.indexing import gather
from kdet.ops.types import Tensor, Unmatched


def sample(
    matches: Tensor, keys: Tensor, count: int, positive_share: float
) -> tuple[Tensor, Tensor]:
    """`count` rows of `matches` [B, N]: up to `positive_share` positives, then background.

    Rows with greater `keys` [B, N], which must not be negative, go first. Returns the rows
    [B, count] and their matches. Where candidates run out, the matches are IGNORED.
    """

    def best(candidates: Tensor, wanted: int) -> tuple[Tensor, Tensor]:
        ranked = ops.pad(ops.where(candidates, keys, -1.0), ((0, 0), (0, wanted)), "constant", -1.0)
        found, rows = ops.top_k(ranked, wanted)
        return rows, ops.sum(ops.cast(found >= 0, "int32"), axis=1, keepdims=True)

    positives, positive_count = best(matches >= 0, max(round(count * positive_share), 1))
    negatives, negative_count = best(ops.equal(matches, int(Unmatched.BACKGROUND)), count)
    slots = np.arange(count, dtype="int32")
    places = ops.where(positive_count > slots, slots, positives.shape[1] - positive_count + slots)
    used = positive_count + negative_count > slots
    rows = gather(ops.concatenate([positives, negatives], axis=1), ops.where(used, places, 0))
    return rows, ops.where(used, gather(matches, rows), int(Unmatched.IGNORED))


def spread_keys(matches: Tensor) -> Tensor:
    """Keys for `sample` that are not random, and that ignored rows in between do not change."""
    ranks = ops.cumsum(ops.cast(matches > int(Unmatched.IGNORED), "int32"), axis=1)
    return ops.cast(ranks % 8191 * 5063 % 8191, "float32") / 8191  # steps of the golden ratio


def hard_negatives(losses: Tensor, labels: Tensor, ratio: int) -> Tensor:
    """[B, A]: in each image, the `ratio` background rows per positive with the greatest `losses`.

    An image without positives counts as having one, so that it still teaches.
    """
    background = ops.equal(labels, int(Unmatched.BACKGROUND))
    losses = ops.where(background, ops.stop_gradient(losses), -1.0)
    positives = ops.sum(ops.cast(labels >= 0, "int32"), axis=1, keepdims=True)
    wanted = ops.minimum(ratio * ops.maximum(positives, 1), losses.shape[1])
    least = gather(ops.sort(losses, axis=1), losses.shape[1] - wanted)
    above, tied = losses > least, ops.equal(losses, least)
    room = wanted - ops.sum(ops.cast(above, "int32"), axis=1, keepdims=True)
    return background & (above | tied & (ops.cumsum(ops.cast(tied, "int32"), axis=1) <= room))
