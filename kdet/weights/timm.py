"""ImageNet weights from timm's safetensors files."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
import keras
import numpy as np
import safetensors
import safetensors.numpy

from kdet.errors import InputError
from kdet.networks.backbones.imagenet import IMAGENET, PixelStatistics
from kdet.networks.conv_norm import ConvNorm
from kdet.networks.darknet.backbones import DARKNET53_BLOCKS
from kdet.storage.reading import read_text, reading
from kdet.weights.dinov2 import load_dinov2
from kdet.weights.tensors import Tensors

log = logging.getLogger(__name__)

# Every backbone that has pretrained weights. All of these take ImageNet's mean and std.
REPOSITORIES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet34": "timm/resnet34.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet101": "timm/resnet101.a1_in1k",
    "mobilenetv3": "timm/mobilenetv3_large_100.ra_in1k",
    "mobilenetv3-small": "timm/mobilenetv3_small_100.lamb_in1k",
    "dinov2": "timm/vit_small_patch14_dinov2.lvd142m",
    "vgg16": "timm/vgg16.tv_in1k",
    "darknet53": "timm/darknet53.c2ns_in1k",
}
# The commits that kdet was tested with. Other repositories are read at their main branch.
REVISIONS = {
    REPOSITORIES["resnet18"]: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    REPOSITORIES["resnet34"]: "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    REPOSITORIES["resnet50"]: "767268603ca0cb0bfe326fa87277f19c419566ef",
    REPOSITORIES["mobilenetv3"]: "96f46a1c52932f27492dff66c72378eb99b443a7",
    REPOSITORIES["mobilenetv3-small"]: "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
    REPOSITORIES["dinov2"]: "4610ca143709d58a633b6397a74412c2c3842454",
    REPOSITORIES["vgg16"]: "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}
FILE_NAME = "model.safetensors"
CONFIG_NAME = "config.json"


def download(repository: str) -> Path:
    """The weights of a Hugging Face repository, from the hub's cache if they are there."""
    revision = REVISIONS.get(repository)
    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, FILE_NAME, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(repository, FILE_NAME, revision=revision))
    except Exception as error:  # the hub and its HTTP client share no base class
        raise InputError(
            f"could not fetch {repository} from the Hugging Face hub ({type(error).__name__}). "
            f"Download https://huggingface.co/{repository}/resolve/main/{FILE_NAME} and pass it "
            "as --weights FILE, or train from scratch with --weights none "
            "(in Python, weights=FILE or weights=None)"
        ) from error


def download_config(repository: str, weights: Path) -> None:
    """Put the repository's config beside its `weights` in the hub's cache, if it can be had."""
    if weights.with_name(CONFIG_NAME).is_file():
        return
    commit = weights.parent.name  # the cache has a folder for each
    try:
        # The cache also remembers that a file does not exist.
        if huggingface_hub.try_to_load_from_cache(repository, CONFIG_NAME, revision=commit) is None:
            huggingface_hub.hf_hub_download(repository, CONFIG_NAME, revision=commit)
            return
        reason = "it has none"
    except Exception as error:  # as in `download`
        reason = type(error).__name__
    message = "Could not fetch the %s of %s (%s), so its weights get ImageNet's mean and std"
    log.warning(message, CONFIG_NAME, repository, reason)


def pixel_statistics(weights: Path) -> PixelStatistics:
    """The mean and std in timm's config beside `weights`. Without one, ImageNet's."""
    if not (path := weights.with_name(CONFIG_NAME)).is_file():
        return IMAGENET
    with reading(path, "timm config"):
        config = json.loads(read_text(path))
        if not isinstance(config, dict):
            return IMAGENET
        config = config.get("pretrained_cfg", config)  # older files have no such level
        if "mean" not in config and "std" not in config:
            return IMAGENET
        mean, std = (255 * np.array(config[key], float) for key in ("mean", "std"))
        if not (mean.shape == std.shape == (3,) and np.isfinite([mean, std]).all()):
            raise ValueError("mean and std must be three numbers each")
        if std.min() <= 0:
            raise ValueError("std must be positive")
    if np.allclose([mean, std], IMAGENET):
        return IMAGENET
    log.info("The weights take mean %s and std %s, from %s", config["mean"], config["std"], path)
    return PixelStatistics(mean.tolist(), std.tolist())


def load_backbone(backbone: keras.Model, path: Path) -> None:
    """Every tensor but the classifier's must fit."""
    tensors = _read(path, backbone.name)
    if backbone.name == "dinov2":
        load_dinov2(backbone, tensors)
    else:
        tensors.load_backbone(backbone)
    tensors.finish(unused=r"^(fc|head|pre_logits|conv_head|classifier)\.")


def load_darknet53(layers: Sequence[ConvNorm], path: Path) -> None:
    """`layers` are the backbone's convolutions, in order."""
    names = ["stem.conv1"]
    for stage, blocks in enumerate(DARKNET53_BLOCKS):
        names.append(f"stages.{stage}.conv_down")
        for block in range(blocks):
            names += [f"stages.{stage}.blocks.{block}.conv{number}" for number in (1, 2)]
    tensors = _read(path, "darknet53")
    for layer, name in zip(layers, names, strict=True):
        tensors.load_conv_norm(layer, f"{name}.conv", f"{name}.bn")
    tensors.finish(unused=r"^head\.")


def load_vgg_dense(network: keras.Model, path: Path) -> None:
    """Start an R-CNN's head, or SSD's conv6 and conv7, from VGG16's fc6 and fc7 if they fit."""
    layers = {layer.name: layer for layer in network.layers}
    if "head" in layers:
        first, second = layers["head"].get_layer("fc6"), layers["head"].get_layer("fc7")
        unit_step, position_step = 1, 1
        fits = tuple(first.kernel.shape) == (7 * 7 * 512, 4096)
    else:
        first, second = layers.get("conv6"), layers.get("conv7")
        unit_step, position_step = 4, 3  # SSD keeps every fourth unit, and every third position
        fits = first is not None and first.filters == 1024
    if not fits:
        return
    tensors = _read(path, "vgg16")
    if "pre_logits.fc1.weight" not in tensors.left:
        return
    fc6 = tensors.take("pre_logits.fc1.weight", (7, 7, 512, 4096))[..., ::unit_step]
    fc7 = tensors.take("pre_logits.fc2.weight", (1, 1, 4096, 4096))[..., ::unit_step, ::unit_step]
    for n, layer, kernel in ((1, first, fc6[::position_step, ::position_step]), (2, second, fc7)):
        bias = tensors.take(f"pre_logits.fc{n}.bias", (4096,))[::unit_step]
        layer.set_weights([kernel.reshape(layer.kernel.shape), bias])


def _read(path: Path, name: str) -> Tensors:
    try:
        return Tensors(safetensors.numpy.load_file(path), f"{path}: not weights for {name}")
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: not a readable safetensors file: {error}") from error
