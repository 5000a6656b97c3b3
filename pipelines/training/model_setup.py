"""The detector that a run's settings and data call for."""

import logging
import math
from typing import Any

import keras
import numpy as np

from kdet.augment.base import Augmentation
from kdet.detectors.base import Detector
from kdet.detectors.catalog import Preset, pace_for, preset_for
from kdet.detectors.multi_scale import sides_for_run
from kdet.errors import InputError
from kdet.evaluation.names import pair_names
from kdet.factory import build, inherited_size, open_weights
from kdet.networks.backbones.applications import PREFIX
from kdet.pipelines.datasets.anchor_check import check_anchors
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.formats.image_labels import labelled_images
from kdet.pipelines.datasets.outliers import without_overfull
from kdet.pipelines.feeding.batches import choose_bit_depth, feed_for, fitted_canvas
from kdet.pipelines.feeding.feed import Feed
from kdet.pipelines.feeding.tile_records import tile_records
from kdet.pipelines.training.crops import MULTIPLE, crop_for, side_for_crops
from kdet.pipelines.training.settings import TrainConfig
from kdet.weights.scales import amplify_weak_maps, even_out_kernels
from kdet.weights.transfer import keeps_boxes
from kdet.weights.wordtree import read_tree, renamed_by_map

log = logging.getLogger(__name__)

AUGMENTING = ("mosaic", "color_jitter", "flip", "scale", "shift")


def detector_for(
    config: TrainConfig, dataset: Dataset, anchors: bool = True, given: keras.Model | None = None
) -> tuple[Detector, dict[str, Any]]:
    """The detector, and the settings that were chosen on the way.

    With `anchors`, the model's are checked against the data, and fitted to it if need be.
    `given` is a backbone or a detector to start from, in place of the weights in `config`.
    """
    named = None if config.weights.lower() == "none" else config.weights
    weights = open_weights(named, config.model) if given is None else given
    start = weights if isinstance(weights, Detector) else None
    preset = preset_for(config.model, config.preset, start)
    size, crop = _sizes(config, preset, dataset, start)
    model = build(
        config.model,
        preset=config.preset,
        backbone=config.backbone if given is None else None,
        weights=weights,
        box_loss=config.box_loss,
        box_weight=config.box_weight,
        multi_scale=config.multi_scale,
        augmentation=_augmentation(config, preset, crop),
        freeze=config.freeze,
        precision=config.precision,
        image_size=size,
        **_classes(config, dataset, start),
        **config.model_dump(include={"tile"}, exclude_none=True),
    )
    choices = _fit_to_data(model, config, dataset, start, anchors) | _size_choices(model, crop)
    if not isinstance(weights, keras.Model):
        choices["backbone"] = preset.backbone
    if start is None:
        choices |= {"box_loss": preset.box_loss, "box_weight": preset.box_weight}
    return model, choices


def adapt(model: Detector, config: TrainConfig, dataset: Dataset) -> dict[str, Any]:
    """Change a built detector as `detector_for` would a new one, and give the settings chosen.

    What its user has chosen stays. One that has been trained counts as given as weights.
    """
    origin = model.untrained_origin()
    start, left_open = (origin.start, set(origin.left_open)) if origin else (model, set())
    preset, crop = preset_for(config.model, config.preset, start), crop_of(model)
    if left_open & {"image_size", "augmentation"}:
        size, crop = _sizes(config, preset, dataset, start)
        if "image_size" in left_open:
            model.resize_to(size)
        if "augmentation" in left_open:
            model.augmentation = _augmentation(config, preset, crop)
    if config.freeze is not None:
        model.freeze_stages(config.freeze)
    return _fit_to_data(model, config, dataset, start, anchors=True) | _size_choices(model, crop)


def scheduled(
    config: TrainConfig, model: Detector, dataset: Dataset, choices: dict[str, Any]
) -> tuple[TrainConfig, Feed]:
    """The completed settings, and the training images that their schedule counts."""
    feed = feed_for(dataset, "train", model, config.image_labels)
    assert config.batch_size is not None
    per_epoch = math.ceil(len(feed) / config.batch_size)
    config = config.completed(per_epoch, **choices)
    if config.multi_scale is True:
        assert config.epochs is not None
        steps = 0 if config.minutes else config.epochs * per_epoch
        model.multi_scale = sides_for_run(model.multi_scale, max(model.image_size), steps)
    return config, feed


def crop_of(model: Detector) -> int:
    return max((getattr(layer, "crop", 0) for layer in model.augmentation), default=0)


def _augmentation(config: TrainConfig, preset: Preset, crop: int) -> list[Augmentation]:
    augmenting = config.model_dump(include=set(AUGMENTING), exclude_none=True)
    if crop:
        augmenting["crop"] = crop
    return preset.augmentation(**augmenting)


def _fit_to_data(
    model: Detector, config: TrainConfig, dataset: Dataset, start: Detector | None, anchors: bool
) -> dict[str, Any]:
    if config.alternating and model.tile:
        raise InputError("`alternating` does not work with tiles")
    if config.bit_depth:
        model.bit_depth = config.bit_depth
    else:
        choose_bit_depth(model, dataset)
    _set_cap(model, config.max_detections, dataset)
    if anchors:
        check_anchors(model, dataset, fit=config.fit_anchors and not keeps_boxes(start, model))
    return set_pace(model, config, start)


def set_pace(model: Detector, config: TrainConfig, start: Detector | None) -> dict[str, Any]:
    """The optimizer and its rate at batch 8. The model's weights get the scales that suit it."""
    # No preset's rate was tuned on Keras's networks, so they get the careful one of fine-tuning.
    names = (model.backbone_name, *(layer.name for layer in model.network.layers))
    is_foreign = any(name.startswith(PREFIX) for name in names)
    pace = pace_for(config.model, config.preset, model if is_foreign else start)
    if config.optimizer != "sgd":  # the papers' SGD rates go with their checkpoints' own scale
        if start is None:
            amplify_weak_maps(model.network)
        even_out_kernels(model.network, pace.kernel_rms)
    return {"base_rate": pace.learning_rate, "optimizer": pace.optimizer}


def _size_choices(model: Detector, crop: int) -> dict[str, Any]:
    return {
        "image_size": tuple(model.image_size),
        "crop": crop,
        "seen": math.prod(min((crop or side) / side, 1) for side in model.image_size),
        "tile": model.tile,
        "multi_scale": bool(model.multi_scale),
    }


def _sizes(
    config: TrainConfig, preset: Preset, dataset: Dataset, start: Detector | None
) -> tuple[Any, int]:
    """The image size, and the side of the training crops or 0."""
    size, crop, multiple = config.image_size, config.crop, preset.detector.size_multiple
    is_fixed = preset.options.get("resize") == "stretch"
    if config.tile and size == config.tile and np.any(np.mod(size, multiple)):
        raise InputError(f"--tile must be a multiple of {multiple}, unless --image-size is given")
    if crop and crop % multiple:
        raise InputError(f"crop must be a multiple of {multiple}")
    if crop and is_fixed:
        raise InputError("crop is not for a network of one size, as in YOLO v1 or the paper's SSD")
    least = preset.crop if start is None else crop_of(start)
    if not least or config.multi_scale or config.tile or config.alternating:
        crop = crop or 0
    if (size := size or inherited_size(config.weights, start)) is None:
        size = preset.image_size
        if least and crop != 0:
            size = side_for_crops(dataset, size, crop or least)
        if not is_fixed:
            size = fitted_canvas(dataset.split("train"), size, MULTIPLE if least else multiple)
    return size, crop_for(dataset, size, least) if crop is None else crop


def _set_cap(model: Detector, cap: int | None, dataset: Dataset) -> None:
    """By default, leave room for half as many again as the fullest usual image or tile has."""
    if cap is None:
        every = dataset.split("train") + dataset.split("val")
        records = without_overfull(every)
        if odd := len(every) - len(records):
            log.info("Images far fuller than the rest, which do not set any size or cap: %d", odd)
        records = tile_records(records, model.tile) if model.tile else records
        if (most := max(len(record.truth.labels) for record in records)) <= model.max_detections:
            return
        cap = 100 * math.ceil(1.5 * most / 100)
        log.info("Up to %d objects are in view, so the model keeps %d detections", most, cap)
    model.keep_up_to(cap)


def _classes(config: TrainConfig, dataset: Dataset, start: Detector | None) -> dict[str, Any]:
    """`class_names`, and `parents` where there is a tree."""
    folders = labelled_images(config.image_labels).values() if config.image_labels else ()
    names = list(dict.fromkeys([*dataset.class_names, *folders]))
    if config.tree:
        tree = read_tree(config.tree)
        if config.tree_map:
            tree = renamed_by_map(tree, config.tree_map, dataset.class_names)
        for name, index in zip(names, pair_names(names, tree.names), strict=True):
            if index < 0:
                raise InputError(f"{config.tree}: has no node for the class {name!r}")
        return {"class_names": tree.names, "parents": tree.parents}
    if start is not None and start.parents and min(pair_names(names, start.class_names)) >= 0:
        return {"class_names": list(start.class_names)}  # its tree already has every class
    return {"class_names": names}
