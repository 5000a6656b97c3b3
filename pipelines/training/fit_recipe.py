"""The recipe of `kdet train`, for Keras's `fit`."""

import logging
from typing import Any

import tensorflow as tf

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.evaluation.callback import is_due
from kdet.ops.types import images_of
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.loading import Data, load_dataset, request_for
from kdet.pipelines.feeding.batches import batches
from kdet.pipelines.training.given_models import settings_of
from kdet.pipelines.training.loop.averaging import AveragedWeights
from kdet.pipelines.training.loop.steps import compile_for
from kdet.pipelines.training.model_setup import AUGMENTING, adapt, scheduled, set_pace
from kdet.pipelines.training.settings import TrainConfig, given_settings
from kdet.storage.reading import StrPath

log = logging.getLogger(__name__)

_ONLY_FOR_RUNS = ("minutes", "accumulate", "alternating", "patience", "checkpoint_minutes")
_ONLY_FOR_DATASETS = (
    *("images", "classes", "image_labels", "image_size", "bit_depth", "fit_anchors", "crop"),
    *AUGMENTING,
)


def prepare_fit(
    model: Detector,
    data: Data | tf.data.Dataset,
    config: StrPath | None = None,
    steps_per_epoch: int | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Set `model` up as `kdet train` would, and give arguments: `model.fit(**prepare_fit(...))`.

    It compiles the model with a run's optimizer and schedule. What `kdet.build` was left to choose
    is fitted to the data: the image size, crops and anchors. The result has "x", "epochs",
    "validation_data", "validation_freq" and "callbacks", a list to append your own to.

    Args:
        data: A dataset or its path. Or your own `tf.data.Dataset` of batches `(x, y)`, with
            another as `val_data`. The model's image size, augmentation and anchors then stay.
        steps_per_epoch: For your own batches, if they do not know their number or never end.
        **settings: Those of `kdet.train`, such as `epochs`. They win over the `config` file.
    """
    if not isinstance(model, Detector):
        raise InputError("prepare_fit takes a detector, such as kdet.build gives")
    if isinstance(data, tf.data.Dataset):
        chosen, arguments = _for_batches(model, data, config, steps_per_epoch, settings)
    elif steps_per_epoch is None:
        chosen, arguments = _for_dataset(model, data, config, settings)
    else:
        raise InputError("`steps_per_epoch` is for your own batches; give `epochs` or `steps`")
    epochs, every = chosen.epochs, chosen.validate_every
    assert epochs and every
    compile_for(model, chosen, epochs * (steps_per_epoch or len(arguments["x"])))
    return arguments | {
        "epochs": epochs,
        "validation_freq": [n + 1 for n in range(epochs) if is_due(n, every, epochs)],
        "callbacks": [AveragedWeights(arguments["x"])] if chosen.average_weights else [],
    }


def _for_dataset(
    model: Detector, data: Data, file: StrPath | None, settings: dict[str, Any]
) -> tuple[TrainConfig, dict[str, Any]]:
    config = _config(model, file, request_for(data).settings() | settings)
    options = config.model_dump(include={"val_data", "images", "classes"})
    source = data if isinstance(data, Dataset) else config.data
    assert source is not None and config.batch_size
    dataset = load_dataset(source, **options)
    completed, feed = scheduled(config, model, dataset, adapt(model, config, dataset))
    return completed, {
        "x": feed.shuffled(config.batch_size, config.seed),
        "validation_data": batches(dataset, "val", model, config.batch_size),
    }


def _for_batches(
    model: Detector,
    training: tf.data.Dataset,
    file: StrPath | None,
    steps_per_epoch: int | None,
    settings: dict[str, Any],
) -> tuple[TrainConfig, dict[str, Any]]:
    validation = settings.pop("val_data", None)
    if not isinstance(validation, tf.data.Dataset | tuple | None):
        raise InputError("with your own batches, `val_data` must be batches too")
    if unusable := [key for key in _ONLY_FOR_DATASETS if settings.get(key) is not None]:
        raise InputError(f"`{unusable[0]}` is for a dataset that kdet reads, not your own batches")
    steps = int(training.cardinality()) if steps_per_epoch is None else steps_per_epoch
    if steps <= 0:
        raise InputError("the number of batches is not known, or 0; give `steps_per_epoch`")
    first = next(training.take(1).as_numpy_iterator(), None)
    if not isinstance(first, tuple) or len(first) != 2 or images_of(first[0]).ndim != 4:
        raise InputError("your own data must be batches (x, y), with images [B, H, W, 3]")
    own = {"data": "your own batches", "batch_size": len(images_of(first[0]))}
    config = _config(model, file, settings | own)
    if config.freeze is not None:
        model.freeze_stages(config.freeze)
    if config.max_detections:
        model.keep_up_to(config.max_detections)
    origin = model.untrained_origin()
    pace = set_pace(model, config, origin.start if origin else model)
    arguments = {"x": training, "validation_data": validation, "steps_per_epoch": steps_per_epoch}
    return config.completed(steps, **pace), arguments


def _config(model: Detector, file: StrPath | None, arguments: dict[str, Any]) -> TrainConfig:
    asked = given_settings(file, arguments)
    for key in _ONLY_FOR_RUNS:
        if key in asked and asked[key] != TrainConfig.model_fields[key].default:
            raise InputError(f"`{key}` needs kdet.train, which also takes a built detector")
    config = TrainConfig.load(file, arguments | settings_of(model, file, arguments))
    if config.recipe() == "linear heads":
        log.info("After fit, call kdet.fit_linear_heads, as `kdet train` does")
    return config.for_devices(1)
