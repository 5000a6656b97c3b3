"""COCO results files and their average precision, which needs neither a model nor TensorFlow."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kdet.cache import replacing
from kdet.errors import InputError
from kdet.evaluation.metrics import find_metric
from kdet.evaluation.types import Detections
from kdet.pipelines.files import read_json
from kdet.pipelines.formats import load_dataset
from kdet.pipelines.formats.dataset import Dataset
from kdet.pipelines.formats.records import Record, id_text
from kdet.pipelines.report import Evaluation, check_report_folder, write_report
from kdet.reading import StrPath, reading

log = logging.getLogger(__name__)


def evaluate_results(
    results: StrPath,
    data: Dataset | StrPath,
    split: str = "val",
    metric: str = "coco",
    report: StrPath | None = None,
) -> dict[str, Any]:
    """Like `evaluate`, for a JSON list of {"image_id", "category_id", "bbox", "score"}."""
    score = find_metric(metric)
    check_report_folder(report)
    dataset = load_dataset(data, need_images=False)
    # COCO's evaluation breaks ties between scores by image id.
    records = sorted(
        dataset.evaluation_split(split), key=lambda r: (isinstance(r.image_id, str), r.image_id)
    )
    with reading(Path(results), "COCO results"):
        passed_over = {id_text(entry.image_id) for entry in dataset.unreadable(split)}
        where = f"the {split} split of {dataset.path}"
        detections = _read_results(Path(results), records, passed_over, where)
    left_out = announce(dataset, split, records)
    names = dataset.class_names
    metrics = score([record.truth for record in records], detections, names) | left_out
    if report is not None:
        evaluation = Evaluation(dataset, split, records, detections, names, metric, metrics)
        log.info("Saved %s", write_report(evaluation, report, Path(results).name))
    return metrics


def announce(dataset: Dataset, split: str, records: Sequence[Record]) -> dict[str, list[str]]:
    """Log what is evaluated. Returns "left_out" for the figures, if any image is."""
    paths = [str(entry.image) for entry in dataset.unreadable(split)]
    without = f", leaving out {len(paths)} that cannot be read" * bool(paths)
    log.info("Evaluating %d images of %s%s", len(records), dataset.path, without)
    return {"left_out": paths} if paths else {}


def result_rows(image_id: int | str, found: Detections) -> list[dict[str, Any]]:
    """COCO results whose "category_id" is the model's label."""
    return [
        {
            "image_id": image_id,
            "category_id": label,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
        }
        for (x1, y1, x2, y2), score, label in zip(*(c.tolist() for c in found), strict=True)
    ]


def write_results(
    path: Path, records: Sequence[Record], detections: Sequence[Detections], labels: Sequence[int]
) -> None:
    """`labels` holds the dataset's label for each of the model's. Other classes have no id."""
    ids = {label: key for key, label in reversed([*records[0].category_ids.items()])}
    items = [
        {**row, "category_id": ids[labels[row["category_id"]]]}
        for record, found in zip(records, detections, strict=True)
        for row in result_rows(record.image_id, found)
        if labels[row["category_id"]] in ids
    ]
    with replacing(path) as partial:
        partial.write_text(json.dumps(items))


def _read_results(
    path: Path, records: list[Record], passed_over: set[str], where: str
) -> list[Detections]:
    items = read_json(path)
    if not isinstance(items, list):
        raise ValueError("expected a list of detections")
    by_id = {id_text(record.image_id): record for record in records}
    if len(by_id) < len(records):
        raise InputError(f"{where} has images of the same name, which results cannot tell apart")
    rows: dict[str, list[list[float]]] = {image: [] for image in by_id}
    labels = {id_text(key): label for key, label in records[0].category_ids.items()}
    for item in items:
        image, category = id_text(item["image_id"]), id_text(item["category_id"])
        if image not in by_id:
            if image in passed_over:
                continue
            raise InputError(f"{path}: image_id {image} is not in {where}")
        if category not in labels:
            raise InputError(f"{path}: category_id {category} is not in {where}")
        x, y, width, height = map(float, item["bbox"])
        rows[image].append([x, y, x + width, y + height, float(item["score"]), labels[category]])
    tables = [np.array(found).reshape(-1, 6) for found in rows.values()]
    if not all(np.isfinite(table).all() for table in tables):
        raise ValueError("a box or score is not a finite number")
    return [Detections(table[:, :4], table[:, 4], table[:, 5].astype(int)) for table in tables]
