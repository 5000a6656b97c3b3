"""COCO's twelve figures, through faster-coco-eval."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from kdet.evaluation.types import Detections, Truth, box_areas, joined, rows_by_label
from kdet.evaluation.uncapped import uncapped_precisions

COCO_CAP = 100

Rows = list[dict[str, Any]]

# name: (curve, IoU thresholds, size range, cap on detections), as indices into COCO's tables
_ALL = slice(None)
FIGURES: dict[str, tuple[str, int | slice, int, int]] = {
    "AP": ("precision", _ALL, 0, -1),
    "AP50": ("precision", 0, 0, -1),
    "AP75": ("precision", 5, 0, -1),
    "APs": ("precision", _ALL, 1, -1),
    "APm": ("precision", _ALL, 2, -1),
    "APl": ("precision", _ALL, 3, -1),
    "AR1": ("recall", _ALL, 0, 0),
    "AR10": ("recall", _ALL, 0, 1),
    "AR100": ("recall", _ALL, 0, 2),
    "ARs": ("recall", _ALL, 1, -1),
    "ARm": ("recall", _ALL, 2, -1),
    "ARl": ("recall", _ALL, 3, -1),
}


def coco_metrics(
    truths: Sequence[Truth], detections: Sequence[Detections], class_names: Sequence[str]
) -> dict[str, Any]:
    """The figures as fractions, `None` where there is no truth, and "per_class" AP and AP50.

    COCO counts 100 detections of a class in an image. If an image has more objects of a class than
    that, "AP_all" and "AP50_all" are added, which count every detection.
    """
    (truth, true_images), (found, found_images) = joined(truths), joined(detections)
    # COCO ignores an object whose area is in no size range, which is what "difficult" asks.
    areas = np.where(truth.difficult, -1.0, truth.areas)
    true_table = _table(true_images, truth.boxes, area=areas, iscrowd=truth.crowd.astype(int))
    found_table = _table(found_images, found.boxes, area=box_areas(found.boxes), score=found.scores)

    # The library's time and memory grow with images times classes. So it gets one class at a
    # time, with only the images where that occurs.
    figures: list[dict[str, float | None]] = [dict.fromkeys(FIGURES) for _ in class_names]
    found_rows = rows_by_label(found.labels)
    for label, rows in rows_by_label(truth.labels).items():
        sides = _rows(true_table, rows), _rows(found_table, found_rows[label])
        figures[label] = _class_figures(*sides)

    def mean(name: str) -> float | None:
        known = [value for own in figures if (value := own[name]) is not None]
        return float(np.mean(known)) if known else None

    per_class = {
        name: {"AP": own["AP"], "AP50": own["AP50"]}
        for name, own in zip(class_names, figures, strict=True)
    }
    means = {name: mean(name) for name in FIGURES}
    if max(np.bincount(t.labels[t.ordinary]).max(initial=0) for t in truths) > COCO_CAP:
        means |= _uncapped(truth, true_images, found, found_images)
    return {**means, "per_class": per_class}


def _uncapped(
    truth: Truth, true_images: np.ndarray, found: Detections, found_images: np.ndarray
) -> dict[str, float]:
    table, found_rows = [], rows_by_label(found.labels)
    for label, rows in rows_by_label(truth.labels).items():
        own, own_rows = truth.select(rows), found_rows[label]
        if own.ordinary.any():
            detected = found.select(own_rows), found_images[own_rows]
            table.append(uncapped_precisions(own, true_images[rows], *detected))
    precisions = np.mean(table, axis=0)
    return {"AP_all": float(precisions.mean()), "AP50_all": float(precisions[0])}


def _class_figures(truth: Rows, found: Rows) -> dict[str, float | None]:
    images = [{"id": image} for image in {row["image_id"] for row in truth + found}]
    shared = {"images": images, "categories": [{"id": 1}]}
    indices = (
        COCO({**shared, "annotations": rows}, print_function=_discard) for rows in (truth, found)
    )
    evaluator = COCOeval_faster(*indices, "bbox", print_function=_discard)
    evaluator.params.maxDets = [1, 10, COCO_CAP]
    evaluator.evaluate()
    evaluator.accumulate()

    def figure(curve: str, thresholds: int | slice, size: int, cap: int) -> float | None:
        values = np.asarray(evaluator.eval[curve])[thresholds, ..., size, cap]
        return float(values.mean()) if (values >= 0).all() else None

    return {name: figure(*place) for name, place in FIGURES.items()}


def _table(images: np.ndarray, boxes: np.ndarray, **extra: np.ndarray) -> dict[str, np.ndarray]:
    """COCO's fields, as columns."""
    boxes = boxes.astype(float)
    return {
        "id": np.arange(len(boxes)) + 1,
        "image_id": images + 1,
        "bbox": np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]),
        **extra,
    }


def _rows(table: dict[str, np.ndarray], places: np.ndarray) -> Rows:
    rows = zip(*(column[places].tolist() for column in table.values()), strict=True)
    return [dict(zip(table, row, strict=True), category_id=1) for row in rows]


def _discard(*_: object) -> None:
    """Takes the library's progress messages."""
