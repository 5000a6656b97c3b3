"""Average precision of a COCO results file. It needs neither a model nor TensorFlow."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from kdet.errors import InputError
from kdet.evaluation.metrics import find_metric
from kdet.evaluation.types import Detections
from kdet.pipelines.files import read_json
from kdet.pipelines.formats import load_dataset
from kdet.pipelines.formats.dataset import Dataset
from kdet.pipelines.formats.records import Record
from kdet.reading import StrPath, reading

log = logging.getLogger(__name__)


def evaluate_results(
    results: StrPath, data: Dataset | StrPath, split: str = "val", metric: str = "coco"
) -> dict[str, Any]:
    """Like `evaluate`, for a JSON list of {"image_id", "category_id", "bbox", "score"}."""
    score = find_metric(metric)
    dataset = load_dataset(data, need_images=False)
    # COCO's evaluation breaks ties between scores by image id.
    records = sorted(
        dataset.evaluation_split(split), key=lambda r: (isinstance(r.image_id, str), r.image_id)
    )
    with reading(Path(results), "COCO results"):
        detections = _read_results(Path(results), records, f"the {split} split of {dataset.path}")
    log.info("Evaluating %d images of %s", len(records), dataset.path)
    return score([record.truth for record in records], detections, dataset.class_names)


def _read_results(path: Path, records: list[Record], where: str) -> list[Detections]:
    items = read_json(path)
    if not isinstance(items, list):
        raise ValueError("expected a list of detections")
    by_id = {str(record.image_id): record for record in records}
    if len(by_id) < len(records):
        raise InputError(f"{where} has images of the same name, which results cannot tell apart")
    rows: dict[str, list[list[float]]] = {image: [] for image in by_id}
    for item in items:
        image, category = str(item["image_id"]), item["category_id"]
        if image not in by_id:
            raise InputError(f"{path}: image_id {image} is not in {where}")
        if category not in by_id[image].category_ids:
            raise InputError(f"{path}: category_id {category!r} is not in {where}")
        x, y, width, height = map(float, item["bbox"])
        label = by_id[image].category_ids[category]
        rows[image].append([x, y, x + width, y + height, float(item["score"]), label])
    tables = [np.array(found).reshape(-1, 6) for found in rows.values()]
    if not all(np.isfinite(table).all() for table in tables):
        raise ValueError("a box or score is not a finite number")
    return [Detections(table[:, :4], table[:, 4], table[:, 5].astype(int)) for table in tables]
