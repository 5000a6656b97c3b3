"""A network that started from timm's Darknet-53, in layers that both Darknet and OpenCV have."""

from collections.abc import Sequence

import keras
import numpy as np

from kdet.networks.backbones.imagenet import PixelStatistics
from kdet.networks.conv_norm import EPSILON, ConvNorm
from kdet.networks.darknet.graph import layer_name
from kdet.networks.darknet.sections import Section, Sections

Values = dict[str, np.ndarray]  # a layer's weights by name, with their axes in Keras's order

STANDARDIZER = "standardizer"


def rewritten(
    sections: Sequence[Section], network: keras.Model
) -> tuple[Sections, dict[str, Values]]:
    """Return sections that give the same outputs, and the weights that change, by layer name.

    A network that has neither "pixels" nor the activation "relie" stays as it is.
    """
    net, changed = Sections(), {}
    if "pixels" in sections[0]:
        # Folded into the next convolution, this would make its padding black instead of the mean.
        net.conv(3, 1, batch_normalize=0, activation="linear", name=STANDARDIZER)
        changed[STANDARDIZER] = _standardizer(PixelStatistics(*sections[0]["pixels"]))
    places: list[int] = []  # where each section's output now is
    for index, original in enumerate(sections):
        section = {**original, "name": layer_name(index, original)}
        if "from" in section:
            section["from"] = places[section["from"]]
        if "layers" in section:
            section["layers"] = [places[source] for source in section["layers"]]
        net.append(section)
        if section.get("activation") == "relie":
            # OpenCV lacks this slope of 0.01, so "leaky" is applied twice. The second time is in a
            # shortcut that adds the convolution to itself, so the weights are halved.
            section.update(activation="leaky", batch_normalize=0)
            changed[section["name"]] = _halved(network.get_layer(section["name"]))
            net.shortcut(len(net) - 1, "leaky")
        places.append(len(net) - 1)
    return net, changed


def _standardizer(pixels: PixelStatistics) -> Values:
    """A 1x1 convolution of RGB in 0 to 1."""
    mean, std = np.array(pixels)
    return {"kernel": np.diag(255 / std)[None, None], "bias": -mean / std}


def _halved(layer: ConvNorm) -> Values:
    """Half the layer's weights, with batch norm folded in, since runtimes differ in its epsilon.

    That difference would show in pretrained weights, where some variances are nearly zero.
    """
    scale = layer.gamma.numpy() / np.sqrt(layer.moving_variance.numpy() + EPSILON)
    bias = layer.beta.numpy() - layer.moving_mean.numpy() * scale
    return {"kernel": layer.kernel.numpy() * scale / 2, "bias": bias / 2}
