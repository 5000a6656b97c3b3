"""PASCAL VOC's average precision at IoU 0.5."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kdet.evaluation.types import Detections, Truth, box_areas, joined, overlaps, rows_by_label
from kdet.evaluation.uncapped import BLOCK, touched

MIN_IOU = 0.5


def voc_metrics(
    truths: Sequence[Truth],
    detections: Sequence[Detections],
    class_names: Sequence[str],
    eleven_point: bool = False,
) -> dict[str, Any]:
    """VOC2010+ AP, or VOC07's with `eleven_point`. "AP" and "AP50" are the same figure."""
    outcomes = [_match(truth, found) for truth, found in zip(truths, detections, strict=True)]
    hit, counted = (np.concatenate(column) for column in zip(*outcomes, strict=True))
    (truth, _), (found, _) = joined(truths), joined(detections)
    ranked = np.argsort(-found.scores, kind="stable")
    ranked = ranked[counted[ranked]]
    hit, rows = hit[ranked], rows_by_label(found.labels[ranked])

    totals = np.bincount(truth.labels[truth.ordinary], minlength=len(class_names))
    aps = [
        _average_precision(hit[rows[label]], int(total), eleven_point) if total else None
        for label, total in enumerate(totals)
    ]
    known = [ap for ap in aps if ap is not None]
    mean = sum(known) / len(known) if known else None
    per_class = {name: {"AP": ap, "AP50": ap} for name, ap in zip(class_names, aps, strict=True)}
    return {"AP": mean, "AP50": mean, "per_class": per_class}


def _match(truth: Truth, found: Detections) -> tuple[np.ndarray, np.ndarray]:
    """For each detection: is it a true positive, and does it count at all?"""
    best = np.zeros(len(found.scores), int)
    hit, matched, ignored = np.zeros((3, len(found.scores)), bool)
    for start in range(0, len(found.scores), BLOCK):
        rows = slice(start, start + BLOCK)
        near = touched(found.boxes[rows], truth.boxes)
        if len(near):
            nearest, matched[rows], ignored[rows] = _nearest(truth.select(near), found.select(rows))
            best[rows] = near[nearest]
    ranked = np.argsort(-found.scores, kind="stable")
    claims = ranked[(matched & ~ignored)[ranked]]
    hit[claims[np.unique(best[claims], return_index=True)[1]]] = True  # the first claim wins
    return hit, ~ignored


def _nearest(truth: Truth, found: Detections) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each detection: its best object, is that near enough, and is the detection ignored?"""
    same = found.labels[:, None] == truth.labels
    shared, iou = overlaps(found.boxes, truth.boxes)
    shared, iou = same * shared, np.where(truth.crowd, 0, same * iou)
    inside = (shared > 0) & (shared >= MIN_IOU * box_areas(found.boxes)[:, None])
    in_crowd = (truth.crowd & inside).any(axis=1)
    best, matched = iou.argmax(axis=1), iou.max(axis=1) >= MIN_IOU
    return best, matched, np.where(matched, truth.difficult[best], in_crowd)


def _average_precision(hit: np.ndarray, total: int, eleven_point: bool) -> float:
    found = np.cumsum(hit)
    precision = found / np.arange(1, len(hit) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    if not eleven_point:
        return float(envelope[hit].sum() / total)
    # Whole numbers, since a recall of 3/10 falls short of 3 * 0.1 in floating point.
    reached = np.searchsorted(found * 10, np.arange(11) * total)
    return float(np.append(envelope, 0.0)[reached].mean())
