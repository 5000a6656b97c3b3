"""Detections for pictures of any size, and for videos."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from kdet.errors import InputError
from kdet.pipelines.images.live import LiveSource
from kdet.pipelines.images.selective_search import padded, search
from kdet.pipelines.inference.class_choice import Classes, chosen_labels
from kdet.pipelines.inference.exports.description import DEFAULT_SCORE, Export
from kdet.pipelines.inference.opening import Model, open_model
from kdet.pipelines.inference.pacing import one_by_one, paced
from kdet.pipelines.inference.results import Prediction, Predictions
from kdet.pipelines.inference.runner import find
from kdet.pipelines.inference.sources import Picture, Source, expand, frames_of, live_frames
from kdet.storage.reading import StrPath

log = logging.getLogger(__name__)


def predict(
    model: Model | StrPath,
    images: Source | Iterable[Source],
    score: float | None = None,
    batch_size: int | None = None,
    iou: float | None = None,
    classes: Classes | None = None,
) -> Predictions:
    """Detect objects above `score` in images, videos, folders, patterns, or RGB or grey arrays.

    An unreadable file in a folder or pattern is logged and passed over. A named one is an error.
    `score` is by default the model's `report_threshold`, or 0.3 if it has none. `batch_size` is
    by default 8, and up to 32 on a large GPU. `iou` stands in for the model's `nms_threshold`.
    `classes`, such as ["cat", "dog"] or "cat,dog", are the only ones to report.
    """
    pictures: Iterable[Picture]
    if isinstance(images, Iterator):
        pictures = chain.from_iterable(map(expand, images))
    else:
        pictures = expand(images)
    return Predictions(predictions_of(open_model(model), pictures, score, batch_size, iou, classes))


def stream_predictions(
    model: Model | StrPath,
    images: Source | Iterable[Source],
    score: float | None = None,
    batch_size: int | None = None,
    iou: float | None = None,
    classes: Classes | None = None,
) -> Iterator[Prediction]:
    """`predict`, one at a time. An iterator, such as a camera's frames, is read as it goes.

    No result waits for a slow iterator's next item. For that, the iterator runs in another
    thread, unless `batch_size` is 1.

    `images` may also be a camera's number or a stream's URL. Each result is then of the latest
    frame, and the frames that came meanwhile are dropped.
    """
    pictures: Iterable[Picture | None]
    if live := LiveSource.named_by(images):
        pictures = live_frames(live)
    elif isinstance(images, Iterator):
        items = map(expand, images)
        groups = one_by_one(items) if batch_size == 1 else paced(items)
        pictures = chain.from_iterable([None] if group is None else group for group in groups)
    else:
        pictures = expand(images)
    return predictions_of(open_model(model), pictures, score, batch_size, iou, classes)


def predictions_of(
    model: Model,
    pictures: Iterable[Picture | None],
    score: float | None = None,
    batch_size: int | None = None,
    iou: float | None = None,
    classes: Classes | None = None,
) -> Iterator[Prediction]:
    """A None among `pictures` is a pause in a live source."""
    _check_limits(model, score, iou)
    labels = None if classes is None else np.array(chosen_labels(model, classes))
    if score is None:
        score = DEFAULT_SCORE if model.report_threshold is None else model.report_threshold
    pictures, cap, read, has_warned = iter(pictures), model.max_detections, False, False
    if (first := next(filter(None, pictures), None)) is None:
        return
    frames = frames_of(chain([first], pictures))
    for picture, size, found in find(model, frames, score, batch_size, iou, labels):
        read = True
        if len(found.labels) == cap and not (has_warned or model.tile):
            has_warned = True
            log.warning("A picture reached the cap of %d detections; see --max-detections", cap)
        if labels is not None:
            found = found.select(np.isin(found.labels, labels))
        image = picture.video or picture.source
        yield Prediction(
            image,
            *found,
            class_names=[model.class_names[label] for label in found.labels],
            size=size,
            frame=picture.frame,
            name=picture.stem,
            bit_depth=model.bit_depth,
            pixels=np.asarray(picture.source) if isinstance(image, LiveSource) else None,
            time=picture.time,
            folders=picture.folders,
        )
    if not read:
        raise InputError("none of the files could be read")


def _check_limits(model: Model, score: float | None, iou: float | None) -> None:
    if iou is not None and not 0 <= iou <= 1:
        raise InputError(f"iou must be from 0 to 1, not {iou}")
    if not isinstance(model, Export):
        return
    if iou is not None:
        raise InputError("an export's NMS is part of its graph; export again with --iou")
    if score is not None and score < model.score_threshold:
        log.warning(
            "This export gives no boxes below a score of %.3g; export again with --score %g",
            model.score_threshold,
            score,
        )


def propose(model: Model | StrPath, images: Source | Iterable[Source]) -> np.ndarray:
    """The model's proposals for each picture, in its upright pixels: [B, P, 4], padded with 0."""
    detector = open_model(model)
    if not detector.search_size:
        raise InputError(f"{detector.name} takes no proposals")
    found = search(detector, [picture.source for picture in expand(images)])
    return padded(list(found), detector.max_proposals)
