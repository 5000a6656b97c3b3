"""ResNet (He et al., 2016), with the stride on the 3x3 convolution as in timm and torchvision."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import keras
from keras import layers

from kdet.networks.backbones.imagenet import IMAGENET, PixelStatistics, standardized
from kdet.networks.conv_norm import ConvNorm

# name: (blocks in each stage, bottleneck blocks)
RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
}


class Block(NamedTuple):
    """A residual block. Layers carry PyTorch's names, with "-" in place of "."."""

    stage: int  # from 1
    branch: dict[str, tuple[int, int, int]]  # the filters, size and stride of each convolution
    shortcut: dict[str, tuple[int, int, int]]  # the same, and empty if it adds its input as it is


def blocks(name: str) -> Iterator[Block]:
    """The one description of the network, for this module and for Darknet's sections."""
    (depths, bottleneck), channels = RESNETS[name], 64
    for stage, depth in enumerate(depths, start=1):
        for index in range(depth):
            width, stride = 32 * 2**stage, 2 if stage > 1 and index == 0 else 1
            plan = [(width, 3, stride), (width, 3, 1)]
            if bottleneck:
                plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            prefix, filters = f"layer{stage}-{index}", plan[-1][0]
            branch = {f"{prefix}-conv{n}": shape for n, shape in enumerate(plan, start=1)}
            projection = {f"{prefix}-downsample-0": (filters, 1, stride)}
            yield Block(stage, branch, projection if filters != channels else {})
            channels = filters


def resnet(name: str, frozen_norm: bool = False, pixels: PixelStatistics = IMAGENET) -> keras.Model:
    conv = partial(ConvNorm, frozen_norm=frozen_norm)
    images = keras.Input((None, None, 3), name="images")
    x = layers.ReLU()(conv(64, 7, 2, name="conv1")(standardized(images, pixels)))
    features = {"C1": x}
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))  # after ReLU, 0 is a safe padding
    for block in blocks(name):
        branch = x
        for number, (layer, shape) in enumerate(block.branch.items()):
            branch = conv(*shape, name=layer)(layers.ReLU()(branch) if number else branch)
        for layer, shape in block.shortcut.items():
            x = conv(*shape, name=layer)(x)
        x = features[f"C{block.stage + 1}"] = layers.ReLU()(layers.Add()([x, branch]))
    return keras.Model(images, features, name=name)
