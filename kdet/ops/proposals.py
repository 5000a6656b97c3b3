"""From an RPN's outputs to proposals."""

from collections.abc import Callable, Sequence

import numpy as np
from keras import ops

from kdet.ops.boxes import centre_and_size, clip
from kdet.ops.coding import PLAIN_DELTAS
from kdet.ops.indexing import gather
from kdet.ops.nms import suppress
from kdet.ops.types import Tensor

NMS_THRESHOLD = 0.7


def propose(
    levels: Sequence[tuple[np.ndarray, Tensor, Tensor]],
    image_size: tuple[int, int],
    per_level: int,
    count: int,
    min_side: float,
    nms: Callable[..., Tensor] = suppress,
) -> Tensor:
    """[B, count, 4], best first and padded with 0. No gradient flows through them.

    Each level has anchors [A, 4], logits [B, A] and deltas [B, A, 4]. Its best `per_level` are
    decoded and clipped, and suppress only each other.
    """
    parts = []
    for level, (anchors, logits, deltas) in enumerate(levels):
        best, rows = ops.top_k(ops.stop_gradient(logits), min(per_level, len(anchors)))
        chosen = gather(ops.stop_gradient(deltas), rows)
        boxes = PLAIN_DELTAS.decode(chosen, ops.take(anchors, rows, axis=0))
        parts.append((best, clip(boxes, *image_size), ops.full_like(rows, level)))
    scores, boxes, groups = (ops.concatenate(part, axis=1) for part in zip(*parts, strict=True))
    if len(levels) > 1:
        _, order = ops.top_k(scores, scores.shape[1])
        boxes, groups = gather(boxes, order), gather(groups, order)
    _, _, width, height = centre_and_size(boxes)
    large = ops.minimum(width, height) >= min_side
    rows = nms(boxes, groups, large, NMS_THRESHOLD, count)
    return ops.where((rows >= 0)[..., None], gather(boxes, ops.maximum(rows, 0)), 0.0)
