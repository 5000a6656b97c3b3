"""What a run starts from: made anew, or read back from its folder."""

import logging
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import keras

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.factory import load_model
from kdet.pipelines.datasets.dataset import Dataset, image_key
from kdet.pipelines.datasets.demo import write_demo_dataset
from kdet.pipelines.datasets.joining.request import path_texts
from kdet.pipelines.datasets.loading import load_dataset
from kdet.pipelines.feeding.batches import feed_for
from kdet.pipelines.feeding.feed import Feed
from kdet.pipelines.training.cluster import Cluster
from kdet.pipelines.training.given_models import Given, copy_of
from kdet.pipelines.training.model_setup import adapt, detector_for, scheduled
from kdet.pipelines.training.recovery import mend_models_and_checkpoints, mend_settings
from kdet.pipelines.training.run_data import (
    check_training_images,
    content_digest,
    note_images,
    split_as_noted,
)
from kdet.pipelines.training.run_folder import RunFolder, save_as
from kdet.pipelines.training.settings import TrainConfig
from kdet.storage.reading import StrPath
from kdet.storage.remote import is_remote

log = logging.getLogger(__name__)


class Setup(NamedTuple):
    config: TrainConfig  # completed
    dataset: Dataset
    model: Detector  # with its starting weights
    feed: Feed


def begin(
    folder: RunFolder,
    file: StrPath | None,
    arguments: dict[str, Any],
    loaded: Dataset | None,
    cluster: Cluster,
    given: Given,
) -> Setup | None:
    """The chief's part. It leaves what `join` needs in the folder. A finished run gives `None`."""
    if folder.start.exists():
        mend_settings(folder)
    if not folder.config.exists():
        config = TrainConfig.load(file, arguments).for_devices(cluster.replicas)
        if config.minutes and cluster.workers > 1:
            raise InputError("`minutes` is for one machine; give --epochs")
        config.save(folder.config)
        folder.publish()
        return _new(folder, config, loaded, given)
    saved = TrainConfig.load(folder.config, {})
    config = saved.resumed(file, arguments, str(folder.location))
    if folder.has_finished():
        _check_finished(folder, saved, config, loaded)
        return None
    config = config.for_devices(cluster.replicas)
    if folder.start.exists():
        setup = _saved(folder, config, loaded)
        mend_models_and_checkpoints(folder, config)
        save_settings(folder, config, setup.dataset)
        folder.publish()
        return setup
    if folder.has_progress():
        raise InputError(
            f"{folder.location}: has no checkpoint to resume from; "
            "start a new run with its last.keras as --weights"
        )
    return _new(folder, config, loaded, given)


def join(folder: RunFolder, loaded: Dataset | None) -> Setup | None:
    """The other workers' part."""
    if folder.has_finished():
        return None
    if not folder.start.exists():
        raise InputError(f"{folder.location}: every worker must be able to read the run folder")
    return _saved(folder, TrainConfig.load(folder.config, {}), loaded)


def _new(folder: RunFolder, config: TrainConfig, loaded: Dataset | None, given: Given) -> Setup:
    if config.from_python and given.detector is None and given.weights is None:
        raise InputError(
            "these settings are of a run whose model was made in Python; "
            "give that model to kdet.train again"
        )
    if not (loaded or config.data or (folder.path / "data").exists()):
        with tempfile.TemporaryDirectory(dir=folder.path, prefix=".partial-") as scratch:
            write_demo_dataset(Path(scratch, "data")).rename(folder.path / "data")
    dataset = _dataset(folder, config, loaded)
    keras.utils.set_random_seed(config.seed)
    if given.detector is None:
        weights = None if given.weights is None else copy_of(given.weights)
        model, choices = detector_for(config, dataset, given=weights)
    else:
        model = copy_of(given.detector)
        choices = adapt(model, config, dataset)
        model = copy_of(model)  # Keras keeps replaced layers' variables, and a resume would not
    config, feed = scheduled(config, model, dataset, choices)
    save_settings(folder, config, dataset)
    note_images(folder, dataset, feed)
    save_as(model, folder.checkpoints, folder.start.name)
    folder.publish()
    return Setup(config, dataset, model, feed)


def save_settings(folder: RunFolder, config: TrainConfig, dataset: Dataset) -> None:
    config = config.model_copy(update={"data_digest": content_digest(dataset)})
    config.save(folder.config)
    config.save(folder.config_copy)


def _saved(folder: RunFolder, config: TrainConfig, loaded: Dataset | None) -> Setup:
    dataset = split_as_noted(folder, _dataset(folder, config, loaded))
    model = opened_or_remedy(folder.start, "start a new run with last.keras as --weights")
    feed = feed_for(dataset, "train", model, config.image_labels)
    check_training_images(folder, dataset, feed)
    return Setup(config, dataset, model, feed)


def opened_or_remedy(file: Path, remedy: str) -> Detector:
    try:
        return load_model(file)
    except InputError as error:
        raise InputError(f"{error}; {remedy}") from error


def _check_finished(
    folder: RunFolder, saved: TrainConfig, config: TrainConfig, loaded: Dataset | None
) -> None:
    """A finished run's figures hold only for its own data. That data may be gone by now."""
    is_given = (config.data, config.val_data) != (saved.data, saved.val_data)
    paths = path_texts(config.data or folder.path / "data")
    if not is_given and not all(is_remote(path) or Path(path).exists() for path in paths):
        return
    if saved.data_digest is not None:
        is_same = content_digest(_dataset(folder, config, loaded)) == saved.data_digest
    elif is_given:  # an older run has no digest, but its model knows its images
        records = _dataset(folder, config, loaded).with_name_split().split("train")
        is_same = set(load_model(folder.path).trained_on.split()).issuperset(
            map(image_key, records)
        )
    else:
        return
    if not is_same:
        raise InputError(
            f"{folder.location}: this run has finished, on other images or labels. To train on "
            "these, start a new run, with this one's best.keras as --weights if you like"
        )


def _dataset(folder: RunFolder, config: TrainConfig, loaded: Dataset | None) -> Dataset:
    options = config.model_dump(include={"val_data", "images", "classes"})
    dataset = load_dataset(loaded or config.data or folder.path / "data", **options)
    log.info("%s", dataset)
    return dataset
