"""COCO's twelve figures, through faster-coco-eval."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from kdet.evaluation.types import Detections, Truth, box_areas

COCO_CAP = 100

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
    """The figures as fractions, `None` where there is no truth, and "per_class" AP and AP50."""
    true_rows, found_rows = [], []
    for image, (truth, found) in enumerate(zip(truths, detections, strict=True), start=1):
        # COCO ignores an object whose area is in no size range, which is what "difficult" asks.
        areas = np.where(truth.difficult, -1.0, truth.areas)
        true_rows += _rows(image, truth, area=areas, iscrowd=truth.crowd.astype(int))
        found_rows += _rows(image, found, area=box_areas(found.boxes), score=found.scores)

    def index(rows: list[dict[str, Any]]) -> COCO:
        return COCO(
            {
                "images": [{"id": image + 1} for image in range(len(truths))],
                "categories": [{"id": label + 1} for label in range(len(class_names))],
                "annotations": [{"id": n, **row} for n, row in enumerate(rows, start=1)],
            },
            print_function=_discard,
        )

    evaluator = COCOeval_faster(
        index(true_rows), index(found_rows), "bbox", print_function=_discard
    )
    # COCO counts 100 detections of a class in an image, which would punish fuller images.
    if max((np.bincount(t.labels).max(initial=0) for t in truths), default=0) > COCO_CAP:
        evaluator.params.maxDets = [
            1,
            10,
            COCO_CAP,
            max(COCO_CAP + 1, *(len(d.labels) for d in detections)),
        ]
    evaluator.evaluate()
    evaluator.accumulate()

    def figure(name: str, label: int | slice = _ALL) -> float | None:
        curve, thresholds, size, cap = FIGURES[name]
        values = np.asarray(evaluator.eval[curve])[thresholds, ..., label, size, cap]
        return float(values[values >= 0].mean()) if (values >= 0).any() else None

    per_class = {
        name: {"AP": figure("AP", label), "AP50": figure("AP50", label)}
        for label, name in enumerate(class_names)
    }
    return {**{name: figure(name) for name in FIGURES}, "per_class": per_class}


def _rows(image: int, objects: Truth | Detections, **extra: np.ndarray) -> list[dict[str, Any]]:
    boxes = objects.boxes.astype(float)
    xywh = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)
    columns = {"bbox": xywh, "category_id": objects.labels + 1, **extra}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), image_id=image) for row in rows]


def _discard(*_: object) -> None:
    """Takes the library's progress messages."""
