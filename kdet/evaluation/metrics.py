"""The metrics by name."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kdet.errors import InputError
from kdet.evaluation.coco import coco_metrics
from kdet.evaluation.types import Detections, Truth
from kdet.evaluation.voc import voc_metrics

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
