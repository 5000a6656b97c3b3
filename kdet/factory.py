"""Detectors by name, with pretrained backbones, and from files."""

import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from kdet.detectors.base import Detector
from kdet.detectors.catalog import BACKBONES, find_preset
from kdet.errors import InputError
from kdet.losses.multitask import MultiTaskLoss
from kdet.networks.resnet import resnet
from kdet.weights import timm

StrPath = str | os.PathLike[str]


def build_backbone(name: str, weights: StrPath | None = "imagenet") -> keras.Model:
    """A backbone from RGB in 0 to 255 to {"C2", "C3", "C4", "C5"}.

    Args:
        weights: "imagenet", "hf-hub:OWNER/REPOSITORY", the path of a timm safetensors file, or
            `None` for random weights. With pretrained weights, batch norm, the stem and C2 are
            frozen, as in the papers.
    """
    if name not in BACKBONES:
        raise InputError(f"unknown backbone {name!r}; use {', '.join(BACKBONES)}")
    if weights is None:
        return resnet(name)
    if weights == "imagenet":
        path = timm.download(timm.REPOSITORIES[name])
    elif str(weights).startswith("hf-hub:"):
        path = timm.download(str(weights).removeprefix("hf-hub:"))
    elif not (path := Path(weights)).is_file():
        raise InputError(f"{path}: no such weights file")
    backbone = resnet(name, frozen_norm=True, frozen_stages=2)
    timm.load_resnet(backbone, path)
    return backbone


def build(
    model: str,
    class_names: Sequence[str],
    preset: str = "paper",
    backbone: str | keras.Model | None = None,
    weights: StrPath | None = "imagenet",
    **options: Any,
) -> Detector:
    """A new detector from the table that `kdet models` prints.

    Args:
        backbone: A name, or a model that is used as it is. Default: the preset's.
        weights: For a named backbone; see `build_backbone`.
        **options: Constructor arguments that replace the preset's, such as `image_size`, `loss`
            and `augmentation`.
    """
    chosen = find_preset(model, preset)
    if not isinstance(backbone, keras.Model):
        backbone = build_backbone(backbone or chosen.backbone, weights)
    arguments: dict[str, Any] = {
        "name": model,
        "backbone": backbone,
        "image_size": chosen.image_size,
        "loss": MultiTaskLoss(box_loss=chosen.box_loss, box_weight=chosen.box_weight),
    }
    return chosen.detector(class_names=class_names, **arguments | chosen.options | options)


def load_model(model: Detector | StrPath) -> Detector:
    """Open a `.keras` file, or a run folder's best model, uncompiled. A detector passes through."""
    if isinstance(model, Detector):
        return model
    path = Path(model)
    if path.is_dir():
        path /= "best.keras"
    if not path.is_file():
        raise InputError(f"{path}: no such model file")
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise InputError(f"{path}: not a .keras model file, or a damaged one")
    try:
        loaded = keras.saving.load_model(path, compile=False)
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        cause = error.__context__ if isinstance(error.__context__, InputError) else error
        reason = str(cause).splitlines()[0].partition("Full object config")[0]
        raise InputError(f"{path}: cannot load the model: {reason}") from error
    if not isinstance(loaded, Detector):
        raise InputError(f"{path}: a Keras model, but not a kdet detector")
    return loaded
