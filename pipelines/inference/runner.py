"""Running a model over a stream of pictures, in batches and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
import tensorflow as tf

from kdet.backend import compiling, processor
from kdet.backend.gpu import gpu_names
from kdet.backend.nvidia import cards
from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.evaluation.types import Detections
from kdet.pipelines.images.decoding import pixels_of
from kdet.pipelines.images.letterbox import Letterboxed, letterbox
from kdet.pipelines.images.pillow_files import upright_size
from kdet.pipelines.images.selective_search import padded, proposals_of
from kdet.pipelines.images.tiles import Size, Tile, cut, tiles_of
from kdet.pipelines.inference.opening import Model
from kdet.pipelines.inference.postprocess import detections_of, merged, without_offsets
from kdet.pipelines.inference.served import ServedModel
from kdet.pipelines.inference.sources import Picture
from kdet.storage.reading import FileError, read_bytes

LEAST_BATCH, GREATEST_BATCH = 8, 32  # by default
MEBIBYTES_PER_IMAGE = 1000  # of a card; XLA plans under half of that for any `paper` model
READERS = min(os.cpu_count() or 1, 8)

T = TypeVar("T")


class Found(NamedTuple):
    picture: Picture
    size: Size  # upright
    detections: Detections


class _Piece(NamedTuple):
    """One row of a batch: a picture, or one of its tiles."""

    picture: Picture
    size: Size
    image: Letterboxed
    proposals: np.ndarray | None = None
    tile: Tile | None = None
    is_last: bool = True  # of its picture


def detect(
    model: Model, sources: Iterable[Path | np.ndarray], score: float, batch_size: int | None = None
) -> Iterator[Detections]:
    """One result for each source."""
    return (found.detections for found in find(model, map(Picture, sources), score, batch_size))


def default_batch_size() -> int:
    """A large card needs many images to be busy, and has the room for them."""
    smallest = min((card.mebibytes for card in cards()), default=0) if gpu_names() else 0
    return min(max(smallest // MEBIBYTES_PER_IMAGE // 8 * 8, LEAST_BATCH), GREATEST_BATCH)


def find(
    model: Model,
    pictures: Iterable[Picture | None],
    score: float,
    batch_size: int | None = None,
    iou: float | None = None,
) -> Iterator[Found]:
    """Results in order, for every picture that can be read.

    A None is a pause in the source: all results so far are given before any more is read.
    """
    if isinstance(model, ServedModel):
        yield from filter(None, _read_ahead(partial(_served, model, score), pictures, 2))
        return
    if batch_size is None:
        batch_size = default_batch_size()
    elif batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}")
    if iou is None:
        iou = model.nms_threshold
    ahead = 2 if model.tile else 2 * batch_size  # pictures to tile are large, and make many rows
    parts = []
    for batch, rows in _batches(_read_ahead(partial(_pieces, model), pictures, ahead), batch_size):
        for piece, detections in zip(batch, _run(model, batch, rows, score, iou), strict=False):
            if piece.tile is not None:
                parts.append((piece.tile, detections))
                if not piece.is_last:
                    continue
                detections = merged(parts, piece.size, iou)
                parts = []
            yield Found(piece.picture, piece.size, detections)


def _batches(pieces: Iterable[_Piece | None], size: int) -> Iterator[tuple[list[_Piece], int]]:
    """Batches, each with the rows to fill it up to. Each new number of rows is a compilation.

    What waits at a pause runs singly, since a filled batch would fall behind a live source.
    """
    least = 2 if processor.is_slow_on_one_image() else 1
    batch: list[_Piece] = []
    rows, has_run_singly = least, False
    for piece in pieces:
        if piece is None:
            has_run_singly |= bool(batch)
            yield from (([waiting], least) for waiting in batch)
            batch = []
            continue
        batch.append(piece)
        if len(batch) == size:
            rows = max(least, size)
            yield batch, rows
            batch = []
    if has_run_singly:
        yield from (([waiting], least) for waiting in batch)
    elif batch:
        yield batch, max(rows, len(batch))


def _read_ahead(
    read: Callable[[Picture], Iterable[T]], pictures: Iterable[Picture | None], ahead: int
) -> Iterator[T | None]:
    """What `read` gives for each picture, and the pauses. It does not read past a pause."""
    waiting: deque[tuple[Picture, Future[Iterable[T]]]] = deque()

    def all_but(count: int) -> Iterator[T]:
        while len(waiting) > count:
            picture, future = waiting.popleft()
            try:
                yield from future.result()
            except InputError as error:
                picture.fail(error)

    with ThreadPoolExecutor(READERS) as pool:
        for picture in pictures:
            if picture is None:
                yield from all_but(0)
                yield None
            else:
                waiting.append((picture, pool.submit(read, picture)))
                yield from all_but(ahead - 1)
        yield from all_but(0)


def _served(model: ServedModel, score: float, picture: Picture) -> list[Found]:
    """One picture in each call, since the graph's refusal of one would fail its whole batch."""
    if isinstance(source := picture.source, Path):
        size, encoded = upright_size(source), read_bytes(source)
    else:
        size, encoded = source.shape[:2], tf.io.encode_png(source, compression=1).numpy()
    proposals = proposals_of(model, source)
    try:
        (found,) = model.detect([encoded], None if proposals is None else proposals[None])
    except InputError as error:
        raise FileError(source if isinstance(source, Path) else "image", str(error)) from error
    return [Found(picture, size, found.select(found.scores > score))]


def _pieces(model: Detector, picture: Picture) -> Iterable[_Piece]:
    def fitted(image: tf.Tensor, *tile: Any) -> Letterboxed:
        with tf.device("CPU"):
            return letterbox(cut(image, *tile) if tile else image, model.image_size, model.resize)

    with tf.device("CPU"):
        pixels = pixels_of(picture.source, model.bit_depth)
    size = (pixels.shape[0], pixels.shape[1])
    if not model.tile:
        return [_Piece(picture, size, fitted(pixels), proposals_of(model, picture.source))]
    tiles, pixels = tiles_of(size, model.tile), np.asarray(pixels)
    return (
        _Piece(
            picture, size, fitted(pixels, tile.origin, model.tile), None, tile, tile is tiles[-1]
        )
        for tile in tiles
    )


def _run(
    model: Detector, batch: list[_Piece], rows: int, score: float, iou: float
) -> list[Detections]:
    """A short last batch is filled up to `rows` with repeats: each new shape is a compilation."""
    batch = (batch * rows)[:rows]
    images = keras.tree.map_structure(lambda *row: np.stack(row), *(piece.image for piece in batch))
    proposals = [piece.proposals for piece in batch if piece.proposals is not None]
    with tf.device("CPU"):
        inputs = images.inputs(padded(proposals, model.max_proposals) if proposals else None)
    shortlist = compiling.run(model.shortlist, keras.tree.map_structure(np.asarray, inputs))
    if images.offset.any():
        with tf.device("CPU"):
            shortlist = without_offsets(shortlist, images.offset)
    limits = (score, iou, model.max_detections)
    return detections_of(shortlist, images.extent, images.size, *limits)
