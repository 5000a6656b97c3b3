"""What `kdet check` reports about a dataset. It needs TensorFlow only for TFRecords."""

from typing import Any

import numpy as np

from kdet.anchor_fit import cluster, coverage
from kdet.pipelines.datasets.dataset import NOT_TRAINED_ON, SHARED, Dataset
from kdet.pipelines.datasets.joining.classes import ClassChoice
from kdet.pipelines.datasets.joining.request import Paths
from kdet.pipelines.datasets.loading import Data, inspect_dataset, request_for
from kdet.pipelines.datasets.problems import REFUSED, Problems
from kdet.pipelines.datasets.records import UNSPLIT, Record

FORMAT_VERSION = 1

ANCHORS = 9
ANCHOR_SAMPLE = 5000  # boxes
NETWORK_SIDE = 640
SIZE_RANGES = {"small": 0, "medium": 32**2, "large": 96**2}  # the least area of each COCO range
PERCENTILES = {"min": 0, "p5": 5, "median": 50, "p95": 95, "max": 100}


def check_dataset(
    data: Data,
    val_data: Paths | None = None,
    images: Paths | None = None,
    classes: ClassChoice | None = None,
) -> dict[str, Any]:
    """Splits, classes, box sizes, anchors and every problem; docs/check.md describes the keys."""
    request = request_for(data).updated(None, val_data, images, classes)
    if isinstance(data, Dataset) and request == request_for(data):
        dataset = data
    else:
        dataset = inspect_dataset(request)
    problems = Problems(dataset.problems)
    if REFUSED not in problems.by_kind():
        for name in ("train", "val"):
            if not any(len(record.truth.labels) for record in dataset.splits.get(name, ())):
                problems.refuse(dataset.name, f"the {name} images have no boxes")

    names = dataset.class_names
    splits = {name: dataset.stated.get(name, []) for name in (*dataset.stated, *dataset.left_out)}
    if dataset.divided == UNSPLIT:
        del splits[UNSPLIT]
        splits = {name: dataset.splits[name] for name in ("train", "val")} | splits
    divided = {name: len(dataset.splits[name]) for name in ("train", "val") if dataset.divided}
    return {
        "format_version": FORMAT_VERSION,
        "format": dataset.format.lower(),
        "classes": names,
        "splits": {name: _counts(records, names) for name, records in splits.items()},
        "divided": {"from": dataset.divided, **divided} if divided else None,
        "left_out": sum(map(len, dataset.left_out.values())),
        "shared_images": sum(problem.kind in (SHARED, NOT_TRAINED_ON) for problem in problems),
        **_shapes([record for records in splits.values() for record in records]),
        "problems": [p._asdict() | {"fatal": p.kind == REFUSED} for p in problems],
    }


def _counts(records: list[Record], names: list[str]) -> dict[str, Any]:
    labels = [record.truth.labels for record in records]
    per_class = np.bincount(np.concatenate([np.zeros(0, int), *labels]), minlength=len(names))
    return {
        "images": len(records),
        "boxes": int(per_class.sum()),
        "background": sum(not len(image) for image in labels),
        "most_boxes": max(map(len, labels), default=0),
        "per_class": dict(zip(names, per_class.tolist(), strict=True)),
    }


def _shapes(records: list[Record]) -> dict[str, Any]:
    boxes = np.concatenate([np.zeros((0, 4)), *(record.truth.boxes for record in records)])
    if not len(boxes):
        return {"box_sizes": None, "anchors": None}
    sizes = boxes[:, 2:] - boxes[:, :2]
    ranges = np.searchsorted([*SIZE_RANGES.values()], sizes.prod(axis=1), side="right") - 1
    summary: dict[str, Any] = {name: int((ranges == n).sum()) for n, name in enumerate(SIZE_RANGES)}
    spread = np.percentile(sizes, [*PERCENTILES.values()], axis=0).round(1)
    for side, values in zip(("width", "height"), spread.T.tolist(), strict=True):
        summary[side] = dict(zip(PERCENTILES, values, strict=True))

    sides = np.repeat([max(r.size) for r in records], [len(r.truth.labels) for r in records])
    seen = sizes * NETWORK_SIDE / sides[:, None]
    sample = np.random.default_rng(0).permutation(seen)[:ANCHOR_SAMPLE]
    anchors = cluster(sample, min(ANCHORS, len(sample)))
    fitted = {"image_size": NETWORK_SIDE, "sizes": anchors.round(1).tolist()}
    return {"box_sizes": summary, "anchors": fitted | coverage(seen, anchors)._asdict()}
