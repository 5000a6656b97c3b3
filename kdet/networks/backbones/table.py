"""Backbones by name.

A backbone maps RGB in 0 to 255 to a dict of feature maps. "C<n>" has a stride of 2 ** n.
"""

from collections.abc import Callable
from functools import partial

import keras

from kdet.networks.backbones.alexnet import alexnet
from kdet.networks.backbones.dinov2 import dinov2
from kdet.networks.backbones.imagenet import IMAGENET
from kdet.networks.backbones.mobilenet import MOBILENETS, mobilenet
from kdet.networks.backbones.resnet import RESNETS, resnet
from kdet.networks.backbones.vgg import vgg16

# Each is called as `build(frozen_norm, pixels=...)` and gives a network with random weights.
NETWORKS: dict[str, Callable[..., keras.Model]] = {
    **{name: partial(resnet, name) for name in RESNETS},
    **{name: partial(mobilenet, name) for name in MOBILENETS},
    "dinov2": lambda _, pixels=IMAGENET: dinov2(pixels),
    "vgg16": lambda _, pixels=IMAGENET: vgg16(pixels),
    "alexnet": lambda _, pixels=IMAGENET: alexnet(pixels),
}
