"""The input scaling of `keras.applications`, as layers that can be saved and exported."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from kdet.errors import InputError
from kdet.networks.fixed_layers import ReverseChannels
from kdet.ops.types import Tensor

Preprocess = Callable[[np.ndarray], Any]

# From the start of a network's name to its module. Networks of the last four scale their input.
FAMILIES = {
    "densenet": "densenet",
    "inception_resnet_v2": "inception_resnet_v2",
    "inception_v3": "inception_v3",
    "mobilenet_": "mobilenet",
    "mobilenetv2": "mobilenet_v2",
    "nasnet": "nasnet",
    **{f"resnet{depth}v2": "resnet_v2" for depth in (50, 101, 152)},
    "resnet": "resnet",
    "vgg16": "vgg16",
    "vgg19": "vgg19",
    "xception": "xception",
    "convnext": "convnext",
    "efficientnetv2": "efficientnet_v2",
    "efficientnet": "efficientnet",
    "mobilenetv3": "mobilenet_v3",
}
_SCALING_ITSELF = ("convnext", "efficientnet_v2", "efficientnet", "mobilenet_v3")


def family_preprocess(network: keras.Model) -> Preprocess:
    """The `preprocess_input` that goes with a network's name."""
    name = network.name.lower()
    family = next((module for start, module in FAMILIES.items() if name.startswith(start)), None)
    if family is None:
        raise InputError(
            f"{network.name}: its name is of no family in keras.applications, so give its input "
            "scaling as `preprocess`, such as keras.applications.resnet.preprocess_input"
        )
    scalers = (layers.Rescaling, layers.Normalization)
    if family in _SCALING_ITSELF and not any(isinstance(x, scalers) for x in network.layers[:3]):
        raise InputError(
            f"{network.name}: make it with include_preprocessing=True, or give `preprocess`"
        )
    return getattr(keras.applications, family).preprocess_input


def preprocessed(images: Tensor, preprocess: Preprocess) -> Tensor:
    """Layers that do what `preprocess` does to some trial pixels."""
    trial = np.random.default_rng(0).uniform(0, 255, (1, 4, 4, 3)).astype("float32")
    trial[0, 0, :2] = [[0], [255]]
    wanted = np.asarray(preprocess(trial.copy()), "float64")  # Keras's work in place
    if wanted.shape == trial.shape:
        offset, scale = wanted[0, 0, 0], (wanted[0, 0, 1] - wanted[0, 0, 0]) / 255
        for is_reversed, pixels in ((False, trial), (True, trial[..., ::-1])):
            if np.allclose(pixels * scale + offset, wanted, atol=1e-4 * np.abs(wanted).max()):
                x = ReverseChannels(name="to_bgr")(images) if is_reversed else images
                if np.array_equal(pixels, wanted):
                    return x
                return layers.Rescaling(scale.tolist(), offset.tolist(), name="input_scaling")(x)
    raise InputError("`preprocess` may only scale and shift each channel, and turn RGB into BGR")
