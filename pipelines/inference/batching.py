"""Running a Keras detector over a stream of pictures, in batches and in bounded memory."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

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
from kdet.pipelines.images.selective_search import padded, proposals_of
from kdet.pipelines.images.tiles import Size, Tile, cut, merged, tiles_of
from kdet.pipelines.inference.pacing import read_ahead
from kdet.pipelines.inference.postprocess import detections_of, without_offsets
from kdet.pipelines.inference.sources import Found, Picture

LEAST_BATCH, GREATEST_BATCH = 8, 32  # by default
MEBIBYTES_PER_IMAGE = 1000  # of a card; XLA plans under half of that for any `paper` model


class _Piece(NamedTuple):
    """One row of a batch: a picture, or one of its tiles."""

    picture: Picture
    size: Size
    image: Letterboxed
    proposals: np.ndarray | None = None
    tile: Tile | None = None
    is_last: bool = True  # of its picture


def default_batch_size() -> int:
    """A large card needs many images to be busy, and has the room for them."""
    smallest = min((card.mebibytes for card in cards()), default=0) if gpu_names() else 0
    return min(max(smallest // MEBIBYTES_PER_IMAGE // 8 * 8, LEAST_BATCH), GREATEST_BATCH)


def find_in_batches(
    model: Detector,
    pictures: Iterable[Picture | None],
    score: float,
    batch_size: int | None,
    iou: float | None,
    labels: np.ndarray | None = None,
) -> Iterator[Found]:
    if batch_size is None:
        batch_size = default_batch_size()
    elif batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}")
    if iou is None:
        iou = model.nms_threshold
    ahead = 2 if model.tile else 2 * batch_size  # pictures to tile are large, and make many rows
    parts = []
    for batch, rows in _batches(read_ahead(partial(_pieces, model), pictures, ahead), batch_size):
        found = _run(model, batch, rows, score, iou, labels)
        for piece, detections in zip(batch, found, strict=False):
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


def _pieces(model: Detector, picture: Picture) -> Iterable[_Piece]:
    def fitted(image: Any, *tile: Any) -> Letterboxed:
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
    model: Detector,
    batch: list[_Piece],
    rows: int,
    score: float,
    iou: float,
    labels: np.ndarray | None,
) -> list[Detections]:
    """A short last batch is filled up to `rows` with repeats: each new shape is a compilation."""
    batch = (batch * rows)[:rows]
    images = keras.tree.map_structure(lambda *row: np.stack(row), *(piece.image for piece in batch))
    proposals = [piece.proposals for piece in batch if piece.proposals is not None]
    with tf.device("CPU"):
        inputs = images.inputs(padded(proposals, model.max_proposals) if proposals else None)
    shortlist = compiling.run(model.shortlist, keras.tree.map_structure(np.asarray, inputs))
    if labels is not None:
        is_wanted = np.isin(shortlist["labels"], labels)
        shortlist = shortlist | {"scores": np.where(is_wanted, shortlist["scores"], -np.inf)}
    if images.offset.any():
        with tf.device("CPU"):
            shortlist = without_offsets(shortlist, images.offset)
    limits = (score, iou, model.max_detections)
    return detections_of(shortlist, images.extent, images.size, *limits)
