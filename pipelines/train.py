"""A whole training run, from settings to a run folder."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from kdet.detectors.base import Detector
from kdet.detectors.regions.rcnn import RCNN
from kdet.factory import load_model
from kdet.pipelines.config import TrainConfig
from kdet.pipelines.demo import write_demo_dataset
from kdet.pipelines.detection import BATCH_SIZE
from kdet.pipelines.evaluate import measure
from kdet.pipelines.fitting import Fitting
from kdet.pipelines.formats import load_dataset
from kdet.pipelines.formats.dataset import Dataset
from kdet.pipelines.images import naming_bad_images
from kdet.pipelines.inputs import batches
from kdet.pipelines.model_setup import detector_for
from kdet.pipelines.predict import stream_predictions
from kdet.pipelines.report import write_report
from kdet.pipelines.run_folder import new_run_folder
from kdet.pipelines.stages import train_alternating, train_rcnn
from kdet.reading import StrPath
from kdet.weights.timm import REPOSITORIES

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
    paths = {"data": loaded.path, "val_data": loaded.val_path} if loaded else {"data": data}
    chosen = TrainConfig.load(config, {"model": model, **paths, **settings})
    with new_run_folder(out, chosen.model) as folder:
        source = loaded or chosen.data or write_demo_dataset(folder / "data")
        dataset = load_dataset(source, val_data=chosen.val_data)
        log.info("%s", dataset)
        keras.utils.set_random_seed(chosen.seed)
        detector, choices = detector_for(chosen, dataset)
        training = batches(
            dataset, "train", detector, chosen.batch_size, chosen.seed, chosen.image_labels
        )
        chosen = chosen.completed(len(training), **choices)
        chosen.save(folder / "config.yaml")
        _fit(Fitting(chosen, dataset, folder), detector, training)

    best = load_model(folder)
    evaluation = measure(best, dataset)
    (folder / "metrics.json").write_text(json.dumps(evaluation.metrics, indent=2) + "\n")
    report = write_report(evaluation, folder, chosen.model, run=folder)
    samples = [record.path for record in dataset.split("val")[:BATCH_SIZE]]
    for prediction in stream_predictions(best, samples):
        prediction.save_picture(folder / "samples")
    if left_out := sum(map(len, dataset.left_out.values())):
        log.warning("%d missing or damaged images were left out; `kdet check` lists them", left_out)
    log.info("Saved %s, %s, and pictures in %s", folder / "best.keras", report, folder / "samples")
    return Run(folder, best, evaluation.metrics)


def _fit(run: Fitting, model: Detector, training: Any) -> None:
    config = run.config
    unavailable = config.weights == "imagenet" and config.backbone not in (None, *REPOSITORIES)
    start = "from scratch" if unavailable else f"weights: {config.weights}"
    if config.backbone:
        start = f"{config.preset}, {config.backbone}, {start}"
    size = "{}x{} px".format(*model.image_size)
    size += " from tiles of {}x{}".format(*model.tile) if model.tile else ""
    log.info("%s (%s), %s, into %s", model.name, start, size, run.folder)
    paths = [record.path for split in ("train", "val") for record in run.dataset.split(split)]
    with naming_bad_images(paths):
        if isinstance(model, RCNN):
            train_rcnn(run, model, training)
        elif config.alternating:
            train_alternating(run, model, training)
        else:
            run.fit(model, training)
