"""A model's average precision on a dataset."""

import logging
import os
from pathlib import Path
from typing import Any

from tqdm import tqdm

from kdet.errors import InputError
from kdet.evaluation.class_tree import lifted
from kdet.evaluation.metrics import find_metric
from kdet.evaluation.names import pair_names
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.formats.coco_results import write_results
from kdet.pipelines.datasets.loading import load_dataset
from kdet.pipelines.feeding.proposals import searched
from kdet.pipelines.inference.opening import Model, open_model
from kdet.pipelines.inference.runner import detect
from kdet.pipelines.scoring.report import Evaluation, check_report_folder, write_report
from kdet.pipelines.scoring.saved_results import announce
from kdet.storage.reading import StrPath

log = logging.getLogger(__name__)


def evaluate(
    model: Model | StrPath,
    data: Dataset | StrPath,
    split: str = "val",
    metric: str = "coco",
    save_detections: StrPath | None = None,
    report: StrPath | None = None,
    origin: StrPath | None = None,
    batch_size: int | None = None,
) -> dict[str, Any]:
    """Figures as fractions, and "per_class", measured in the original images' pixels.

    "left_out" names the images that could not be read, if there are any. `save_detections` is a
    new file for COCO results, which carry the dataset's own ids. `report` is a folder for an HTML
    page, which has training curves if `model`, or the `origin` that it was opened from, is a run
    folder or one of its models.
    """
    check_report_folder(report)
    evaluation = measure(model, data, split, metric, save_detections, batch_size)
    if report is not None:
        log.info("Saved %s", write_report(evaluation, report, *_origin(origin or model)))
    return evaluation.metrics


def _origin(model: Model | StrPath) -> tuple[str, Path | None]:
    """What a report calls the model, and the folder that may hold its history."""
    if not isinstance(model, str | os.PathLike):
        return model.name, None
    path = Path(os.path.abspath(model))
    if path.name in ("best.keras", "last.keras"):
        return f"{path.parent.name}/{path.name}", path.parent
    return path.name, path if path.is_dir() else None


def measure(
    model: Model | StrPath,
    data: Dataset | StrPath,
    split: str = "val",
    metric: str = "coco",
    save_detections: StrPath | None = None,
    batch_size: int | None = None,
) -> Evaluation:
    """The figures of `evaluate`, with the detections that they come from."""
    score = find_metric(metric)
    if save_detections is not None and os.path.lexists(save_detections):
        raise InputError(f"{save_detections}: already exists; choose another name, or delete it")
    dataset = load_dataset(data)
    detector = open_model(model)
    records = dataset.evaluation_split(split, detector.trained_on)
    records = dataset.relabelled(records, detector.class_names)
    left_out = announce(dataset, split, records)
    searched(detector, records, split)  # reports any proposals' recall, and fills the cache
    paths = [record.path for record in records]
    found = detect(detector, paths, detector.score_threshold, batch_size)
    detections = list(tqdm(found, total=len(records), unit="image", leave=False, disable=None))
    truths = [record.truth for record in records]
    counted = lifted(detections, truths, detector.parents, detector.nms_threshold)
    if save_detections is not None:
        labels = pair_names(detector.class_names, dataset.class_names)
        write_results(Path(save_detections), records, counted, labels)
    metrics = score(truths, counted, detector.class_names) | left_out
    return Evaluation(dataset, split, records, counted, detector.class_names, metric, metrics)
