"""Greedy non-maximum suppression in NumPy, for detections that have left the model."""

import numpy as np

from kdet.evaluation.types import Detections, overlaps

BLOCK = 128  # boxes that are compared with their neighbours at once


def suppressed(found: Detections, iou_threshold: float) -> Detections:
    """Without the boxes that a better one of their class overlaps. They must come best first."""
    # From left to right, a block meets only the boxes that start before it ends.
    order = np.argsort(found.boxes[:, 0], kind="stable")
    boxes, labels = found.boxes[order], found.labels[order]
    clashes = []
    for start in range(0, len(order), BLOCK):
        block = boxes[start : start + BLOCK]
        near = np.arange(start, np.searchsorted(boxes[:, 0], block[:, 2].max(), "right"))
        is_clash = overlaps(block, boxes[near])[1] > iou_threshold
        rows, columns = np.nonzero(is_clash & (labels[start : start + BLOCK, None] == labels[near]))
        pairs = np.column_stack([order[start + rows], order[near[columns]]])
        clashes += np.sort(pairs[rows < columns], axis=1).tolist()
    keep = np.ones(len(order), bool)
    for better, worse in sorted(clashes):
        if keep[better]:
            keep[worse] = False
    return found.select(keep)
