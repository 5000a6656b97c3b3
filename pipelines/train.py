"""A whole training run, from settings to a run folder."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from kdet.augment import Augmentation, ColorJitter, FlipScaleCrop
from kdet.detectors.base import Detector
from kdet.detectors.catalog import find_preset
from kdet.evaluation.callback import MeanAveragePrecision
from kdet.factory import build, load_model
from kdet.losses import MultiTaskLoss
from kdet.pipelines.config import TrainConfig
from kdet.pipelines.demo import write_demo_dataset
from kdet.pipelines.evaluate import evaluate
from kdet.pipelines.files import StrPath
from kdet.pipelines.formats import load_dataset
from kdet.pipelines.formats.dataset import Dataset
from kdet.pipelines.images import naming_bad_images
from kdet.pipelines.inputs import batches, fitted_canvas
from kdet.pipelines.optimizer import make_optimizer
from kdet.pipelines.predict import BATCH_SIZE, stream_predictions
from kdet.pipelines.progress import Progress
from kdet.pipelines.run_folder import KeepBestAndLast, new_run_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    folder: Path
    model: Detector  # the best one
    metrics: dict[str, Any]  # of that model, on the validation split


def train(
    model: str | None = None,
    data: Dataset | StrPath | None = None,
    out: StrPath | None = None,
    config: StrPath | None = None,
    **settings: Any,
) -> Run:
    """What `kdet train` does. `settings` are those of a config file, and win over `config`.

    Without `data` it trains on the built-in dataset.
    """
    loaded = data if isinstance(data, Dataset) else None
    chosen = TrainConfig.load(
        config, {"model": model, "data": loaded.path if loaded else data, **settings}
    )
    with new_run_folder(out, chosen.model) as folder:
        dataset = load_dataset(loaded or chosen.data or write_demo_dataset(folder / "data"))
        log.info("%s", dataset)
        preset = find_preset(chosen.model, chosen.preset)
        records = dataset.split("train")
        canvas = fitted_canvas(records, preset.image_size, preset.detector.size_multiple)
        chosen = chosen.completed(len(records), canvas)

        keras.utils.set_random_seed(chosen.seed)
        detector = _build(chosen, dataset)
        chosen.save(folder / "config.yaml")
        _fit(detector, chosen, dataset, folder)

    best = load_model(folder)
    metrics = evaluate(best, dataset)
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    samples = [record.path for record in dataset.split("val")[:BATCH_SIZE]]
    for prediction in stream_predictions(best, samples):
        prediction.save_picture(folder / "samples")
    log.info("Saved %s, and pictures in %s", folder / "best.keras", folder / "samples")
    return Run(folder, best, metrics)


def _build(config: TrainConfig, dataset: Dataset) -> Detector:
    assert config.box_loss is not None and config.box_weight is not None
    augmentation: list[Augmentation] = [ColorJitter()] if config.color_jitter else []
    augmentation.append(FlipScaleCrop(config.flip, config.scale, config.shift))
    return build(
        config.model,
        dataset.class_names,
        config.preset,
        config.backbone,
        weights=None if config.weights.lower() == "none" else config.weights,
        image_size=config.image_size,
        loss=MultiTaskLoss(box_loss=config.box_loss, box_weight=config.box_weight),
        augmentation=augmentation,
        precision=config.precision,
    )


def _fit(model: Detector, config: TrainConfig, dataset: Dataset, folder: Path) -> None:
    assert config.epochs is not None and config.validate_every is not None
    training = batches(dataset, "train", model, config.batch_size, config.seed)
    validation = batches(dataset, "val", model, config.batch_size)
    model.compile(optimizer=make_optimizer(config, config.epochs * len(training)))
    log.info(
        "%s (%s, %s, weights: %s), %dx%d px, %d epochs of %d steps, %s%s, into %s",
        *(config.model, config.preset, config.backbone, config.weights, *model.image_size),
        *(config.epochs, len(training), model.dtype_policy.name, " with XLA" * model.jit_compile),
        folder,
    )
    callbacks = [
        MeanAveragePrecision(validation, every=config.validate_every),
        Progress(),
        KeepBestAndLast(model, folder, config.patience),
        keras.callbacks.CSVLogger(folder / "history.csv"),
        keras.callbacks.TensorBoard(folder / "logs", write_graph=False),
    ]
    if config.average_weights:
        callbacks.insert(0, keras.callbacks.SwapEMAWeights(swap_on_epoch=True))
    with naming_bad_images(r.path for split in ("train", "val") for r in dataset.split(split)):
        model.fit(training, epochs=config.epochs, callbacks=callbacks, verbose=0)
