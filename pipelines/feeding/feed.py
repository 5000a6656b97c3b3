"""The tf.data input pipeline. The host only decodes, letterboxes and pads."""

import copy
import logging
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import tensorflow as tf

from kdet.backend.gpu import set_up_devices
from kdet.errors import InputError
from kdet.ops.types import PADDING
from kdet.pipelines.datasets.records import Record
from kdet.pipelines.feeding.crowded import pieces, row_limit
from kdet.pipelines.images.decoding import decode
from kdet.pipelines.images.graph_tiles import cut_in_graph
from kdet.pipelines.images.letterbox import letterbox
from kdet.pipelines.images.pillow_files import FULL_DEPTH

log = logging.getLogger(__name__)

CACHE_BYTES = 2 << 30  # a split whose letterboxed pixels fit in this is decoded only once
CORES = os.cpu_count() or 1
LARGE_PICTURES = min(CORES, 8)  # decoded at once, to be cut into tiles
PREFETCH = 8  # batches
RESIZED = "this image has changed size since its labels were read, so its boxes would be wrong"

# The type and the padding of each.
_COLUMNS = {
    "boxes": (tf.float32, [0, 0, 0, 0]),
    "labels": (tf.int32, PADDING),
    "crowd": (tf.bool, False),
    "difficult": (tf.bool, False),
}
_ROW_BYTES = 22  # in those four

# AutoGraph would take seconds to rewrite the decoders, which have no Python branch on a tensor.
_as_written = tf.autograph.experimental.do_not_convert


class Feed:
    """Batches `(x, y)` from records. Its length is the examples in an epoch.

    Args:
        proposals: [records, P, 4].
        training: Whether an image that is far fuller than the rest comes in parts.
        bit_depth: How many bits of a 16-bit file are in use.
    """

    def __init__(
        self,
        records: Sequence[Record],
        canvas: tuple[int, int],
        resize: str,
        proposals: np.ndarray | None = None,
        training: bool = False,
        bit_depth: int = FULL_DEPTH,
    ) -> None:
        set_up_devices()
        self.records, self.canvas, self.resize = records, canvas, resize
        self.bit_depth = bit_depth
        truths = [record.truth for record in records]
        limit = row_limit(truths) if training else sys.maxsize
        shown = [(n, piece) for n, truth in enumerate(truths) for piece in pieces(truth, limit)]
        if crowded := sum(len(truth.labels) > limit for truth in truths):
            parts = len(shown) - len(truths) + crowded
            log.info("%d images with over %d boxes are shown in %d parts", crowded, limit, parts)
        counts = [len(truth.labels) for _, truth in shown]
        self.slots = max(*counts, 1)  # the fullest sets the shape, so no box is ever cut off
        self.starts = tf.constant(np.cumsum([0, *counts]))
        self.columns = {
            name: tf.constant(
                np.concatenate([*(getattr(truth, name) for _, truth in shown), [padding]]), dtype
            )
            for name, (dtype, padding) in _COLUMNS.items()
        }
        self.owners = tf.constant([n for n, _ in shown])
        self.image_labels = tf.constant([record.image_label for record in records])
        self.paths = tf.constant([os.fsencode(record.path) for record in records])
        self.sizes = tf.constant([record.whole or record.size for record in records], tf.int32)
        self.proposals = None if proposals is None else tf.constant(proposals, tf.float32)
        self.tiled = records[0].origin is not None
        self.origins = tf.constant([record.origin or (0, 0) for record in records])
        # The first and the end of each run of examples that come from one decoding.
        same = (records[n].path if self.tiled else row for row, (n, _) in enumerate(shown))
        sizes = [len(list(run)) for _, run in groupby(same)]
        self.files = np.column_stack([np.cumsum(sizes) - sizes, np.cumsum(sizes)])
        self.room = CACHE_BYTES // (canvas[0] * canvas[1] * 3 + self.slots * _ROW_BYTES)
        self.cache: tf.data.Dataset | None = None

    def __len__(self) -> int:
        return int(np.diff(self.files).sum())

    @property
    def is_cached(self) -> bool:
        return len(self) <= self.room

    def shard(self, worker: int, workers: int) -> "Feed":
        """One worker's images. With fewer images than workers, some are shared."""
        if workers == 1:
            return self
        # Names often follow the classes, and batch norm sees only its own worker's images.
        mixed = np.random.default_rng(0).permutation(self.files)
        part = copy.copy(self)
        part.files, part.cache = mixed[worker % len(mixed) :: workers], None
        return part

    def in_order(self, batch_size: int) -> tf.data.Dataset:
        """Each example once."""
        examples = self._cached() if self.is_cached else self._read(self._files())
        return self._batched(examples, batch_size)

    def shuffled(self, batch_size: int, seed: int, steps: int | None = None) -> tf.data.Dataset:
        """`steps` full batches. By default, enough for each example.

        The first order follows from `seed`, and each further pass over the result has another.
        """
        length = batch_size * (steps or math.ceil(len(self) / batch_size))
        return self._batched(self._epoch(seed, length, 0), batch_size, full=True)

    def epochs(self, batch_size: int, seeds: list[int], length: int, skip: int) -> tf.data.Dataset:
        """`length` examples for each seed, less the very first `skip`, in one unbroken stream.

        It then starts over. Several machines would otherwise ask each other about its end at
        every step. TensorFlow's global seed must not be 0.
        """
        if self.is_cached:
            self._cached()  # here, since the function below could not keep it
        skips = [skip] + [0] * (len(seeds) - 1)
        plans = tf.data.Dataset.from_tensor_slices(np.array([seeds, skips], "int64").T)
        examples = plans.flat_map(_as_written(lambda plan: self._epoch(plan[0], length, plan[1])))
        return self._batched(examples.repeat(), batch_size, full=True)

    def _epoch(self, seed: int | tf.Tensor, length: int, skip: int | tf.Tensor) -> tf.data.Dataset:
        def filled(items: tf.data.Dataset, buffer: int) -> tf.data.Dataset:
            # One more slot than items reads the source to its end, which completes the cache.
            return items.shuffle(buffer + 1, seed=seed).repeat().take(length).skip(skip)

        if self.is_cached:
            return filled(self._cached(), len(self))
        if self.tiled:
            return filled(self._read(self._files().shuffle(len(self.files), seed=seed)), self.room)
        return self._read(filled(self._files(), len(self)))

    def _files(self) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(tuple(self.files.T))

    def _cached(self) -> tf.data.Dataset:
        if self.cache is None:
            self.cache = self._read(self._files()).cache()
        return self.cache

    def _read(self, files: tf.data.Dataset) -> tf.data.Dataset:
        def pixels(row: tf.Tensor) -> tf.Tensor:
            path, size = self.paths[self.owners[row]], self.sizes[self.owners[row]]
            image = decode(tf.io.read_file(path), self.bit_depth)
            same = tf.reduce_all(tf.equal(tf.shape(image)[:2], size))
            with tf.control_dependencies([tf.Assert(same, [RESIZED, path])]):
                return tf.identity(image)

        @_as_written
        def whole(row: tf.Tensor, _: tf.Tensor) -> Any:
            return self._example(row, pixels(row))

        @_as_written
        def decoded(first: tf.Tensor, end: tf.Tensor) -> Any:
            return first, end, pixels(first)

        def with_picture(first: tf.Tensor, end: tf.Tensor, picture: tf.Tensor) -> tf.data.Dataset:
            return tf.data.Dataset.range(first, end).map(lambda row: (row, picture))

        @_as_written
        def tile(row: tf.Tensor, picture: tf.Tensor) -> Any:
            origin = self.origins[self.owners[row]]
            return self._example(row, cut_in_graph(picture, origin, self.records[0].size))

        if not self.tiled:
            return files.map(whole, CORES)
        examples = files.map(decoded, LARGE_PICTURES).flat_map(with_picture).map(tile, CORES)
        return examples.apply(tf.data.experimental.assert_cardinality(len(self)))

    def _example(self, row: tf.Tensor, pixels: tf.Tensor) -> tuple[Any, dict[str, tf.Tensor]]:
        owner, image = self.owners[row], letterbox(pixels, self.canvas, self.resize)
        start, end = self.starts[row], self.starts[row + 1]
        # The last row of each column is its padding.
        rows = start + tf.range(self.slots, dtype=start.dtype)
        rows = tf.where(rows < end, rows, self.starts[-1])
        y = {name: tf.gather(column, rows) for name, column in self.columns.items()}
        y["boxes"] = image.placed(y["boxes"])
        x = image.inputs(None if self.proposals is None else self.proposals[owner])
        extent = image.offset + image.extent  # counted from the canvas's corner
        return x, {**y, "extent": extent, "image_label": self.image_labels[owner]}

    def _batched(self, examples: tf.data.Dataset, size: int, full: bool = False) -> tf.data.Dataset:
        # With `full` there is no remainder, and dropping it makes the size static.
        batches = examples.batch(size, drop_remainder=full)
        # The tuner's thread can miss its cancellation. The end of an epoch then waits for its next
        # round, which takes up to as long again as the epoch did.
        options = tf.data.Options()
        options.autotune.enabled = False
        return batches.prefetch(PREFETCH).with_options(options)


@contextmanager
def naming_resized_images() -> Iterator[None]:
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if found := re.search(rf"\[{RESIZED}\] \[(.*)\]", error.message):
            raise InputError(f"{found[1]}: {RESIZED}; put it back, and use --resume") from error
        raise
