"""Measuring a run's averaged weights, and keeping its best and last model."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import tensorflow as tf
from keras import ops

from kdet.detectors.base import Detector
from kdet.evaluation.callback import MeanAveragePrecision
from kdet.pipelines.training.loop.background import Background
from kdet.pipelines.training.loop.checkpoint import check_finite
from kdet.pipelines.training.run_folder import RunFolder, save_as
from kdet.storage.atomic import replacing


class _GaveUpError(Exception): ...


class Validation:
    """It works on copies with the settings of `saved_as`, one on the device and one on the host.

    So training goes on while the second is saved, and the files hold no optimizer state, which
    would make them four times as large.
    """

    def __init__(
        self, saved_as: Detector, batches: Iterable[Any], folder: RunFolder, background: Background
    ) -> None:
        self.copy = saved_as.rebuilt()
        with tf.device("CPU"):
            self.on_host = saved_as.rebuilt()
        self.batches, self.folder, self.background = batches, folder, background
        self.saving: Future[None] | None = None

    def measure(self, model: Detector, give_up: Callable[[], bool]) -> dict[str, float]:
        """Figures for the history's row, or none if `give_up` turns true."""
        self.copy.jit_compile = model.jit_compile
        twins = dict(zip(map(id, model.weights), self.copy.weights, strict=True))
        for weight in model.weights:
            twins[id(weight)].assign(weight.value)
        model.optimizer.finalize_variable_values([twins[id(w)] for w in model.trainable_weights])
        for twin in twins.values():  # JAX shares the step's buffers, and predicting frees them
            twin.assign(ops.copy(twin.value))

        def batches() -> Iterator[Any]:
            for batch in self.batches:
                if give_up():
                    raise _GaveUpError
                yield batch

        try:
            return MeanAveragePrecision(batches()).measure(self.copy)
        except _GaveUpError:
            return {}

    def save(self, step: int, score: float, is_best: bool) -> None:
        """The weights that were measured last. `is_best` is by the run's history."""
        weights, folder = self.copy.get_weights(), self.folder

        def save() -> None:
            check_finite(weights, step)
            # A run that was killed may have saved a better model after its last checkpoint.
            kept = float(folder.best_score.read_text()) if folder.best_score.exists() else 0.0
            names = ["last.keras", "best.keras"] if is_best and score >= kept else ["last.keras"]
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
    scores = [row["val_AP"] for row in history if "val_AP" in row]
    return len(scores) - 1 - scores.index(max(scores)) if max(scores) else 0
