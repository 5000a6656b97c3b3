"""Assignment of anchors or proposals to truth by overlap."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from kdet.ops.boxes import EPSILON, area, centre_and_size, intersection
from kdet.ops.indexing import gather, last_claimants
from kdet.ops.types import Batch, Tensor, Unmatched

ATSS_CANDIDATES = 9  # on each level


def overlaps(boxes: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Compare `boxes` [A, 4] or [B, A, 4] with the truth.

    Returns their IoU [B, M, A] with each object, which is at most 0 in rows that hold no object,
    and the greatest share [B, A] of each box that lies in one ignored region.
    """
    boxes = ops.expand_dims(boxes, -3)
    shared = intersection(batch.boxes[:, :, None, :], boxes)
    own_area = area(boxes)
    is_object = (batch.labels >= 0) & ~batch.ignore
    # An infinite area gives other rows IoU 0 without another pass over the big tensor.
    object_area = ops.where(is_object & (area(batch.boxes) > 0), area(batch.boxes), float("inf"))
    union = object_area[:, :, None] + own_area - shared
    # Ignored rows hold minus their share, so that both results come from one tensor. If the share
    # had its own reduction, XLA's GPU tuner would try a kernel that takes minutes to compile.
    iou = shared / ops.where(batch.ignore[:, :, None], -ops.maximum(own_area, EPSILON), union)
    return iou, -ops.min(iou, axis=1)


def match(anchors: Tensor, batch: Batch, positive_iou: float, background_iou: float) -> Tensor:
    """For each of `anchors` [A, 4], the row of its object or an `Unmatched` value: [B, A].

    An anchor is positive from `positive_iou` up, or when no anchor overlaps some object more. It
    then takes the object that it overlaps most. It is background below `background_iou`, unless
    that share of it lies inside an ignored region.
    """
    iou, ignored = overlaps(anchors, batch)
    best_for_object = ops.max(iou, axis=2, keepdims=True)
    unreachable = 2.0  # an object that no anchor touches must not claim them all
    forced = ops.any(iou >= ops.where(best_for_object > 0, best_for_object, unreachable), axis=1)
    by_overlap = match_by_overlap(iou, ignored, positive_iou, background_iou)
    return ops.where(forced, ops.argmax(iou, axis=1), by_overlap)


def match_by_overlap(
    iou: Tensor, ignored: Tensor, positive_iou: float, background_iou: float
) -> Tensor:
    """`match` by the thresholds alone, from what `overlaps` gives."""
    best_iou = ops.max(iou, axis=1)
    background = ops.maximum(best_iou, ignored) < background_iou
    unmatched = ops.where(background, int(Unmatched.BACKGROUND), int(Unmatched.IGNORED))
    return ops.where(best_iou >= positive_iou, ops.argmax(iou, axis=1), unmatched)


def match_in_two_steps(
    anchors: Tensor, batch: Batch, positive_iou: float, one_to_one: bool = True
) -> Tensor:
    """SSD's `match`: each object takes one anchor, best pairs first; others go by `positive_iou`.

    Without `one_to_one`, objects with the same best anchor leave it to the last, as in torchvision.
    """
    iou, ignored = overlaps(anchors, batch)
    rows = ops.arange(ops.shape(batch.labels)[1], dtype="int32")
    count = anchors.shape[0]

    def settle(claims: Tensor, waiting: Tensor) -> tuple[Tensor, Tensor]:
        """Give each waiting object its best free anchor, unless another overlaps that more."""
        free = ops.where((last_claimants(claims, count) >= 0)[:, None, :], 0.0, iou)
        worth = ops.max(free, axis=2, keepdims=True)
        # An argmax, in a form that XLA vectorises on a CPU.
        wish = ops.min(ops.where(free >= worth, np.arange(count, dtype="int32"), count - 1), axis=2)
        waiting &= worth[..., 0] > 0
        bids = ops.take_along_axis(iou, wish[:, None, :], axis=2)  # [B, bidder, wisher]
        rival = ops.argmax(ops.where(waiting[:, :, None], bids, -1.0), axis=1)
        granted = waiting & ops.equal(rival, rows)
        return ops.where(granted, wish, claims), waiting & ~granted

    reachable = ops.max(iou, axis=2) > 0
    if one_to_one:
        start = (ops.zeros_like(batch.labels) - 1, reachable)
        claims, _ = ops.while_loop(lambda _, waiting: ops.any(waiting), settle, start)
    else:
        claims = ops.where(reachable, ops.argmax(iou, axis=2), -1)
    owner = last_claimants(claims, count)
    return ops.where(owner >= 0, owner, match_by_overlap(iou, ignored, positive_iou, positive_iou))


def match_adaptively(levels: Sequence[np.ndarray], batch: Batch, least_side: float) -> Tensor:
    """`match` by ATSS (Zhang et al., 2020), for the anchors [n, 4] of each level.

    An object's candidates are the nine nearest anchors of each level, and any that tie with them.
    It takes those whose IoU reaches the candidates' mean plus standard deviation and whose centre
    lies inside it. In that test it is at least `least_side` wide and high, so some centre does.
    """
    anchors = np.concatenate(levels)
    iou, ignored = overlaps(anchors, batch)
    x, y, width, height = (value[..., None] for value in centre_and_size(batch.boxes))
    centres = (anchors[:, :2] + anchors[:, 2:]) / 2
    across, down = ops.abs(x - centres[:, 0]), ops.abs(y - centres[:, 1])
    width, height = ops.maximum(width, least_side), ops.maximum(height, least_side)
    holds = (across <= width / 2) & (down <= height / 2)
    ends = np.cumsum([len(level) for level in levels])[:-1].tolist()
    nearness = ops.split(-(ops.square(across) + ops.square(down)), ends, axis=2)
    near = [n >= ops.top_k(n, min(ATSS_CANDIDATES, n.shape[2]))[0][..., -1:] for n in nearness]
    candidate = ops.cast(ops.concatenate(near, axis=2), "float32")

    def mean(values: Tensor) -> Tensor:
        total, count = (ops.sum(v, axis=2, keepdims=True) for v in (candidate * values, candidate))
        return total / count

    threshold = mean(iou) + ops.sqrt(mean(ops.square(iou - mean(iou))))
    claims = ops.where(holds, candidate * ops.relu(iou), 0.0)
    # Unlike in the paper, every object keeps its best anchor, even below the threshold.
    # Otherwise a thin object could end up with no anchor.
    threshold = ops.minimum(threshold, ops.max(claims, axis=2, keepdims=True))
    claims = ops.where(claims >= threshold, claims, 0.0)
    return match_by_overlap(claims, ops.cast(ignored >= 0.4, "float32"), EPSILON, EPSILON)


def matched_truth(matches: Tensor, batch: Batch, otherwise: Tensor) -> tuple[Tensor, Tensor]:
    """The class or `Unmatched` value of each of `matches`, and its object's box or `otherwise`."""
    positive, rows = matches >= 0, ops.maximum(matches, 0)
    labels = ops.where(positive, gather(batch.labels, rows), matches)
    return labels, ops.where(positive[..., None], gather(batch.boxes, rows), otherwise)
