"""One call of `fit` in a training run, with its optimizer, progress and files."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from kdet.detectors.base import Detector
from kdet.evaluation.callback import MeanAveragePrecision
from kdet.pipelines.config import TrainConfig
from kdet.pipelines.formats.dataset import Dataset
from kdet.pipelines.inputs import batches
from kdet.pipelines.optimizer import make_optimizer
from kdet.pipelines.progress import Progress
from kdet.pipelines.run_folder import KeepBestAndLast, StopOnDivergence

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitting:
    config: TrainConfig  # completed
    dataset: Dataset
    folder: Path

    def fit(self, model: Detector, training: Any, saved_as: Detector | None = None) -> None:
        """Train, validate and keep the best. The files get the settings of `saved_as`, if given."""
        assert self.config.validate_every is not None
        validation = batches(self.dataset, "val", model, self.config.batch_size)
        measure = MeanAveragePrecision(validation, every=self.config.validate_every)
        keep = KeepBestAndLast(saved_as or model, self.folder, self.config.patience)
        self._fit(model, training, "", [measure, Progress(), keep])

    def fit_early_stage(self, model: Detector, training: Any, stage: int) -> None:
        """Train a model that is not yet the run's detector."""
        self._fit(model, training, f"-stage{stage}", [Progress()])

    def _fit(self, model: Detector, training: Any, suffix: str, callbacks: list[Any]) -> None:
        config = self.config
        assert config.epochs is not None
        model.compile(optimizer=make_optimizer(config, config.epochs * len(training)))
        precision = model.dtype_policy.name + " with XLA" * model.jit_compile
        log.info("%d epochs of %d steps, %s", config.epochs, len(training), precision)
        callbacks = [
            *[keras.callbacks.SwapEMAWeights(swap_on_epoch=True)] * config.average_weights,
            StopOnDivergence(),
            *callbacks,
            keras.callbacks.CSVLogger(self.folder / f"history{suffix}.csv"),
            keras.callbacks.TensorBoard(self.folder / "logs" / suffix[1:], write_graph=False),
        ]
        model.fit(training, epochs=config.epochs, callbacks=callbacks, verbose=0)
