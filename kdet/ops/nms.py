"""Exact greedy non-maximum suppression with static shapes, so that XLA compiles it."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from kdet.ops.boxes import pairwise_iou
from kdet.ops.indexing import gather
from kdet.ops.types import PADDING, Tensor

LEAST_TILE, GREATEST_TILE = 256, 1024
FEW_PAIRS = 16  # for each pair that is kept; so few are sorted in one step


def best_pairs(scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` best of `scores` [B, A, K], best first, with the row and the class of each."""
    anchors, classes = scores.shape[1:]
    if anchors <= count or anchors * classes <= FEW_PAIRS * count:
        flat = ops.reshape(scores, (-1, anchors * classes))
        best, pairs = ops.top_k(flat, min(count, anchors * classes))
        return best, pairs // classes, pairs % classes
    # The best pairs all belong to the best anchors, so two small sorts replace one huge one.
    _, rows = ops.top_k(ops.max(scores, axis=-1), count)
    best, pairs = ops.top_k(ops.reshape(gather(scores, rows), (-1, count * classes)), count)
    return best, gather(rows, pairs // classes), pairs % classes


def top_candidates(boxes: Tensor, scores: Tensor, count: int) -> dict[str, Tensor]:
    """`best_pairs` with their `boxes`, which are [B, A, 4], or [B, A, K, 4] for each class."""
    best, rows, labels = best_pairs(scores, count)
    if len(boxes.shape) == 4:
        anchors, classes = scores.shape[1:]
        boxes, rows = ops.reshape(boxes, (-1, anchors * classes, 4)), rows * classes + labels
    return {"boxes": gather(boxes, rows), "scores": best, "labels": labels}


def best_of_each_level(scores: Tensor, rows: Sequence[int], count: int) -> Tensor:
    """`scores` [B, A, K], with 0 for all but the `count` best in each run of that many `rows`."""
    levels = []
    for level in ops.split(scores, np.cumsum(rows)[:-1].tolist(), axis=1):
        least = best_pairs(level, count)[0][:, -1:, None]
        levels.append(ops.where(level >= least, level, 0.0))
    return ops.concatenate(levels, axis=1)


def best_of_each_class(scores: Tensor, count: int) -> Tensor:
    """`scores` [B, A, K], with 0 for all but the `count` best of each class."""
    best, _ = ops.top_k(ops.swapaxes(scores, 1, 2), min(count, scores.shape[1]))
    return ops.where(scores >= best[:, None, :, -1], scores, 0.0)


def suppress(
    boxes: Tensor, groups: Tensor, valid: Tensor, iou_threshold: float, max_kept: int
) -> Tensor:
    """Indices [B, max_kept] of the surviving `boxes` [B, N, 4], in order, then PADDING.

    Boxes must be sorted best first. Only `valid` [B, N] ones take part, and only those with equal
    `groups` [B, N] suppress each other. Tiles are settled one after another until every image has
    `max_kept` boxes or no valid one left, so the cost follows the boxes needed, not N squared.
    """
    total = boxes.shape[1]
    tile = min(max(max_kept, LEAST_TILE), GREATEST_TILE, total)
    outranks = np.triu(np.ones((tile, tile), bool), k=1)
    in_batch = ops.zeros_like(groups[:, :1], dtype="int32")  # [B, 1], for broadcasting
    ends = ops.max(ops.where(valid, np.arange(1, total + 1, dtype="int32"), 0), axis=1)

    # Inside the loop an empty slot holds `total`, which sorts after every real index.
    def lookup(values: Tensor, indices: Tensor) -> Tensor:
        return gather(values, ops.minimum(indices, total - 1))

    def clashes(a: Tensor, b: Tensor) -> Tensor:
        same_group = ops.equal(lookup(groups, a)[:, :, None], lookup(groups, b)[:, None, :])
        return same_group & (pairwise_iou(lookup(boxes, a), lookup(boxes, b)) > iou_threshold)

    def unfinished(start: Tensor, kept: Tensor) -> Tensor:
        return ops.any((kept[:, -1] >= total) & (start < ends))

    def settle_tile(start: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        rows = in_batch + start + np.arange(tile, dtype="int32")
        beaten = ops.any(clashes(kept, rows) & (kept < total)[:, :, None], axis=1)
        open_rows = lookup(valid, rows) & (rows < total) & ~beaten
        keep = _fixed_point(open_rows, clashes(rows, rows) & outranks)
        merged = ops.concatenate([kept, ops.where(keep, rows, total)], axis=1)
        return start + tile, -ops.top_k(-merged, max_kept)[0]

    empty = in_batch + np.full(max_kept, total, "int32")
    _, kept = ops.while_loop(unfinished, settle_tile, (ops.convert_to_tensor(0, "int32"), empty))
    return ops.where(kept < total, kept, PADDING)


def _fixed_point(open_rows: Tensor, suppresses: Tensor) -> Tensor:
    """Repeat "keep j unless a kept i suppresses it" until nothing changes: that is greedy NMS."""

    def sweep(keep: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return open_rows & ~ops.any(suppresses & keep[:, :, None], axis=1), keep

    def changed(keep: Tensor, previous: Tensor) -> Tensor:
        return ops.any(ops.not_equal(keep, previous))

    return ops.while_loop(changed, sweep, (open_rows, ops.zeros_like(open_rows)))[0]
