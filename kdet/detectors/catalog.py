"""The one table from model names to classes and presets."""

from dataclasses import dataclass, field
from typing import Any

from kdet.detectors.base import Detector
from kdet.detectors.retinanet import RetinaNet
from kdet.errors import InputError
from kdet.networks.resnet import RESNETS

BACKBONES = tuple(RESNETS)


@dataclass(frozen=True)
class Preset:
    detector: type[Detector]
    summary: str
    backbone: str
    image_size: int
    box_loss: str
    box_weight: float
    learning_rate: float  # for fine-tuning with AdamW at batch 8
    options: dict[str, Any] = field(default_factory=dict)


MODELS: dict[str, dict[str, Preset]] = {
    "retinanet": {
        "paper": Preset(
            RetinaNet,
            summary="256-wide pyramid, four-layer towers",
            backbone="resnet50",
            image_size=640,
            box_loss="smooth_l1",
            box_weight=1.0,
            learning_rate=2e-4,
        ),
        "small": Preset(
            RetinaNet,
            summary="64-wide pyramid, two-layer towers",
            backbone="resnet18",
            image_size=320,
            box_loss="giou",
            box_weight=1.0,
            learning_rate=5e-4,
            options={"width": 64, "depth": 2, "anchor_size": 16.0},
        ),
    },
}


def find_preset(model: str, preset: str) -> Preset:
    if model not in MODELS:
        raise InputError(f"unknown model {model!r}; use {', '.join(MODELS)}")
    if preset not in MODELS[model]:
        raise InputError(f"unknown preset {preset!r}; use {', '.join(MODELS[model])}")
    return MODELS[model][preset]
