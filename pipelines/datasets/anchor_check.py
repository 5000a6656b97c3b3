"""Anchors for a dataset, and the check of a model's before training."""

import logging
from typing import TYPE_CHECKING, Any

import numpy as np

from kdet.anchor_fit import Coverage, HasAnchors, cluster, coverage
from kdet.errors import InputError
from kdet.evaluation.types import joined
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.loading import Data, load_dataset
from kdet.pipelines.datasets.outliers import without_overfull

if TYPE_CHECKING:
    from kdet.detectors.base import Detector

log = logging.getLogger(__name__)

MIN_BOXES_PER_ANCHOR = 10  # fewer would fit the sample, not the kind of data


def find_anchors(data: Data, count: int = 9, image_size: int = 416) -> dict[str, Any]:
    """k-means "anchors" [w, h] for the letterboxed training boxes, "mean_iou" and "recall"."""
    sizes = box_sizes(load_dataset(data), (image_size, image_size), "letterbox", None)
    anchors = cluster(sizes, count)
    return {"anchors": anchors.round(1).tolist(), **coverage(sizes, anchors)._asdict()}


def check_anchors(model: "Detector", data: Data, fit: bool = True) -> Coverage | None:
    """Report how many training boxes the model's anchors can match, if it has any.

    With `fit`, poor anchors are replaced. That is for a new head: a trained one depends on them.
    """
    if not isinstance(model, HasAnchors):
        return None
    anchors, enough = model.anchor_sizes(), model.enough_anchor_recall()
    sizes = box_sizes(load_dataset(data), model.image_size, model.resize, model.tile)
    before = after = coverage(sizes, anchors)
    if not enough:
        return before
    if fit and before.recall < enough and len(sizes) >= MIN_BOXES_PER_ANCHOR * min(len(anchors), 9):
        model.fit_anchors(sizes)
        after = coverage(sizes, model.anchor_sizes())
    text = f"{after.recall:.1%} of the boxes, mean IoU {after.mean_iou:.2f}"
    if after == before and after.recall < enough:
        log.warning("Keeping anchors that match only %s", text)
    elif after == before:
        log.info("The anchors match %s", text)
    else:
        log.warning(
            "Fitted the anchors to the data: they match %s, from %.1f%%", text, 100 * before.recall
        )
    return after


def box_sizes(
    dataset: Dataset, canvas: tuple[int, int], resize: str, tile: tuple[int, int] | None
) -> np.ndarray:
    """Widths and heights of the training objects as the network sees them."""
    records = without_overfull(dataset.split("train"))
    truth, images = joined([record.truth for record in records])
    if not truth.ordinary.any():
        raise InputError(f"{dataset.path}: the train images have no boxes")
    scales = np.divide(canvas, [tile or record.size for record in records])[:, ::-1]
    scales = scales if resize == "stretch" else scales.min(axis=1, keepdims=True)
    return ((truth.boxes[:, 2:] - truth.boxes[:, :2]) * scales[images])[truth.ordinary]
