"""Assignment of anchors to truth by overlap."""

from keras import ops

from kdet.ops.boxes import area, intersection
from kdet.ops.types import Batch, Tensor, Unmatched


def match(anchors: Tensor, batch: Batch, positive_iou: float, background_iou: float) -> Tensor:
    """For each of `anchors` [A, 4], the row of its object or an `Unmatched` value: [B, A].

    An anchor is positive from `positive_iou` up, or when no anchor overlaps some object more. It
    then takes the object that it overlaps most. It is background below `background_iou`, unless
    that share of it lies inside an ignored region.
    """
    shared = intersection(batch.boxes[:, :, None, :], anchors)  # [B, M, A]
    anchor_area = area(anchors)
    is_object = (batch.labels >= 0) & ~batch.ignore
    # An infinite area gives other rows IoU 0 without another pass over the big tensor.
    object_area = ops.where(is_object, area(batch.boxes), float("inf"))
    iou = shared / (object_area[:, :, None] + anchor_area - shared)

    best_for_object = ops.max(iou, axis=2, keepdims=True)
    unreachable = 2.0  # an object that no anchor touches must not claim them all
    forced = ops.any(iou >= ops.where(best_for_object > 0, best_for_object, unreachable), axis=1)
    best_iou = ops.max(iou, axis=1)
    inside_ignored = ops.max(shared * ops.cast(batch.ignore, "float32")[:, :, None], axis=1)

    background = ops.maximum(best_iou, inside_ignored / anchor_area) < background_iou
    unmatched = ops.where(background, int(Unmatched.BACKGROUND), int(Unmatched.IGNORED))
    return ops.where(forced | (best_iou >= positive_iou), ops.argmax(iou, axis=1), unmatched)
