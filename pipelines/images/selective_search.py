"""Proposals for R-CNN and Fast R-CNN (Uijlings et al., 2013), found in parallel and cached."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from kdet.errors import InputError
from kdet.evaluation.types import box_areas
from kdet.pipelines.images.pillow_files import FULL_DEPTH, upright_pixels
from kdet.storage.atomic import replacing
from kdet.storage.cache import cache_folder
from kdet.storage.reading import read_bytes

CACHE = "proposals-1"
MIN_SIDE = 0.02  # of the longer side of the picture


class Searching(Protocol):
    """A detector or an export."""

    search_size: int
    max_proposals: int
    bit_depth: int


def padded(proposals: Sequence[np.ndarray], count: int) -> np.ndarray:
    table = np.zeros((len(proposals), count, 4), "float32")
    for row, boxes in zip(table, proposals, strict=True):
        row[: len(boxes)] = boxes
    return table


def search(model: Searching, sources: Sequence[Path | np.ndarray]) -> Iterator[Any]:
    pool = ThreadPoolExecutor(os.cpu_count())  # OpenCV works outside the interpreter's lock
    try:
        yield from pool.map(partial(proposals_of, model), sources)
    finally:
        pool.shutdown(cancel_futures=True)


def proposals_of(model: Searching, source: Path | np.ndarray) -> np.ndarray | None:
    """`None` if the model needs no proposals. Only files are cached: frames would fill the disk."""
    side = model.search_size
    if not side:
        return None
    if isinstance(source, Path):
        boxes = _cached(source, side, model.bit_depth)
    else:
        boxes = _selective_search(upright_pixels(source, model.bit_depth), side)
    return boxes[: model.max_proposals]


def _cached(source: Path, side: int, bit_depth: int) -> np.ndarray:
    settings = b"%d " % side if bit_depth == FULL_DEPTH else b"%d,%d " % (side, bit_depth)
    key = hashlib.sha256(settings + read_bytes(source)).hexdigest()
    file = cache_folder(CACHE) / key[:2] / f"{key[2:]}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(file)
    boxes = _selective_search(upright_pixels(source, bit_depth), side)
    with suppress(OSError), replacing(file) as place:  # a read-only cache only makes it slower
        np.save(place, boxes)
    return boxes


def _selective_search(pixels: np.ndarray, side: int) -> np.ndarray:
    import cv2  # slow to import, and no other model needs it

    if not hasattr(cv2, "ximgproc"):
        raise InputError(
            "another OpenCV package has replaced the one with selective search. Run "
            "`pip install --force-reinstall --no-deps 'opencv-contrib-python-headless<5'`"
        )
    size = np.array(pixels.shape[1::-1])
    seen = np.maximum(np.round(size * side / size.max()), 16).astype(int)
    picture = Image.fromarray(pixels).resize(seen.tolist(), Image.Resampling.BILINEAR)
    finder = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    finder.setBaseImage(np.ascontiguousarray(np.asarray(picture)[..., ::-1]))
    finder.switchToSelectiveSearchFast(side // 10, side // 10)  # k starts at 50 for 500 px
    found = np.unique(finder.process(), axis=0)
    found = found[(found[:, 2:] >= np.minimum(MIN_SIDE * side, seen)).all(axis=1)]
    boxes = np.hstack([found[:, :2], found[:, :2] + found[:, 2:]]) * np.tile(size / seen, 2)
    # The paper orders regions by their rank in the hierarchy times a random number. OpenCV's
    # generator cannot be seeded, so this does the same with the rank by area.
    boxes = boxes[np.argsort(-box_areas(boxes), kind="stable")]
    order = np.arange(len(boxes)) * np.random.default_rng(0).random(len(boxes))
    return boxes[np.argsort(order, kind="stable")].astype("float32")
