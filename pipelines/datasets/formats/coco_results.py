"""COCO results: a JSON list of detections, by the ids of a dataset."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kdet.errors import InputError
from kdet.evaluation.types import Detections
from kdet.pipelines.datasets.records import Record, id_text
from kdet.storage.atomic import replacing
from kdet.storage.reading import read_json


def result_rows(image_id: int | str, found: Detections) -> list[dict[str, Any]]:
    """COCO results whose "category_id" is the model's label."""
    rows = []
    for (x1, y1, x2, y2), score, label in zip(*(column.tolist() for column in found), strict=True):
        box = [x1, y1, x2 - x1, y2 - y1]
        rows.append({"image_id": image_id, "category_id": label, "bbox": box, "score": score})
    return rows


def write_results(
    path: Path, records: Sequence[Record], detections: Sequence[Detections], labels: Sequence[int]
) -> None:
    """`labels` holds the dataset's label for each of the model's. Other classes have no id."""
    ids = {label: key for key, label in reversed([*records[0].category_ids.items()]) if label >= 0}
    items = [
        {**row, "category_id": ids[labels[row["category_id"]]]}
        for record, found in zip(records, detections, strict=True)
        for row in result_rows(record.image_id, found)
        if labels[row["category_id"]] in ids
    ]
    with replacing(path) as partial:
        partial.write_text(json.dumps(items))


def read_results(path: Path) -> list[dict[str, Any]]:
    items = read_json(path)
    if not isinstance(items, list):
        raise ValueError("expected a list of detections")
    return items


def with_known_ids(items: list[dict[str, Any]], known: set[str]) -> list[dict[str, Any]]:
    """An id that is not `known` goes by its value, so that 10 means 000000000010."""
    by_value = defaultdict(list)
    for key in filter(str.isdecimal, known):
        by_value[key.lstrip("0")].append(key)
    for item in items:
        key = id_text(item["image_id"])
        if key not in known and key.isdecimal() and len(same := by_value[key.lstrip("0")]) == 1:
            item["image_id"] = same[0]
    return items


def results_by_record(
    items: list[dict[str, Any]],
    path: Path,
    records: list[Record],
    passed_over: set[str],
    where: str,
) -> list[Detections]:
    """The detections among the `items` of the file at `path` for each of `records`."""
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
        if labels[category] < 0:  # a class that the user left out
            continue
        x, y, width, height = map(float, item["bbox"])
        rows[image].append([x, y, x + width, y + height, float(item["score"]), labels[category]])
    tables = [np.array(found).reshape(-1, 6) for found in rows.values()]
    if not all(np.isfinite(table).all() for table in tables):
        raise ValueError("a box or score is not a finite number")
    return [Detections(table[:, :4], table[:, 4], table[:, 5].astype(int)) for table in tables]
