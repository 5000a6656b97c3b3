"""An export's accuracy, latency and size beside those of its model."""

import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.images.pillow_files import upright_pixels
from kdet.pipelines.inference.opening import Model, open_model
from kdet.pipelines.inference.predict import predict
from kdet.pipelines.scoring.evaluate import measure

if TYPE_CHECKING:
    from kdet.detectors.base import Detector

log = logging.getLogger(__name__)

TIMED_CALLS = 9
USUAL_LOSS = 0.015  # of AP, at most


class Figures(NamedTuple):
    ap: float | None
    milliseconds: float  # of `kdet.predict` on one array, on this machine
    size: int  # bytes. For the model, those of its float32 weights


def compared(model: "Detector", version: Path, dataset: Dataset) -> tuple[Figures, Figures]:
    """For the model and for its export in the folder `version`, on the same validation images."""
    ours = measure(model, dataset)
    pixels, export = upright_pixels(ours.records[0].path, model.bit_depth), open_model(version)
    with _unlogged():  # it would say the same of the data again
        theirs = measure(export, ours.dataset, ours.split)
        times = [_milliseconds(opened, pixels) for opened in (model, export)]
    before, after = ours.metrics["AP"], theirs.metrics["AP"]
    if before is not None and before - after > USUAL_LOSS:
        log.warning("The export loses %.3f of AP, which is more than usual", before - after)
    size = sum(file.stat().st_size for file in version.rglob("*") if file.is_file())
    weights_size = 4 * model.network.count_params()
    return Figures(before, times[0], weights_size), Figures(after, times[1], size)


def _milliseconds(model: Model, pixels: np.ndarray) -> float:
    """The median, which leaves out the first call's compilation."""
    times = []
    for _ in range(TIMED_CALLS):
        start = time.perf_counter()
        predict(model, pixels)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


@contextmanager
def _unlogged() -> Iterator[None]:
    logger = logging.getLogger("kdet")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
