"""Detections for pictures of any size."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from kdet.detectors.base import Detector
from kdet.evaluation.types import Detections
from kdet.factory import load_model
from kdet.pipelines.draw import draw_detections
from kdet.pipelines.files import unused_path
from kdet.pipelines.images import Letterboxed, decode, letterbox, naming_bad_images, per_corner
from kdet.pipelines.postprocess import final_detections
from kdet.pipelines.selective_search import padded, search
from kdet.pipelines.sources import Source, expand, pixels_of
from kdet.reading import StrPath

log = logging.getLogger(__name__)

DEFAULT_SCORE = 0.3
BATCH_SIZE = 8


@dataclass(frozen=True)
class Prediction:
    """One image's detections, best first, in its upright pixels."""

    image: Path | np.ndarray
    boxes: np.ndarray  # [n, 4] xyxy
    scores: np.ndarray  # [n]
    labels: np.ndarray  # [n] indices into the model's class list
    class_names: list[str]  # [n]

    def to_json(self) -> dict[str, Any]:
        rows = zip(self.boxes.tolist(), self.class_names, self.scores.tolist(), strict=True)
        return {
            "image": str(self.image) if isinstance(self.image, Path) else None,
            "detections": [
                {"box": [round(v, 2) for v in box], "label": name, "score": round(score, 5)}
                for box, name, score in rows
            ],
        }

    def draw(self) -> Image.Image:
        """The picture with labelled boxes."""
        picture = Image.fromarray(np.asarray(pixels_of(self.image)))
        detections = Detections(self.boxes, self.scores, self.labels)
        return draw_detections(picture, detections, self.class_names)

    def save_picture(self, folder: Path) -> Path:
        """Draw into `folder` under the image's own name, numbered if that is taken."""
        stem = self.image.stem if isinstance(self.image, Path) else "image"
        folder.mkdir(parents=True, exist_ok=True)
        path = unused_path(folder / f"{stem}.jpg")
        self.draw().save(path, quality=92)
        return path


def predict(
    model: Detector | StrPath, images: Source | Iterable[Source], score: float = DEFAULT_SCORE
) -> list[Prediction]:
    """Detect objects above `score` in files, folders or uint8 RGB arrays [h, w, 3]."""
    return list(stream_predictions(model, images, score))


def stream_predictions(
    model: Detector | StrPath, images: Source | Iterable[Source], score: float = DEFAULT_SCORE
) -> Iterator[Prediction]:
    """`predict`, one image at a time. Paths and the model are checked before it returns."""
    sources = expand(images)
    detector = load_model(model)
    return (
        Prediction(source, *found, [detector.class_names[label] for label in found.labels])
        for source, found in zip(sources, detect(detector, sources, score), strict=True)
    )


def saving(predictions: Iterable[Prediction], folder: Path) -> Iterator[Prediction]:
    """Pass `predictions` on, writing a picture and a line of JSON for each. Overwrites nothing."""
    folder.mkdir(parents=True, exist_ok=True)
    with unused_path(folder / "detections.jsonl").open("x") as lines:
        for prediction in predictions:
            prediction.save_picture(folder)
            print(json.dumps(prediction.to_json()), file=lines)
            yield prediction
    log.info("Saved pictures and %s", lines.name)


def detect(
    model: Detector, sources: Sequence[Path | np.ndarray], score: float
) -> Iterator[Detections]:
    paths = [source for source in sources if isinstance(source, Path)]
    proposals = search(model, sources) if model.needs_proposals else None
    with naming_bad_images(paths):
        for batch in _letterboxed_batches(sources, model.image_size, model.resize):
            count, inputs = len(batch.pixels), batch.pixels
            if proposals is not None:
                boxes = padded(list(islice(proposals, count)), model.max_proposals)
                inputs = {
                    "images": inputs,
                    "proposals": boxes * per_corner(batch.extent / batch.size),
                }
            # A short last batch is filled with repeats, because each new shape is a compilation.
            rows = np.arange(min(BATCH_SIZE, len(sources))) % count
            inputs = keras.tree.map_structure(partial(np.take, indices=rows, axis=0), inputs)
            shortlist = {k: v[:count] for k, v in model.on_batch("shortlist", inputs).items()}
            final = final_detections(model, shortlist, batch.extent, batch.size, score)
            columns = (final[key].numpy() for key in ("count", *Detections._fields))
            for found, *fields in zip(*columns, strict=True):
                yield Detections(*fields).select(slice(found))


def _letterboxed_batches(
    sources: Sequence[Path | np.ndarray], canvas: tuple[int, int], resize: str
) -> Iterator[Letterboxed]:
    names = [os.fsencode(source) for source in sources if isinstance(source, Path)]
    if len(names) == len(sources) > BATCH_SIZE:  # enough to repay building a parallel pipeline
        files = tf.data.Dataset.from_tensor_slices(names).map(
            lambda name: letterbox(decode(tf.io.read_file(name)), canvas, resize),
            num_parallel_calls=tf.data.AUTOTUNE,
        )
        yield from files.batch(BATCH_SIZE).prefetch(2)
        return
    for start in range(0, len(sources), BATCH_SIZE):
        images = [
            letterbox(pixels_of(s), canvas, resize) for s in sources[start : start + BATCH_SIZE]
        ]
        yield Letterboxed(*map(tf.stack, zip(*images, strict=True)))
