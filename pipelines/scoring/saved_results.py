"""The average precision of saved detections, which needs neither a model nor TensorFlow."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kdet.evaluation.metrics import find_metric
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.formats.coco_results import (
    read_results,
    results_by_record,
    with_known_ids,
)
from kdet.pipelines.datasets.loading import Data, load_dataset
from kdet.pipelines.datasets.records import UNSPLIT, Entry, Record, id_text
from kdet.pipelines.scoring.report import Evaluation, check_report_folder, write_report
from kdet.storage.reading import StrPath, reading

log = logging.getLogger(__name__)


def evaluate_results(
    results: StrPath,
    data: Data,
    split: str | None = None,
    metric: str = "coco",
    report: StrPath | None = None,
) -> dict[str, Any]:
    """Like `evaluate`, for a JSON list of {"image_id", "category_id", "bbox", "score"}.

    Without `split`, a set that kdet divides is evaluated whole, unless the results name only its
    "val" images. With one, results for the dataset's other images are passed over.
    """
    score = find_metric(metric)
    check_report_folder(report)
    dataset = load_dataset(data, need_images=False)
    with reading(Path(results), "COCO results"):
        items = with_known_ids(read_results(Path(results)), _every_id(dataset))
        named = {id_text(item["image_id"]) for item in items}
    others: set[str] = set()
    if split is None:
        dataset, split = _split_named(dataset, named)
    else:
        others = named & _every_id(dataset)
    # COCO's evaluation breaks ties between scores by image id.
    records = sorted(dataset.split(split), key=lambda r: (isinstance(r.image_id, str), r.image_id))
    unreadable = _ids(dataset.unreadable(split))
    others -= _ids(records) | unreadable
    with reading(Path(results), "COCO results"):
        where = f"the {split} split of {dataset.name}"
        detections = results_by_record(items, Path(results), records, unreadable | others, where)
    if others:
        log.info("Passing over the results for %d images that are not in %s", len(others), split)
    if dataset.divided and split in ("train", "val") and not records[0].digest:
        log.warning("The images are absent, so this split cannot keep copies and clips together")
    left_out = announce(dataset, split, records)
    names = dataset.class_names
    metrics = score([record.truth for record in records], detections, names) | left_out
    if report is not None:
        evaluation = Evaluation(dataset, split, records, detections, names, metric, metrics)
        log.info("Saved %s", write_report(evaluation, report, Path(results).name))
    return metrics


def _split_named(dataset: Dataset, named: set[str]) -> tuple[Dataset, str]:
    """The split that results for the images `named` were made on."""
    if not dataset.divided:
        return dataset, "val"
    readable = named - _ids(dataset.unreadable("val"))
    for version in (dataset, dataset.with_name_split()):
        if readable <= _ids(version.split("val")):
            log.info("The results name only val images; --split all takes the whole set")
            return version, "val"
    return dataset, UNSPLIT


def _every_id(dataset: Dataset) -> set[str]:
    return set().union(*map(_ids, dataset.stated.values()), *map(_ids, dataset.left_out.values()))


def _ids(images: Sequence[Record] | Sequence[Entry]) -> set[str]:
    return {id_text(image.image_id) for image in images}


def announce(dataset: Dataset, split: str, records: Sequence[Record]) -> dict[str, list[str]]:
    """Log what is evaluated. Returns "left_out" for the figures, if any image is."""
    paths = [str(entry.image) for entry in dataset.unreadable(split)]
    without = f", leaving out {len(paths)} that cannot be read" if paths else ""
    log.info("Evaluating %d images of %s%s", len(records), dataset.name, without)
    return {"left_out": paths} if paths else {}
