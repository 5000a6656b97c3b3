"""A whole training run, from settings to a run folder."""

import json
import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from kdet.backend.gpu import device_name, gpu_names, set_up_devices
from kdet.backend.nvidia import unusable_card
from kdet.detectors.base import Detector
from kdet.evaluation.threshold import steady_threshold
from kdet.factory import load_model
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.loading import Data, request_for
from kdet.pipelines.feeding.feed import Feed, naming_resized_images
from kdet.pipelines.images.decoding import naming_bad_images
from kdet.pipelines.inference.predict import stream_predictions
from kdet.pipelines.scoring.evaluate import measure
from kdet.pipelines.scoring.report import Evaluation, write_report
from kdet.pipelines.scoring.samples import showing_every_class
from kdet.pipelines.training.cluster import Cluster
from kdet.pipelines.training.given_models import split_off_models
from kdet.pipelines.training.loop.fitting import Fitting, naming_lack_of_memory
from kdet.pipelines.training.run_data import with_present_val
from kdet.pipelines.training.run_folder import RunFolder, choose_location, claimed, opened, save_as
from kdet.pipelines.training.run_setup import Setup, begin, join, opened_or_remedy, save_settings
from kdet.pipelines.training.settings import TrainConfig, given_settings, model_name
from kdet.pipelines.training.stages import RECIPES
from kdet.storage.atomic import replacing
from kdet.storage.reading import StrPath

log = logging.getLogger(__name__)

SAMPLES = 8


@dataclass(frozen=True)
class Run:
    folder: Path | str  # the text of a remote one
    model: Detector  # the best one
    metrics: dict[str, Any]  # of that model, on the validation split


def train(
    model: str | keras.Model | None = None,
    data: Data | None = None,
    out: StrPath | None = None,
    config: StrPath | None = None,
    resume: bool = False,
    strategy: tf.distribute.Strategy | None = None,
    began: float | None = None,
    **settings: Any,
) -> Run:
    """What `kdet train` does. `settings` are those of a config file, and win over `config`.

    `model` is a name or a built detector, which keeps all that was chosen for it. `backbone` may
    be a Keras model, and `weights` a detector. The run trains a copy, and leaves these as they are.

    Without `data` it trains on the built-in dataset. With `resume` it goes on with the run in
    `out`, if there is one. `strategy` replaces the default one, which has all the GPUs.
    `minutes` count from now, or from `began`, which is a `time.monotonic()`.
    """
    began = time.monotonic() if began is None else began
    set_up_devices()
    cluster = Cluster(strategy)
    loaded = data if isinstance(data, Dataset) else None
    paths = {} if data is None else request_for(data).settings()
    given, arguments = split_off_models(config, {"model": model, **paths, **settings})
    name = arguments.get("model")
    if not resume:  # now, so that a mistake leaves no folder
        chosen = TrainConfig.load(config, arguments)
        name = chosen.model
        arguments |= {"model": name, "preset": chosen.preset}
    elif out is None:
        name = model_name(given_settings(config, arguments))
    with cluster.naming_lost_workers(), ExitStack() as stack:
        with cluster.led_by_chief() as shared:
            if cluster.is_chief:
                folder = stack.enter_context(claimed(choose_location(out, name, resume), resume))
                setup = begin(folder, config, arguments, loaded, cluster, given)
                shared["location"] = str(folder.location)
        if not cluster.is_chief:
            folder = stack.enter_context(opened(shared["location"]))
            setup = join(folder, loaded)
        if setup is not None:
            stack.enter_context(naming_lack_of_memory(setup.config, setup.model))
            run = Fitting(setup.config, setup.dataset, folder, cluster, began)
            _fit(run, setup.model, setup.feed)
        cluster.wait()  # the others are done with the checkpoints
        with cluster.led_by_chief() as shared:
            if cluster.is_chief:
                best = _finish(folder, setup, began)
                shared["metrics"] = json.loads(folder.metrics.read_text())
        if not cluster.is_chief:
            best = load_model(folder.location)
        return Run(folder.location, best, shared["metrics"])


def _fit(run: Fitting, model: Detector, training: Feed) -> None:
    config = run.config
    start = "from scratch" if config.is_from_scratch() else f"weights: {config.weights}"
    if config.backbone:
        start = f"{config.preset}, {config.backbone}, {start}"
    size = "{}x{} px".format(*model.image_size)
    if model.tile:
        size += " from tiles of {}x{}".format(*model.tile)
    run.say(f"{model.name} ({start}), {size}, into {run.folder.location}")
    run.say(f"Training on {device_name()}, with the {keras.backend.backend()} backend")
    if not gpu_names():
        if reason := unusable_card():
            run.say(reason)
        elif config.preset == "paper" and config.backbone:
            log.info("No GPU was found. On a CPU, --preset small trains many times faster")
    paths = [record.path for split in ("train", "val") for record in run.dataset.split(split)]
    with naming_bad_images(paths), naming_resized_images():
        RECIPES[config.recipe()](run, model, training)


def _finish(folder: RunFolder, setup: Setup | None, began: float) -> Detector:
    """Evaluate the best model, unless the run had finished before, and drop the checkpoints."""
    best = opened_or_remedy(folder.path / "best.keras", "copy last.keras over it, or train anew")
    if setup is None:
        log.info("%s: this run has finished", folder.location)
    else:
        dataset = with_present_val(setup.dataset)
        save_settings(folder, setup.config, dataset)
        evaluation = measure(best, dataset, "val", batch_size=SAMPLES)  # one shape to compile
        _store_threshold(folder, best, evaluation)
        folder.clear("report.html", "samples")  # an earlier attempt may have left them
        write_report(evaluation, folder.path, setup.config.model, run=folder.path)
        samples = [record.path for record in showing_every_class(dataset.split("val"), SAMPLES)]
        for prediction in stream_predictions(best, samples, batch_size=SAMPLES):
            prediction.save_picture(folder.path / "samples")
        folder.note_time(time.monotonic() - began, device_name())
        with replacing(folder.metrics) as place:
            place.write_text(json.dumps(evaluation.metrics, indent=2) + "\n")
        if left_out := sum(map(len, dataset.left_out.values())):
            log.warning(
                "%d missing or damaged images were left out; `kdet check` lists them", left_out
            )
        log.info("Saved best.keras, report.html and pictures in samples/ in %s", folder.location)
    folder.finish()
    return best


def _store_threshold(folder: RunFolder, best: Detector, evaluation: Evaluation) -> None:
    """In both models and in the figures."""
    analysis = evaluation.analysis()
    score = steady_threshold(analysis.curve, analysis.objects.sum(), best.score_threshold)
    if score is None:
        return
    evaluation.metrics["score"] = score
    for name, model in (
        ("last.keras", load_model(folder.path / "last.keras")),
        ("best.keras", best),
    ):
        model.report_threshold = score
        save_as(model, folder.path, name)
