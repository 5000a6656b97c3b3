"""Backbones with the weights that a user asked for, and new detectors on them."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kdet.detectors.base import Detector
from kdet.detectors.catalog import Preset
from kdet.detectors.yolo.base import Yolo
from kdet.errors import InputError
from kdet.networks.backbones.imagenet import IMAGENET, PixelStatistics, statistics_of
from kdet.networks.backbones.resnet import RESNETS
from kdet.networks.backbones.stages import freeze_stages
from kdet.networks.backbones.table import NETWORKS
from kdet.networks.conv_norm import ConvNorm
from kdet.networks.darknet.backbones import (
    BACKBONES,
    DARKNETS,
    Backbone,
    keras_backbone,
    timm_darknet53,
)
from kdet.networks.darknet.graph import layer_name
from kdet.storage.reading import StrPath
from kdet.weights import timm
from kdet.weights.darknet_binary import WeightsFile

log = logging.getLogger(__name__)

HUB_PREFIX = "hf-hub:"
_FROM_SCRATCH = (
    "kdet has no pretrained %s to fetch, so this model trains from scratch. To start better, %s"
)


def build_backbone(name: str, weights: StrPath | None = "imagenet") -> keras.Model:
    """A model from RGB in 0 to 255 to the maps "C1" to "C5", of strides 2 to 32.

    Args:
        weights: "imagenet", "hf-hub:OWNER/REPOSITORY", the path of a timm safetensors file, or
            `None` for random weights. With pretrained weights, batch norm and the layers up to C2
            (in VGG16, C1) are frozen, as in the papers. The input is standardised by the mean
            and std in the repository's config.json, or in one beside the file, or else ImageNet's.
    """
    if name not in NETWORKS:
        raise InputError(f"unknown backbone {name!r}; use {', '.join(NETWORKS)}")
    if (path := weights_file(name, weights)) is None:
        if weights is not None:
            log.warning(_FROM_SCRATCH, name, "use --backbone vgg16 or resnet18")
        return NETWORKS[name](False)
    backbone = NETWORKS[name](True, pixels=_pixel_statistics(weights, path))
    freeze_stages(backbone, 1 if name == "vgg16" else 2)
    timm.load_backbone(backbone, path)
    return backbone


def new_detector(
    preset: Preset,
    class_names: Sequence[str],
    backbone: str | keras.Model | None,
    weights: StrPath | keras.Model | None,
    arguments: dict[str, Any],
) -> Detector:
    if isinstance(weights, keras.Model):
        backbone, weights = weights, None
    backbone = preset.backbone if backbone is None else backbone
    if preset.design is not None:
        start, side = YoloBackbone(backbone, weights), int(np.max(arguments["image_size"]))
        sections = preset.design(start.sections(), len(class_names), side)
        yolo: Any = preset.detector(class_names=class_names, sections=sections, **arguments)
        yolo.initialize_heads()
        start.load_into(yolo)
        return yolo
    network = build_backbone(backbone, weights) if isinstance(backbone, str) else backbone
    detector = preset.detector(class_names=class_names, backbone=network, **arguments)
    file = weights_file("vgg16", weights) if backbone == "vgg16" else None
    if file is not None:
        timm.load_vgg_dense(detector.network, file)
    return detector


def weights_file(name: str, weights: StrPath | None) -> Path | None:
    if weights is None or (weights == "imagenet" and name not in timm.REPOSITORIES):
        return None
    if weights == "imagenet":
        return timm.download(timm.REPOSITORIES[name])
    if str(weights).startswith(HUB_PREFIX):
        return timm.download(str(weights).removeprefix(HUB_PREFIX))
    if not (path := Path(weights)).is_file():
        raise InputError(f"{path}: no such weights file")
    return path


def _pixel_statistics(weights: StrPath | None, file: Path) -> PixelStatistics:
    if weights == "imagenet":
        return IMAGENET
    if str(weights).startswith(HUB_PREFIX):
        timm.download_config(str(weights).removeprefix(HUB_PREFIX), file)
    return timm.pixel_statistics(file)


def _is_from_timm(weights: StrPath | None) -> bool:
    text = str(weights)
    return weights == "imagenet" or text.startswith(HUB_PREFIX) or text.endswith(".safetensors")


class YoloBackbone:
    """A backbone's sections, and the weights to put in them once the network is built."""

    def __init__(self, backbone: str | keras.Model, weights: StrPath | None) -> None:
        self.source = backbone if isinstance(backbone, keras.Model) else None
        self.name = backbone if isinstance(backbone, str) else backbone.name
        self.darknet_file: Path | None = None
        self.timm_file: Path | None = None  # of Darknet-53
        self.pixels = IMAGENET  # for `timm_file`
        if self.source is not None or (weights is None and self.name in BACKBONES):
            return
        names = NETWORKS | DARKNETS
        if self.name not in names:
            raise InputError(f"unknown backbone {self.name!r}; use {', '.join(names)}")
        if self.name in NETWORKS:
            if re.search(r"\.(weights|conv\.\d+)$", str(weights)):
                raise InputError(
                    f"{weights}: the backbone is {self.name}; a Darknet file needs "
                    "--preset paper or a Darknet --backbone"
                )
            self.source = build_backbone(self.name, weights)
        elif self.name == "darknet53" and _is_from_timm(weights):
            self.timm_file = weights_file(self.name, weights)
            assert self.timm_file is not None
            self.pixels = _pixel_statistics(weights, self.timm_file)
        elif weights == "imagenet":
            advice = (
                "give --weights a partial Darknet file of it, a classifier or "
                "an imported detector, or use --backbone darknet53 or resnet50"
            )
            log.warning(_FROM_SCRATCH, self.name, advice)
        elif _is_from_timm(weights):
            raise InputError(
                f"{weights}: {self.name} takes Darknet files, not timm's weights; "
                "for those, use --backbone darknet53 or the backbone that they are of"
            )
        elif weights is not None:
            self.darknet_file = Path(weights)

    def sections(self) -> Backbone:
        if self.name not in BACKBONES:
            return keras_backbone(self.source)
        if self.timm_file is not None:
            return timm_darknet53(self.pixels)
        sections, taps = BACKBONES[self.name]()
        given = self._source_layers()
        for index, section in enumerate(sections):
            layer = given.get(layer_name(index, section))
            if layer is not None:
                section["trainable"] = layer.trainable
                section["frozen_norm"] = isinstance(layer, ConvNorm) and layer.frozen_norm
        return sections, taps

    def load_into(self, model: Yolo) -> None:
        if self.darknet_file is not None:
            _load_leading_layers(model, self.darknet_file)
        elif self.timm_file is not None:
            layers = [model.network.get_layer(name) for name in self._convolution_names()]
            timm.load_darknet53(layers, self.timm_file)
        elif self.source is not None:
            self._copy(self.source, model.network)

    def _copy(self, source: keras.Model, network: keras.Model) -> None:
        if self.name not in BACKBONES:
            network.get_layer(self.name).set_weights(source.get_weights())
            return
        given = self._source_layers()
        for name in self._convolution_names():
            if name not in given:
                raise InputError(f"this {self.name} is not kdet's: it has no layer {name}")
            network.get_layer(name).set_weights(given[name].get_weights())
        if self.name in RESNETS:
            _fold_normalization(network.get_layer("conv1"), statistics_of(source))

    def _convolution_names(self) -> list[str]:
        numbered = enumerate(BACKBONES[self.name]()[0])
        return [layer_name(n, part) for n, part in numbered if part["type"] == "convolutional"]

    def _source_layers(self) -> dict[str, keras.layers.Layer]:
        return {} if self.source is None else {layer.name: layer for layer in self.source.layers}


def _load_leading_layers(model: Yolo, file: Path) -> None:
    try:
        stored = WeightsFile(file, model.sections, model.image_size, partial=True)
    except InputError as error:
        raise InputError(
            f"{error}. --weights takes the leading layers of this network; "
            "convert another whole model with `kdet import darknet`"
        ) from error
    # Without their cfg and names, a head's anchors and classes are unknown.
    stored.load_into(model.network, skip=list(model.output_layers().values()))
    last = stored.arrays[-1].section
    log.info("Loaded layers 0 to %d from %s; output layers are new", last, file)


def _fold_normalization(stem: keras.layers.Layer, pixels: PixelStatistics) -> None:
    """Make a ResNet's first layer take RGB in 0 to 1, as Darknet gives it.

    That is exact except at the border, where the padding is now black rather than the mean.
    """
    kernel = stem.kernel.numpy() / np.array(pixels.std, "float32")[:, None]
    stem.moving_mean.assign_add(np.einsum("hwio,i->o", kernel, np.array(pixels.mean, "float32")))
    stem.kernel.assign(255 * kernel)
