"""The average precision of saved detections, which needs neither a model nor TensorFlow."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kdet.evaluation.metrics import find_metric
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.formats.coco_results import read_results
from kdet.pipelines.datasets.loading import load_dataset
from kdet.pipelines.datasets.records import Record, id_text
from kdet.pipelines.scoring.report import Evaluation, check_report_folder, write_report
from kdet.storage.reading import StrPath, reading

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
        detections = read_results(Path(results), records, passed_over, where)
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
    without = f", leaving out {len(paths)} that cannot be read" if paths else ""
    log.info("Evaluating %d images of %s%s", len(records), dataset.path, without)
    return {"left_out": paths} if paths else {}
