"""What a run starts from: made anew, or read back from its folder."""

import hashlib
import logging
import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import keras

from kdet.detectors.base import Detector
from kdet.detectors.multi_scale import sides_for_run
from kdet.errors import InputError
from kdet.factory import load_model
from kdet.pipelines.datasets.dataset import Dataset, image_key
from kdet.pipelines.datasets.demo import write_demo_dataset
from kdet.pipelines.datasets.loading import load_dataset
from kdet.pipelines.feeding.batches import feed_for
from kdet.pipelines.feeding.feed import Feed
from kdet.pipelines.training.cluster import Cluster
from kdet.pipelines.training.model_setup import detector_for
from kdet.pipelines.training.run_folder import RunFolder, save_as
from kdet.pipelines.training.settings import TrainConfig
from kdet.storage.atomic import replacing
from kdet.storage.reading import StrPath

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
) -> Setup | None:
    """The chief's part. It leaves what `join` needs in the folder. A finished run gives `None`."""
    if not folder.config.exists():
        config = TrainConfig.load(file, arguments).for_devices(cluster.replicas)
        config.save(folder.config)
        folder.publish()
        return _new(folder, config, loaded)
    saved = TrainConfig.load(folder.config, {})
    config = saved.resumed(file, arguments, str(folder.location))
    if folder.has_finished():
        if config.data != saved.data:  # its digest is gone, but the model knows its images
            seen = set(load_model(folder.path).trained_on.split())
            if not seen.issuperset(map(image_key, _dataset(folder, config, loaded).split("train"))):
                raise InputError(f"{folder.location}: this run has finished, on another dataset")
        return None
    config = config.for_devices(cluster.replicas)
    if folder.start.exists():
        setup = _saved(folder, config, loaded)
        config.save(folder.config)
        folder.publish()
        return setup
    if folder.has_progress():
        raise InputError(
            f"{folder.location}: has no checkpoint to resume from; "
            "start a new run with its last.keras as --weights"
        )
    return _new(folder, config, loaded)


def join(folder: RunFolder, loaded: Dataset | None) -> Setup | None:
    """The other workers' part."""
    if folder.has_finished():
        return None
    if not folder.start.exists():
        raise InputError(f"{folder.location}: every worker must be able to read the run folder")
    return _saved(folder, TrainConfig.load(folder.config, {}), loaded)


def _new(folder: RunFolder, config: TrainConfig, loaded: Dataset | None) -> Setup:
    if not (loaded or config.data or (folder.path / "data").exists()):
        with tempfile.TemporaryDirectory(dir=folder.path, prefix=".partial-") as scratch:
            write_demo_dataset(Path(scratch, "data")).rename(folder.path / "data")
    dataset = _dataset(folder, config, loaded)
    keras.utils.set_random_seed(config.seed)
    model, choices = detector_for(config, dataset)
    feed = feed_for(dataset, "train", model, config.image_labels)
    assert config.batch_size is not None
    per_epoch = math.ceil(len(feed) / config.batch_size)
    config = config.completed(per_epoch, **choices)
    if config.multi_scale is True:
        assert config.epochs is not None
        steps = config.epochs * per_epoch
        model.multi_scale = sides_for_run(model.multi_scale, max(model.image_size), steps)
    config.save(folder.config)
    with replacing(folder.data_digest) as place:
        place.write_text(_digest(dataset, feed))
    save_as(model, folder.checkpoints, folder.start.name)
    folder.publish()
    return Setup(config, dataset, model, feed)


def _saved(folder: RunFolder, config: TrainConfig, loaded: Dataset | None) -> Setup:
    dataset, model = _dataset(folder, config, loaded), load_model(folder.start)
    feed = feed_for(dataset, "train", model, config.image_labels)
    if _digest(dataset, feed) != folder.data_digest.read_text():
        raise InputError(
            f"{folder.location}: cannot resume, because the images or labels of {dataset.path} "
            "are not those that the run began with"
        )
    return Setup(config, dataset, model, feed)


def _dataset(folder: RunFolder, config: TrainConfig, loaded: Dataset | None) -> Dataset:
    dataset = load_dataset(loaded or config.data or folder.path / "data", val_data=config.val_data)
    log.info("%s", dataset)
    return dataset


def _digest(dataset: Dataset, feed: Feed) -> str:
    """It stays the same when a dataset is moved."""
    digest = hashlib.blake2b(repr(dataset.class_names).encode(errors="replace"), digest_size=16)
    for record in (*feed.records, *dataset.split("val")):
        truth = record.truth
        digest.update(f"{image_key(record)} {record.digest} {record.image_label}".encode())
        for column in (truth.boxes, truth.labels, truth.crowd, truth.difficult):
            digest.update(column.astype("<f4").tobytes())
    return digest.hexdigest()
