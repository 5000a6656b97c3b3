"""Anchor shapes from data: k-means with distance 1 - IoU (Redmon and Farhadi, 2017).

Sizes and anchors are widths and heights [n, 2]. This needs only NumPy.
"""

from typing import NamedTuple

import numpy as np

from kdet.errors import InputError

MATCHING_IOU = 0.5
MAX_BOXES = 20_000  # a sample of this many settles the centroids
RESTARTS, MAX_ROUNDS = 8, 100


class Coverage(NamedTuple):
    mean_iou: float  # of each box with its best anchor, centres aligned
    recall: float  # the share of boxes for which that is at least MATCHING_IOU


class HasAnchors:
    """What a detector with anchors supplies, so that they can be checked against a dataset."""

    def enough_anchor_recall(self) -> float:
        """Below this, the anchors are worth fitting. It is 0 if any anchors will do."""
        return 0.98

    def anchor_sizes(self) -> np.ndarray:
        """Widths and heights [n, 2] at the detector's `image_size`."""
        raise NotImplementedError

    def fit_anchors(self, sizes: np.ndarray) -> None:
        """Replace the anchors with as many that suit boxes of `sizes` [n, 2] better, if found."""
        raise NotImplementedError


def coverage(sizes: np.ndarray, anchors: np.ndarray) -> Coverage:
    best = _shape_iou(sample(sizes), anchors).max(axis=1)
    return Coverage(float(best.mean()), float((best >= MATCHING_IOU).mean()))


def sample(sizes: np.ndarray) -> np.ndarray:
    if len(sizes) <= MAX_BOXES:
        return sizes
    return np.random.default_rng(0).choice(sizes, MAX_BOXES, replace=False)


def cluster(sizes: np.ndarray, count: int) -> np.ndarray:
    """`count` anchors, smallest first. The same boxes always give the same ones."""
    if len(sizes) < count:
        raise InputError(f"{count} anchors need at least as many boxes, and there are {len(sizes)}")
    sizes, rng = sample(sizes), np.random.default_rng(0)
    # Moving to the mean need not raise the IoU, so keep the best of several starts.
    tries = (_k_means(sizes, rng.choice(sizes, count, replace=False)) for _ in range(RESTARTS))
    best = max(tries, key=lambda anchors: coverage(sizes, anchors).mean_iou)
    return best[np.argsort(best.prod(axis=1))]


def _k_means(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    for _ in range(MAX_ROUNDS):
        iou = _shape_iou(sizes, anchors)
        nearest = iou.argmax(axis=1)
        members = np.bincount(nearest, minlength=len(anchors))
        totals = [np.bincount(nearest, side, len(anchors)) for side in sizes.T]
        moved = np.stack(totals, axis=1) / np.maximum(members, 1)[:, None]
        if (empty := members == 0).any():  # restart those on the worst-served boxes
            moved[empty] = sizes[np.argsort(iou.max(axis=1))[: empty.sum()]]
        if np.array_equal(moved, anchors):
            break
        anchors = moved
    return anchors


def _shape_iou(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    shared = np.minimum(sizes[:, :1], anchors[:, 0]) * np.minimum(sizes[:, 1:], anchors[:, 1])
    return shared / (sizes.prod(axis=1)[:, None] + anchors.prod(axis=1) - shared)
