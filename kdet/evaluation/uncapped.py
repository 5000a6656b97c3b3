"""COCO's average precision with every detection counted, in bounded memory.

faster-coco-eval holds an image's whole table of overlaps, which takes 3 GB for 10,000 boxes.
"""

import numpy as np

from kdet.evaluation.types import Detections, Truth, box_areas, overlaps, rows_by_label

IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
BLOCK = 64  # detections compared at once


def uncapped_precisions(
    truth: Truth, true_images: np.ndarray, found: Detections, found_images: np.ndarray
) -> np.ndarray:
    """One class's AP at each of IOUS. The `images` hold the index of each row's image."""
    ranked = np.argsort(-found.scores, kind="stable")
    boxes = found.boxes[ranked].astype(float)
    hit, ignored = np.zeros((2, len(ranked), len(IOUS)), bool)
    found_rows = rows_by_label(found_images[ranked])
    for image, true_rows in rows_by_label(true_images).items():
        rows = found_rows[image]
        hit[rows], ignored[rows] = _match(truth.select(true_rows), boxes[rows])
    objects = int(truth.ordinary.sum())
    columns = zip(hit.T, ignored.T, strict=True)
    return np.array([_average_precision(hits[~passed], objects) for hits, passed in columns])


def touched(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The rows of `others` that overlap any of `boxes`. It is far quicker than measuring IoU."""
    x1, y1, x2, y2 = np.ascontiguousarray(others.T)
    left, top, right, bottom = boxes.T[..., None]
    return np.flatnonzero(((left < x2) & (x1 < right) & (top < y2) & (y1 < bottom)).any(axis=0))


def _match(truth: Truth, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[n, IOUS] for one image's `boxes`, best first: is each correct, and is it ignored?"""
    hit, ignored = np.zeros((2, len(boxes), len(IOUS)), bool)
    free, wanted = np.ones((len(IOUS), len(truth.labels)), bool), truth.ordinary
    for start in range(0, len(boxes), BLOCK):
        block = boxes[start : start + BLOCK]
        near = touched(block, truth.boxes)
        shared, iou = overlaps(block, truth.boxes[near].astype(float))
        inside = shared / np.maximum(box_areas(block), 1e-12)[:, None]
        fits = np.where(truth.crowd[near], inside, iou)
        for n in np.flatnonzero((fits >= IOUS[0]).any(axis=1)):
            places = np.flatnonzero(fits[n] >= IOUS[0])[::-1]  # of equals, COCO takes the last
            rows, fit = near[places], fits[n, places]
            # Any wanted object comes before an ignored one.
            appeal = (free[:, rows] & (fit >= IOUS[:, None])) * np.where(wanted[rows], fit, fit / 4)
            levels = np.flatnonzero(appeal.any(axis=1))
            best = rows[appeal.argmax(axis=1)[levels]]
            free[levels, best] = truth.crowd[best]
            hit[start + n, levels], ignored[start + n, levels] = wanted[best], ~wanted[best]
    return hit, ignored


def _average_precision(hit: np.ndarray, objects: int) -> float:
    found = np.cumsum(hit)
    precision = found / np.arange(1, len(hit) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(np.append(envelope, 0.0)[np.searchsorted(found / objects, RECALLS)].mean())
