"""What a model is shown of a dataset's split."""

import logging
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.pipelines.datasets.dataset import Dataset, image_key
from kdet.pipelines.datasets.formats.image_labels import image_label_records
from kdet.pipelines.datasets.loading import Data, load_dataset
from kdet.pipelines.datasets.outliers import bit_depth_of, usual_maximum
from kdet.pipelines.datasets.records import Record
from kdet.pipelines.feeding.feed import Feed
from kdet.pipelines.feeding.proposals import searched
from kdet.pipelines.feeding.tile_records import tile_records, warn_of_large_objects
from kdet.pipelines.images.pillow_files import FULL_DEPTH
from kdet.pipelines.images.selective_search import padded
from kdet.storage.reading import StrPath

log = logging.getLogger(__name__)

LABELS_PER_BOXED = 4  # YOLO9000 repeats the images with boxes until the others are only this many


def batches(
    data: Data,
    split: str,
    model: Detector,
    batch_size: int = 8,
    seed: int = 0,
    image_labels: StrPath | None = None,
) -> tf.data.Dataset:
    """One epoch of `(x, y)` for `model.fit`, at the model's image size and with its class list.

    "train" is shuffled anew each epoch, and its last batch is filled up with repeats. An image
    that is far fuller than the rest comes in parts. Other splits give each image once, in order.
    Asking for "train" notes those images in the model, so that `evaluate` can tell when it meets
    one. For a model with tiles, every split gives the tiles with objects and some without.
    A model that has not been trained takes its `bit_depth` from the training images.

    `image_labels` is a folder of images for each class, which YOLO9000 trains on beside the boxes.
    """
    dataset = load_dataset(data)
    if not model.trained_on and model.bit_depth == FULL_DEPTH:
        choose_bit_depth(model, dataset)
    feed = feed_for(dataset, split, model, image_labels)
    return feed.shuffled(batch_size, seed) if split == "train" else feed.in_order(batch_size)


def feed_for(
    dataset: Dataset,
    split: str,
    model: Detector,
    image_labels: StrPath | None = None,
    proposer: Callable[[Sequence[Record]], list[np.ndarray]] | None = None,
) -> Feed:
    """`proposer` gives each record's proposals in its own pixels. For a model that needs
    proposals, the default is selective search."""
    records = dataset.relabelled(dataset.split(split), model.class_names)
    if not any(len(record.truth.labels) for record in records):
        raise InputError(f"{dataset.name}: the {split} images have no boxes")
    if proposer is None:
        proposals = searched(model, records, split)
    else:
        proposals = padded(found := proposer(records), max(1, *map(len, found)))
    if split != "train":
        records = tile_records(records, model.tile) if model.tile else records
        return Feed(records, model.image_size, model.resize, proposals, bit_depth=model.bit_depth)
    labelled = []
    if image_labels is not None:
        if not model.learns_from_image_labels:
            raise InputError(f"{model.name} needs boxes; only yolo9000 learns from image labels")
        labelled = image_label_records(image_labels, model.class_names)
    note_training(model, records + labelled)
    records = records * max(math.ceil(len(labelled) / (LABELS_PER_BOXED * len(records))), 1)
    records += labelled
    if model.tile:
        warn_of_large_objects(records, model.tile)
        records = tile_records(records, model.tile)
    canvas = model.training_sizes()[-1]
    return Feed(records, canvas, model.resize, proposals, training=True, bit_depth=model.bit_depth)


def choose_bit_depth(model: Detector, dataset: Dataset) -> None:
    """Without 16-bit training images, the model keeps its own."""
    depth = bit_depth_of(dataset.splits.get("train", ()))
    if depth and depth != model.bit_depth:
        model.bit_depth = depth
        log.info("The 16-bit images use %d bits, so the model scales them from that range", depth)


def note_training(model: Detector, records: Sequence[Record]) -> None:
    model.trained_on = " ".join(sorted({*model.trained_on.split(), *map(image_key, records)}))


def fitted_canvas(records: Sequence[Record], side: int, multiple: int) -> tuple[int, int]:
    """The smallest canvas that holds nearly every image with its longer side scaled to `side`."""
    sizes = np.array([record.size for record in records])
    needed = usual_maximum(sizes * side / sizes.max(axis=1, keepdims=True))
    height, width = (math.ceil(length / multiple) * multiple for length in needed)
    return height, width
