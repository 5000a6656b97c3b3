"""Measuring a run's averaged weights, and keeping its best and last model."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import tensorflow as tf

from kdet.detectors.base import Detector
from kdet.evaluation.callback import MeanAveragePrecision, deciding_score
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.feeding.batches import batches
from kdet.pipelines.feeding.feed import Feed
from kdet.pipelines.inference.runner import detect
from kdet.pipelines.training.loop.averaging import NORM_BATCHES, take_average
from kdet.pipelines.training.loop.background import Background
from kdet.pipelines.training.loop.centring import means_of, uncentre
from kdet.pipelines.training.loop.checkpoint import check_finite
from kdet.pipelines.training.loop.norms import NormStatistics
from kdet.pipelines.training.run_folder import RunFolder, save_as
from kdet.storage.atomic import replacing


class _GaveUpError(Exception): ...


class ValidationData(NamedTuple):
    dataset: Dataset
    training: Feed
    batch_size: int
    seed: int


class Validation:
    """It works on copies with the settings of `saved_as`, one on the device and one on the host.

    So training goes on while the second is saved, and the files hold no optimizer state, which
    would make them four times as large.
    """

    def __init__(
        self,
        model: Detector,
        saved_as: Detector,
        data: ValidationData,
        folder: RunFolder,
        background: Background,
    ) -> None:
        self.model, self.copy = model, saved_as.rebuilt()
        self.copy.jit_compile = model.jit_compile
        with tf.device("CPU"):
            self.on_host = saved_as.rebuilt()
        self.data, self.folder, self.background = data, folder, background
        self.batches = batches(data.dataset, "val", model, data.batch_size)
        self.norms = NormStatistics(model, self.copy)
        self.norm_seconds = 0.0  # of the latest validation
        self.saving: Future[None] | None = None

    def measure(self, give_up: Callable[[], bool]) -> dict[str, float]:
        """Figures for the history's row, or none if `give_up` turns true."""

        def watched[T](items: Iterable[T]) -> Iterator[T]:
            for item in items:
                if give_up():
                    raise _GaveUpError
                yield item

        take_average(self.model, self.copy)
        uncentre(self.copy, means_of(self.model))
        data, copy = self.data, self.copy
        try:
            if self.norms.statistics and self.is_averaged:
                began = time.perf_counter()
                some = data.training.shuffled(data.batch_size, data.seed).take(NORM_BATCHES)
                self.norms.measure(watched(some.as_numpy_iterator()))
                self.norm_seconds = time.perf_counter() - began
            metric = MeanAveragePrecision(watched(self.batches))
            if not copy.tile:
                return metric.measure(copy)
            # The batches hold only the tiles worth training on, and users see whole pictures.
            records = data.dataset.relabelled(data.dataset.split("val"), copy.class_names)
            paths = watched(record.path for record in records)
            found = list(detect(copy, paths, copy.score_threshold, data.batch_size))
            return metric.figures(copy, [record.truth for record in records], found)
        except _GaveUpError:
            return {}

    @property
    def is_averaged(self) -> bool:
        optimizer: Any = self.model.optimizer
        return getattr(optimizer, "inner_optimizer", optimizer).use_ema  # within a loss scale

    def save(self, step: int, score: float, is_best: bool) -> None:
        """The weights that were measured last. `is_best` is by the run's history."""
        weights, folder = self.copy.get_weights(), self.folder

        def save() -> None:
            check_finite(weights, step)
            # A run that was killed may have saved a better model after its last checkpoint.
            kept = float(folder.best_score.read_text()) if folder.best_score.exists() else score
            names = ["last.keras"]
            is_first = not (folder.path / "best.keras").exists()
            if is_first or score > kept or (score == kept and is_best):
                names.append("best.keras")
            with tf.device("CPU"):
                self.on_host.set_weights(weights)
                save_as(self.on_host, folder.path, *names)
            if "best.keras" in names:
                with replacing(folder.best_score) as place:
                    place.write_text(str(score))

        if self.saving is not None:
            self.saving.result()  # so that weights do not pile up before a slow disk
        self.saving = self.background.submit(save)


def since_best(history: list[dict[str, float]]) -> int:
    """Validations. Until something is detected, later is better and there is no plateau."""
    scores = [deciding_score(row) for row in history if "val_AP" in row]
    return len(scores) - 1 - scores.index(max(scores)) if max(scores) else 0
