"""The tf.data input pipeline. The host only decodes, letterboxes and pads."""

import logging
import math
import os
import sys
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import tensorflow as tf

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.ops.types import PADDING
from kdet.pipelines.crowded import pieces, row_limit
from kdet.pipelines.formats import load_dataset
from kdet.pipelines.formats.dataset import Dataset, image_key
from kdet.pipelines.formats.image_labels import image_label_records
from kdet.pipelines.formats.records import Record
from kdet.pipelines.images import decode, letterbox, per_corner
from kdet.pipelines.proposals import searched
from kdet.pipelines.selective_search import padded
from kdet.pipelines.tiles import cut, tile_records, warn_of_large_objects
from kdet.reading import StrPath

log = logging.getLogger(__name__)

CACHE_BYTES = 2 << 30  # a split whose letterboxed pixels fit in this is decoded only once
LABELS_PER_BOXED = 4  # YOLO9000 repeats the images with boxes until the others are only this many


def batches(
    data: Dataset | StrPath,
    split: str,
    model: Detector,
    batch_size: int = 8,
    seed: int = 0,
    image_labels: StrPath | None = None,
    proposer: Callable[[Sequence[Record]], list[np.ndarray]] | None = None,
) -> tf.data.Dataset:
    """One epoch of `(x, y)` for `model.fit`, at the model's image size and with its class list.

    "train" is shuffled anew each epoch, and its last batch is filled up with repeats. An image
    that is far fuller than the rest comes in parts. Other splits give each image once, in order.
    Asking for "train" notes those images in the model, so that `evaluate` can tell when it meets
    one. For a model with tiles, every split gives the tiles with objects and some without.

    `image_labels` is a folder of images for each class, which YOLO9000 trains on beside the boxes.
    `proposer` gives each record's proposals in its own pixels. For a model that needs proposals,
    the default is selective search.
    """
    dataset = load_dataset(data)
    records = dataset.relabelled(dataset.split(split), model.class_names)
    if not any(len(record.truth.labels) for record in records):
        raise InputError(f"{dataset.path}: the {split} images have no boxes")
    proposals = None
    if proposer is not None:
        proposals = padded(found := proposer(records), max(1, *map(len, found)))
    elif model.needs_proposals:
        proposals = padded(searched(model, records, split), model.max_proposals)
    if split != "train":
        records = tile_records(records, model.tile) if model.tile else records
        return record_batches(records, model.image_size, model.resize, batch_size, None, proposals)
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
    return record_batches(records, canvas, model.resize, batch_size, seed, proposals)


def note_training(model: Detector, records: Sequence[Record]) -> None:
    model.trained_on = " ".join(sorted({*model.trained_on.split(), *map(image_key, records)}))


def record_batches(
    records: Sequence[Record],
    canvas: tuple[int, int],
    resize: str,
    batch_size: int,
    shuffle_seed: int | None,
    proposals: np.ndarray | None = None,  # [records, P, 4]
) -> tf.data.Dataset:
    truths = [record.truth for record in records]
    limit = row_limit(truths) if shuffle_seed is not None else sys.maxsize
    shown = [(n, piece) for n, truth in enumerate(truths) for piece in pieces(truth, limit)]
    if crowded := sum(len(truth.labels) > limit for truth in truths):
        parts = len(shown) - len(truths) + crowded
        log.info("%d images with over %d boxes are shown in %d parts", crowded, limit, parts)
    owners = tf.constant([n for n, _ in shown])
    image_labels = tf.constant([record.image_label for record in records])
    paths = tf.constant([os.fsencode(record.path) for record in records])
    counts = [len(truth.labels) for _, truth in shown]
    starts = tf.constant(np.cumsum([0, *counts]))
    slots = max(*counts, 1)  # the fullest sets the shape, so no box is ever cut off
    columns = {
        name: tf.constant(np.concatenate([getattr(truth, name) for _, truth in shown]), dtype)
        for name, dtype in (
            ("boxes", tf.float32),
            ("labels", tf.int32),
            ("crowd", tf.bool),
            ("difficult", tf.bool),
        )
    }

    if proposals is not None:
        regions = tf.constant(proposals, tf.float32)

    def read(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return index, decode(tf.io.read_file(paths[owners[index]]))

    def example(index: tf.Tensor, pixels: tf.Tensor) -> tuple[Any, dict[str, tf.Tensor]]:
        owner, image = owners[index], letterbox(pixels, canvas, resize)
        y = {name: column[starts[index] : starts[index + 1]] for name, column in columns.items()}
        x, scale = image.pixels, per_corner(image.extent / image.size)
        y["boxes"] *= scale
        if proposals is not None:
            x = {"images": x, "proposals": regions[owner] * scale}
        return x, {**y, "extent": image.extent, "image_label": image_labels[owner]}

    count = len(shown)
    fitting = CACHE_BYTES // (canvas[0] * canvas[1] * 3)
    cached, shuffled = count <= fitting, shuffle_seed is not None
    if records[0].origin is None:
        files = tf.data.Dataset.range(count)
    else:  # the first and the end of each picture's tiles, which are cut from one decoding
        sizes = [len(list(run)) for _, run in groupby(records[n].path for n, _ in shown)]
        files = tf.data.Dataset.from_tensor_slices((np.cumsum(sizes) - sizes, np.cumsum(sizes)))
    if shuffled and not cached:
        files = files.shuffle(len(files), seed=shuffle_seed)
    if records[0].origin is None:
        examples = files.map(lambda index: example(*read(index)), tf.data.AUTOTUNE)
    else:
        origins = tf.constant([records[n].origin for n, _ in shown])

        def tiles(first: tf.Tensor, pixels: tf.Tensor, end: tf.Tensor) -> tf.data.Dataset:
            rows = tf.data.Dataset.range(first, end)
            return rows.map(lambda n: example(n, cut(pixels, origins[n], records[0].size)))

        examples = files.map(lambda first, end: (*read(first), end), 2).flat_map(tiles)
        examples = examples.apply(tf.data.experimental.assert_cardinality(count))
    if cached:
        examples = examples.cache()
    if shuffled:
        # One more slot than images reads the source to its end, which completes the cache.
        if cached or records[0].origin is not None:
            examples = examples.shuffle(min(count, fitting) + 1, seed=shuffle_seed)
        examples = examples.repeat().take(math.ceil(count / batch_size) * batch_size)

    shapes = {"boxes": [slots, 4], "labels": [slots], "crowd": [slots], "difficult": [slots]}
    fills = {"boxes": 0.0, "labels": PADDING, "crowd": False, "difficult": False, "extent": 0.0}
    x_spec = examples.element_spec[0]
    x_shapes = tf.nest.map_structure(lambda spec: spec.shape, x_spec)
    x_fills = tf.nest.map_structure(lambda spec: tf.zeros((), spec.dtype), x_spec)
    return examples.padded_batch(
        batch_size,
        padded_shapes=(x_shapes, {**shapes, "extent": [2], "image_label": []}),
        padding_values=(x_fills, {**fills, "image_label": PADDING}),
        drop_remainder=shuffled,  # there is none; this makes the size static
    ).prefetch(2)


def fitted_canvas(records: Sequence[Record], side: int, multiple: int) -> tuple[int, int]:
    """The smallest canvas that holds every image with its longer side scaled to `side`."""
    sizes = np.array([record.size for record in records])
    needed = (sizes * side / sizes.max(axis=1, keepdims=True)).max(axis=0)
    height, width = (math.ceil(length / multiple) * multiple for length in needed)
    return height, width
