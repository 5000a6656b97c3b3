"""The detector that a run's settings and data call for."""

import logging
import math
from typing import Any

import keras
import numpy as np

from kdet.detectors.base import Detector
from kdet.detectors.catalog import Preset, find_preset, pace_for
from kdet.errors import InputError
from kdet.evaluation.names import pair_names
from kdet.factory import build, inherited_size, open_weights
from kdet.pipelines.datasets.anchor_check import check_anchors
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.formats.image_labels import labelled_images
from kdet.pipelines.datasets.outliers import without_overfull
from kdet.pipelines.feeding.batches import choose_bit_depth, fitted_canvas
from kdet.pipelines.feeding.tile_records import tile_records
from kdet.pipelines.training.crops import crop_for, side_for_crops
from kdet.pipelines.training.settings import TrainConfig
from kdet.weights.scales import amplify_weak_maps, even_out_kernels
from kdet.weights.transfer import keeps_boxes
from kdet.weights.wordtree import read_tree, renamed_by_map

log = logging.getLogger(__name__)


def detector_for(
    config: TrainConfig, dataset: Dataset, anchors: bool = True
) -> tuple[Detector, dict[str, Any]]:
    """The detector, and the settings that were chosen on the way.

    With `anchors`, the model's are checked against the data, and fitted to it if need be.
    """
    preset = find_preset(config.model, config.preset)
    weights = open_weights(
        None if config.weights.lower() == "none" else config.weights, config.model
    )
    start = weights if isinstance(weights, Detector) else None
    size, crop = _sizes(config, preset, dataset, start)
    changes = {"mosaic", "color_jitter", "flip", "scale", "shift"}
    augmenting = config.model_dump(include=changes, exclude_none=True)
    if crop:
        augmenting["crop"] = crop
    model = build(
        config.model,
        preset=config.preset,
        backbone=config.backbone,
        weights=weights,
        box_loss=config.box_loss,
        box_weight=config.box_weight,
        multi_scale=config.multi_scale,
        augmentation=preset.augmentation(**augmenting),
        freeze=config.freeze,
        precision=config.precision,
        image_size=size,
        **_classes(config, dataset, start),
        **config.model_dump(include={"tile"}, exclude_none=True),
    )
    if config.alternating and model.tile:
        raise InputError("`alternating` does not work with tiles")
    if config.bit_depth:
        model.bit_depth = config.bit_depth
    else:
        choose_bit_depth(model, dataset)
    _set_cap(model, config.max_detections, dataset)
    if anchors:
        check_anchors(model, dataset, fit=config.fit_anchors and not keeps_boxes(start, model))
    rate, kernel_rms = pace_for(config.model, config.preset, start)
    if config.optimizer == "adamw":  # the papers' SGD rates go with their checkpoints' own scale
        if start is None:
            amplify_weak_maps(model.network)
        even_out_kernels(model.network, kernel_rms)
    choices: dict[str, Any] = {
        "base_rate": rate,
        "image_size": tuple(model.image_size),
        "crop": crop,
        "seen": math.prod(min((crop or side) / side, 1) for side in model.image_size),
        "tile": model.tile,
        "multi_scale": bool(model.multi_scale),
    }
    if not isinstance(weights, keras.Model):
        choices["backbone"] = preset.backbone
    if start is None:
        choices |= {"box_loss": preset.box_loss, "box_weight": preset.box_weight}
    return model, choices


def _sizes(
    config: TrainConfig, preset: Preset, dataset: Dataset, start: Detector | None
) -> tuple[Any, int]:
    """The image size, and the side of the training crops or 0."""
    size, crop, multiple = config.image_size, config.crop, preset.detector.size_multiple
    stretched = preset.options.get("resize") == "stretch"
    if config.tile and size == config.tile and np.any(np.mod(size, multiple)):
        raise InputError(f"--tile must be a multiple of {multiple}, unless --image-size is given")
    if crop and (crop % multiple or stretched):
        raise InputError(f"crop must be a multiple of {multiple}, and is not for SSD or YOLO v1")
    least = preset.crop
    if start is not None:
        least = max((getattr(layer, "crop", 0) for layer in start.augmentation), default=0)
    if not least or config.multi_scale or config.tile:
        crop = crop or 0
    if (size := size or inherited_size(config.weights, start)) is None:
        size = preset.image_size
        if least and crop != 0:
            size = side_for_crops(dataset, size, crop or least)
        if not stretched:
            size = fitted_canvas(dataset.split("train"), size, multiple)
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
