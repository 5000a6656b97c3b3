"""Centring the inputs of the convolutions whose norms are frozen, while a run trains them.

An input's mean is mostly larger than its spread. So a small change of a kernel shifts the mean of
its output a long way, and a frozen norm does not shift it back. A centred layer does, at the cost
of a pass over its kernel. It starts as the same function, and saved models are never centred.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from kdet.detectors.base import Detector
from kdet.networks.backbones.layer_graph import layers_of
from kdet.networks.conv_norm import ConvNorm
from kdet.pipelines.feeding.feed import Feed

IMAGES = 8  # from which the means are measured

Means = Sequence[Sequence[float]]  # for each of `_layers`; empty for one that is not centred


def centre(model: Detector, training: Feed) -> list[list[float]]:
    """Measure the means and centre the model. Every worker of a run takes the same images."""
    found: dict[int, list[np.ndarray]] = defaultdict(list)

    def noting(layer: ConvNorm, inputs: Any, training: bool = False) -> Any:
        means = ops.mean(ops.cast(inputs, "float32"), axis=(0, 1, 2))
        found[id(layer)].append(ops.convert_to_numpy(means))
        return ConvNorm.call(layer, inputs, training)

    learning = [layer for layer in _layers(model.network) if layer.trainable]
    if not learning or model.search_size:  # R-CNN runs its backbone inside a compiled loop
        return []
    some = training.shard(0, max(len(training.files) // IMAGES, 1))
    with ExitStack() as stack:
        for layer in learning:
            layer.call = partial(noting, layer)  # type: ignore[method-assign]
            stack.callback(delattr, layer, "call")
        for x, _ in some.shuffled(1, seed=1, steps=IMAGES).as_numpy_iterator():
            model.shortlist(x)
    for layer in learning:
        layer.input_mean = np.mean(found[id(layer)], axis=0, dtype="float32")
        layer.moving_mean.assign_sub(layer.response(layer.input_mean))
    return means_of(model)


def means_of(model: Detector) -> list[list[float]]:
    means = (layer.input_mean for layer in _layers(model.network))
    return [[] if mean is None else mean.tolist() for mean in means]


def set_means(model: Detector, means: Means) -> None:
    """For a model that gets the weights of one with these means."""
    for layer, mean in zip(_layers(model.network), means, strict=True):
        layer.input_mean = np.array(mean, "float32") if mean else None


def uncentre(model: Detector, means: Means) -> None:
    """Make a plain model of one that has the weights of a model with these means."""
    for layer, mean in zip(_layers(model.network), means, strict=True):
        if mean:
            layer.moving_mean.assign_add(layer.response(np.array(mean, "float32")))
            layer.input_mean = None


def _layers(network: keras.Model) -> list[ConvNorm]:
    layers = layers_of(network)
    return [layer for layer in layers if isinstance(layer, ConvNorm) and layer.frozen_norm]
