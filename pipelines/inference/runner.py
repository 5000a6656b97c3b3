"""Running a detector or an export over a stream of pictures."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from kdet.evaluation.types import Detections
from kdet.pipelines.inference.exports.description import Export
from kdet.pipelines.inference.opening import Model
from kdet.pipelines.inference.pacing import read_ahead
from kdet.pipelines.inference.sources import Found, Picture


def detect(
    model: Model, sources: Iterable[Path | np.ndarray], score: float, batch_size: int | None = None
) -> Iterator[Detections]:
    """One result for each source."""
    return (found.detections for found in find(model, map(Picture, sources), score, batch_size))


def find(
    model: Model,
    pictures: Iterable[Picture | None],
    score: float,
    batch_size: int | None = None,
    iou: float | None = None,
    labels: np.ndarray | None = None,
) -> Iterator[Found]:
    """Results in order, for every picture that can be read.

    A None is a pause in the source: all results so far are given before any more is read.
    Only `labels` take places under a detector's cap. An export's graph gives all its classes.
    """
    if isinstance(model, Export):
        return filter(None, read_ahead(partial(_by_export, model, score), pictures, 2))
    from kdet.pipelines.inference.batching import find_in_batches  # imports TensorFlow

    return find_in_batches(model, pictures, score, batch_size, iou, labels)


def _by_export(model: Export, score: float, picture: Picture) -> list[Found]:
    size, found = model.detect_in(picture.source)
    return [Found(picture, size, found.select(found.scores > score))]
