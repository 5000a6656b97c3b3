"""A model's average precision on a dataset."""

import logging
from typing import Any

from tqdm import tqdm

from kdet.detectors.base import Detector
from kdet.evaluation.metrics import find_metric
from kdet.evaluation.names import lifted
from kdet.factory import load_model
from kdet.pipelines.formats import load_dataset
from kdet.pipelines.formats.dataset import Dataset
from kdet.pipelines.predict import detect
from kdet.reading import StrPath

log = logging.getLogger(__name__)


def evaluate(
    model: Detector | StrPath, data: Dataset | StrPath, split: str = "val", metric: str = "coco"
) -> dict[str, Any]:
    """Figures as fractions, and "per_class", measured in the original images' pixels."""
    score = find_metric(metric)
    dataset = load_dataset(data)
    detector = load_model(model)
    records = dataset.evaluation_split(split, detector.trained_on)
    records = dataset.relabelled(records, detector.class_names)
    log.info("Evaluating %d images of %s", len(records), dataset.path)
    found = detect(detector, [record.path for record in records], detector.score_threshold)
    detections = list(tqdm(found, total=len(records), unit="image", leave=False, disable=None))
    truths = [record.truth for record in records]
    counted = lifted(detections, truths, detector.parents, detector.nms_threshold)
    return score(truths, counted, detector.class_names)
