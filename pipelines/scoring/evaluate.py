"""A model's average precision on a dataset."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from kdet.errors import InputError
from kdet.evaluation.class_tree import lifted
from kdet.evaluation.metrics import Metric, find_metric, warn_of_low_cap
from kdet.evaluation.names import pair_names
from kdet.evaluation.types import Detections, Truth
from kdet.pipelines.datasets.dataset import Dataset, image_key
from kdet.pipelines.datasets.formats.coco_results import write_results
from kdet.pipelines.datasets.loading import Data, load_dataset
from kdet.pipelines.datasets.outliers import bit_depth_of
from kdet.pipelines.datasets.records import UNSPLIT, Record
from kdet.pipelines.feeding.proposals import searched
from kdet.pipelines.images.tiles import Size, tiles_of
from kdet.pipelines.inference.exports.description import Export
from kdet.pipelines.inference.opening import Model, open_model
from kdet.pipelines.inference.runner import detect
from kdet.pipelines.scoring.report import Evaluation, check_report_folder, write_report
from kdet.pipelines.scoring.saved_results import announce
from kdet.storage.paths import local_output
from kdet.storage.reading import StrPath

log = logging.getLogger(__name__)

LOW_SCORE = 0.05  # the highest default `score_threshold`


def evaluate(
    model: Model | StrPath,
    data: Data,
    split: str | None = None,
    metric: str = "coco",
    save_detections: StrPath | None = None,
    report: StrPath | None = None,
    origin: StrPath | None = None,
    batch_size: int | None = None,
) -> dict[str, Any]:
    """Figures as fractions, and "per_class", measured in the original images' pixels.

    Without `split` it takes "val", or the whole of a lone validation or test set that is new to
    the model. "score" is the model's `report_threshold`, if it has one; the figures count
    detections from its `score_threshold` all the same.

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
    data: Data,
    split: str | None = None,
    metric: str = "coco",
    save_detections: StrPath | None = None,
    batch_size: int | None = None,
) -> Evaluation:
    """The figures of `evaluate`, with the detections that they come from."""
    score = find_metric(metric)
    if save_detections is not None and os.path.lexists(local_output(save_detections)):
        raise InputError(f"{save_detections}: already exists; choose another name, or delete it")
    dataset = load_dataset(data)
    detector = open_model(model)
    if split is None:
        dataset, split = _default_split(dataset, detector)
    records = dataset.evaluation_split(split, detector.trained_on)
    records = dataset.relabelled(records, detector.class_names, partly=True)
    left_out = announce(dataset, split, records)
    _check_cap(detector, records)
    if (depth := bit_depth_of(records)) and depth != detector.bit_depth:
        message = "These 16-bit images use %d bits, and the model scales them from %d"
        log.warning(message, depth, detector.bit_depth)
    searched(detector, records, split)  # reports any proposals' recall, and fills the cache
    paths = [record.path for record in records]
    found = detect(detector, paths, detector.score_threshold, batch_size)
    detections = list(tqdm(found, total=len(records), unit="image", leave=False, disable=None))
    truths = [record.truth for record in records]
    counted = lifted(detections, truths, detector.parents, detector.nms_threshold)
    if save_detections is not None:
        labels = pair_names(detector.class_names, dataset.class_names)
        write_results(Path(save_detections), records, counted, labels)
    metrics = score(truths, counted, detector.class_names)
    metrics.update(left_out)
    if detector.report_threshold is not None:
        metrics["score"] = detector.report_threshold
    if isinstance(detector, Export):
        _note_cut(detector, score, truths, counted, metrics["AP"])
    return Evaluation(dataset, split, records, counted, detector.class_names, metric, metrics)


def _default_split(dataset: Dataset, model: Model) -> tuple[Dataset, str]:
    if not dataset.divided:
        return dataset, "val"
    seen = set(model.trained_on.split())
    # An export knows only how many images it trained on.
    count = model.training_images if isinstance(model, Export) else 0

    def has_seen(version: Dataset, split: str) -> bool:
        return bool(seen) and any(image_key(record) in seen for record in version.split(split))

    reason = ""
    if dataset.divided in ("val", "test"):
        is_its_source = 0 < count == len(dataset.splits["train"])
        if not (is_its_source or has_seen(dataset, UNSPLIT)):
            log.info("Taking the whole of this %s set; --split val takes 20%%", dataset.divided)
            return dataset, UNSPLIT
        reason = f", since the model trained on this {dataset.divided} set"
    if has_seen(dataset, "val") and not has_seen(former := dataset.with_name_split(), "val"):
        dataset, reason = former, " as an earlier kdet divided it for this model"
    log.info("Taking val%s; --split all takes the whole of a set that kdet divides", reason)
    return dataset, "val"


def _check_cap(model: Model, records: Sequence[Record]) -> None:
    counts = [int(record.truth.ordinary.sum()) for record in records]
    if not model.tile:
        warn_of_low_cap(max(counts), model.max_detections)
        return
    full = (r for r, count in zip(records, counts, strict=True) if count > model.max_detections)
    most = max((_most_in_a_tile(record, model.tile) for record in full), default=0)
    warn_of_low_cap(most, model.max_detections, "A tile")


def _most_in_a_tile(record: Record, tile: Size) -> int:
    boxes = record.truth.boxes[record.truth.ordinary]
    centres = ((boxes[:, :2] + boxes[:, 2:]) / 2)[:, ::-1]
    places = (centres - part.origin for part in tiles_of(record.size, tile))
    return max(int(np.all((place >= 0) & (place < tile), axis=1).sum()) for place in places)


def _note_cut(
    export: Export,
    score: Metric,
    truths: Sequence[Truth],
    detections: Sequence[Detections],
    ap: float | None,
) -> None:
    """Say what an export's threshold costs in AP."""
    if export.score_threshold > LOW_SCORE:
        message = "The export gives nothing under a score of %g, which may lower its AP"
        log.warning(message, export.score_threshold)
    if (cut := export.report_threshold) is None or ap is None:
        return
    kept = [found.select(found.scores > cut) for found in detections]
    if (lowered := score(truths, kept, export.class_names)["AP"]) < ap:
        message = "The export's default signature cuts at %g, which lowers AP from %.3f to %.3f"
        log.info(message, cut, ap, lowered)
