"""A dataset as a model meets it: how its anchors fit, and pictures after augmentation."""

import random
from pathlib import Path
from typing import Any

import keras
import numpy as np
from PIL import Image

from kdet.detectors.base import Detector
from kdet.evaluation.types import box_areas
from kdet.ops.types import Batch
from kdet.pipelines.datasets.anchor_check import check_anchors
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.feeding.feed import Feed
from kdet.pipelines.feeding.tile_records import tile_records
from kdet.pipelines.images.drawing import draw_boxes, save_picture
from kdet.pipelines.training.model_setup import detector_for
from kdet.pipelines.training.settings import TrainConfig
from kdet.storage.reading import StrPath

BATCH_SIZE = 8  # mosaic mixes the images of a batch


def untrained_model(dataset: Dataset, config: StrPath | None = None, **settings: Any) -> Detector:
    """What `kdet train` would build with these settings, before it fits any anchors."""
    settings = {key: value for key, value in settings.items() if value is not None}
    fixed = {"data": dataset.path, "weights": "none"}
    chosen = TrainConfig.load(config, settings | fixed)
    keras.utils.set_random_seed(chosen.seed)
    return detector_for(chosen, dataset, anchors=False)[0]


def anchor_coverage(model: Detector, dataset: Dataset) -> dict[str, Any] | None:
    found = check_anchors(model, dataset, fit=False)
    if found is None:
        return None
    return {"model": model.name, "image_size": list(model.image_size), **found._asdict()}


def draw_samples(model: Detector, dataset: Dataset, folder: Path, count: int = 16) -> list[Path]:
    """Save training images after the model's augmentation. Nothing is overwritten."""
    records = dataset.relabelled(dataset.split("train"), model.class_names)
    chosen = random.Random(0).sample(records, min(len(records), max(count, BATCH_SIZE)))
    chosen = tile_records(chosen, model.tile) if model.tile else chosen
    feed = Feed(chosen, model.image_size, model.resize, training=True, bit_depth=model.bit_depth)
    data = feed.shuffled(BATCH_SIZE, seed=0)
    paths: list[Path] = []
    for x, y in data.repeat().as_numpy_iterator():
        batch = model.augmented(Batch.from_xy(x, y))
        arrays = map(
            keras.ops.convert_to_numpy, (batch.images, batch.boxes, batch.labels, batch.ignore)
        )
        for pixels, boxes, labels, ignore in zip(*arrays, strict=True):
            if len(paths) == count:
                return paths
            rows = np.flatnonzero((labels >= 0) & (box_areas(boxes) > 0))
            names = {n: model.class_names[labels[n]] for n in rows}
            texts = [f"{name} (ignored)" if ignore[n] else name for n, name in names.items()]
            picture = Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
            draw_boxes(picture, boxes[rows], labels[rows], texts)
            paths.append(save_picture(picture, folder, f"sample-{len(paths) + 1:02}"))
    return paths
