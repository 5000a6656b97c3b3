"""The metrics by name."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kdet.errors import InputError
from kdet.evaluation.coco import coco_metrics
from kdet.evaluation.types import Detections, Truth
from kdet.evaluation.voc import voc_metrics

log = logging.getLogger(__name__)

Metric = Callable[[Sequence[Truth], Sequence[Detections], Sequence[str]], dict[str, Any]]

METRICS: dict[str, Metric] = {
    "coco": coco_metrics,
    "voc07": partial(voc_metrics, eleven_point=True),
    "voc": voc_metrics,
}


def find_metric(name: str) -> Metric:
    if name not in METRICS:
        raise InputError(f"unknown metric {name!r}; use {', '.join(METRICS)}")
    return METRICS[name]


def warn_of_low_cap(most_objects: int, max_detections: int, place: str = "An image") -> None:
    if most_objects > max_detections:
        message = "%s has %d objects, but the model's max_detections is %d, which limits its recall"
        log.warning(message, place, most_objects, max_detections)
