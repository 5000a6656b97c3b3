"""Backbones as sections. Each gives its layers, and the index of the last one at each stride."""

from collections.abc import Callable
from functools import partial

import keras

from kdet.errors import InputError
from kdet.networks.backbones.imagenet import PixelStatistics
from kdet.networks.backbones.resnet import RESNETS, blocks
from kdet.networks.backbones.stages import features_of
from kdet.networks.darknet.graph import darknet_graph
from kdet.networks.darknet.sections import FEATURES, Sections

Backbone = tuple[Sections, dict[int, int]]

DARKNET53_BLOCKS = (1, 2, 8, 8, 4)  # residual blocks in each stage


def _extraction() -> Backbone:
    """The 20 convolutions that YOLO v1 pretrains. The paper has no batch norm."""
    net = Sections()
    conv = partial(net.conv, batch_normalize=0)
    conv(64, 7, 2)
    net.pool()
    conv(192, 3)
    taps = {}
    for stride, pairs in ((8, [128, 256]), (16, [256] * 4 + [512]), (32, [512] * 2)):
        net.pool()
        for width in pairs:
            conv(width, 1)
            taps[stride] = conv(2 * width, 3)
    return net, taps


def _darknet19() -> Backbone:
    net, taps = Sections(), {}
    for stage, pairs in enumerate((0, 0, 1, 1, 2, 2)):
        if stage:
            net.pool()
        width = 32 * 2**stage
        net.conv(width, 3)
        for _ in range(pairs):
            net.conv(width // 2, 1)
            net.conv(width, 3)
        taps[2**stage] = len(net) - 1
    return net, taps


def _darknet53() -> Backbone:
    net, taps = Sections(), {}
    net.conv(32, 3)
    for stage, units in enumerate(DARKNET53_BLOCKS, start=1):
        width = 32 * 2**stage
        last = net.conv(width, 3, 2)
        for _ in range(units):
            net.conv(width // 2, 1)
            net.conv(width, 3)
            last = net.shortcut(last)
        taps[2**stage] = last
    return net, taps


def timm_darknet53(pixels: PixelStatistics) -> Backbone:
    """Darknet-53 as timm's weights need it, with batch norm and the first two stages frozen."""
    net, taps = _darknet53()
    for index, section in enumerate(net):
        if section["type"] == "convolutional":
            section.update(activation="relie", frozen_norm=True, trainable=index > taps[4])
    net[0]["pixels"] = [list(pixels.mean), list(pixels.std)]
    return net, taps


def _darknet_tiny() -> Backbone:
    net, taps = Sections(), {}
    for stage in range(6):
        taps[2**stage] = net.conv(16 * 2**stage, 3)
        net.pool(2, 2 if stage < 5 else 1)
    taps[32] = net.conv(1024, 3)
    return net, taps


def _resnet(name: str) -> Backbone:
    """A ResNet in sections, so that Darknet can run it."""
    net, taps = Sections(), {}
    net.conv(64, 7, 2, activation="relu", name="conv1")
    last = net.pool(3, 2)
    for block in blocks(name):
        for number, (layer, shape) in enumerate(block.branch.items(), start=1):
            activation = "relu" if number < len(block.branch) else "linear"
            branch = net.conv(*shape, activation=activation, name=layer)
        for layer, (filters, _, stride) in block.shortcut.items():
            net.route(last)
            if stride > 1:  # Darknet's own 1x1 convolution gets a stride wrong
                net.pool(1, stride)
            net.conv(filters, 1, activation="linear", name=layer)
            last = branch
        last = taps[2 ** (block.stage + 1)] = net.shortcut(last, "relu")
    return net, taps


def keras_backbone(backbone: keras.Model) -> Backbone:
    """Any other backbone, which Darknet cannot run."""
    maps = features_of(backbone, keras.Input((None, None, 3)), ("C3", "C4", "C5"))
    net = Sections(
        {"type": FEATURES, "level": n, "channels": maps[f"C{n}"].shape[-1]} for n in (3, 4, 5)
    )
    net[0] |= {"name": backbone.name, "backbone": backbone.to_json()}
    return net, {8: 0, 16: 1, 32: 2}


DARKNETS: dict[str, Callable[[], Backbone]] = {
    "extraction": _extraction,
    "darknet19": _darknet19,
    "darknet53": _darknet53,
    "darknet-tiny": _darknet_tiny,
}
BACKBONES = DARKNETS | {name: partial(_resnet, name) for name in RESNETS}


def darknet_classifier(name: str, classes: int = 1000) -> keras.Model:
    """A plain Keras classifier with random weights, from RGB in 0 to 255 to probabilities.

    It takes images of any size from 32 px, and can be passed to `kdet.build` as `backbone`.
    """
    if name not in DARKNETS:
        raise InputError(f"unknown classifier {name!r}; use {', '.join(DARKNETS)}")
    images = keras.Input((None, None, 3), name="images")
    features = darknet_graph(images, DARKNETS[name]()[0])[-1]
    # The papers' 1x1 convolution and the mean commute, and this order is cheaper.
    pooled = keras.layers.GlobalAveragePooling2D()(features)
    scores = keras.layers.Dense(classes, "softmax", name="scores", dtype="float32")(pooled)
    return keras.Model(images, scores, name=name)
