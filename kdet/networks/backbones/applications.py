"""Backbones from the classifiers of `keras.applications`."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from kdet.errors import InputError
from kdet.networks.backbones.input_scaling import Preprocess, family_preprocess, preprocessed
from kdet.networks.backbones.layer_graph import (
    Call,
    bottlenecks,
    calls_of,
    readers,
    replay,
    without_top,
)
from kdet.networks.backbones.stages import TRIAL_SIDE, check_strides
from kdet.networks.fixed_layers import FrozenNorm

PREFIX = "keras_"  # of a backbone's name. kdet has a "resnet50" and a "vgg16" of its own
LEVELS = {f"C{n}": 2**n for n in range(1, 6)}

_WINDOWED = (
    *(layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D),
    *(layers.MaxPooling2D, layers.AveragePooling2D),
)


def as_backbone(
    network: keras.Model,
    preprocess: Preprocess | None = None,
    maps: Mapping[str, str] | None = None,
) -> keras.Model:
    """A copy of a `keras.applications` network, from RGB in 0 to 255 to the maps "C1" to "C5".

    The copy takes images of any size, and has no classifier on top. Batch norm that has been
    trained is frozen. Layers that would shrink a map by not padding it, as in Inception, do pad.

    Args:
        network: Any functional convolutional network will do, given `preprocess`.
        preprocess: From a NumPy batch of RGB in 0 to 255 to the network's input. Default: the
            `preprocess_input` of the family that the network's name tells.
        maps: Layers to take in place of those that are found, such as `{"C3": "block3b_add"}`.
            By default, a level's map is the last of its stride that no branch goes around.
    """
    calls = _trunk(network)
    images = keras.Input((None, None, 3), name="images")
    scaled = preprocessed(images, preprocess or family_preprocess(network))
    copies, weights = _copies(calls)
    results = replay(calls, scaled, lambda n, *args, **kwargs: copies[n](*args, **kwargs))
    for copy, values in zip(copies, weights, strict=True):
        if values:
            copy.set_weights(values)
    places = _found_maps(calls, copies) | _named_maps(calls, maps or {})
    if not places:
        raise InputError(f"{network.name}: none of its maps has a stride of 2, 4, 8, 16 or 32")
    outputs = {level: results[places[level]] for level in sorted(places)}
    backbone = keras.Model(images, outputs, name=PREFIX + network.name)
    check_strides(backbone)
    return backbone


def _trunk(network: keras.Model) -> list[Call]:
    if not isinstance(network, keras.Model) or not getattr(network, "inputs", None):
        raise InputError(
            "as_backbone takes a functional model, such as keras.applications.ResNet50()"
        )
    shapes = [x.shape for x in network.inputs]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][-1] != 3:
        raise InputError(f"{network.name}: its one input must be images [B, H, W, 3]")
    if not (calls := without_top(calls_of(network))):
        raise InputError(f"{network.name}: it has no feature maps")
    return calls


def _copies(calls: Sequence[Call]) -> tuple[list[Any], list[list[np.ndarray]]]:
    """A new operation for each call, and the weights that it is to get."""
    pads = (call for call in calls if isinstance(call.operation, layers.ZeroPadding2D))
    padded = {id(call.result) for call in pads}
    made: dict[int, tuple[Any, list[np.ndarray]]] = {}  # a layer may be called twice
    for call in calls:
        if id(call.operation) not in made:
            made[id(call.operation)] = _copy(call, id(call.inputs()[0]) in padded)
    pairs = [made[id(call.operation)] for call in calls]
    return [copy for copy, _ in pairs], [weights for _, weights in pairs]


def _copy(call: Call, is_padded: bool) -> tuple[Any, list[np.ndarray]]:
    layer, config = call.operation, call.operation.get_config()
    if not isinstance(layer, layers.Layer):
        return type(layer).from_config(config), []
    if isinstance(layer, layers.Normalization) and not layer.invert:
        return _as_rescaling(layer), []
    if isinstance(layer, layers.BatchNormalization) and _is_trained(layer):
        return FrozenNorm(layer.epsilon, name=layer.name), _norm_weights(layer)
    weights = layer.get_weights()
    if isinstance(layer, _WINDOWED) and not is_padded:
        window = config.get("kernel_size") or config["pool_size"]
        if max(window) > max(config["strides"]):
            config["padding"] = "same"
    channels = call.inputs()[0].shape[-1]
    if isinstance(layer, layers.Conv2D) and 1 < layer.groups == layer.filters == channels:
        # ConvNeXt's. On a CPU, TensorFlow has grouped convolution only under XLA.
        kept = ("name", "kernel_size", "strides", "padding", "dilation_rate", "activation")
        depthwise = layers.DepthwiseConv2D(use_bias=layer.use_bias, **{k: config[k] for k in kept})
        return depthwise, [weights[0].swapaxes(2, 3), *weights[1:]]
    return type(layer).from_config(config), weights


def _as_rescaling(layer: layers.Normalization) -> layers.Rescaling:
    """`Normalization` would go on with its old statistics after `set_weights`."""
    mean, variance = (ops.convert_to_numpy(x).ravel() for x in (layer.mean, layer.variance))
    scale = 1 / np.maximum(np.sqrt(variance), keras.config.epsilon())
    return layers.Rescaling(scale.tolist(), (-mean * scale).tolist(), name=layer.name)


def _is_trained(norm: layers.BatchNormalization) -> bool:
    return bool(norm.moving_mean.numpy().any() or (norm.moving_variance.numpy() != 1).any())


def _norm_weights(norm: layers.BatchNormalization) -> list[np.ndarray]:
    mean, variance = norm.moving_mean.numpy(), norm.moving_variance.numpy()
    gamma = norm.gamma.numpy() if norm.scale else np.ones_like(mean)
    beta = norm.beta.numpy() if norm.center else np.zeros_like(mean)
    return [gamma, beta, mean, variance]


def _found_maps(calls: Sequence[Call], copies: Sequence[Any]) -> dict[str, int]:
    """The place of each level's map. NASNet has no bottlenecks, so a fork is second best."""
    trial = keras.KerasTensor((1, TRIAL_SIDE, TRIAL_SIDE, 3))
    specs = replay(calls, trial, lambda n, *a, **k: copies[n].compute_output_spec(*a, **k))
    narrow, read_by = set(bottlenecks(calls)), readers(calls)

    def merit(place: int) -> tuple[bool, bool, int]:
        return place in narrow, place in narrow or len(read_by[place]) > 1, place

    places = {}
    for level, stride in LEVELS.items():
        size = (TRIAL_SIDE // stride,) * 2
        fitting = [n for n, spec in enumerate(specs) if getattr(spec, "shape", ())[1:-1] == size]
        if fitting:
            places[level] = max(fitting, key=merit)
    return places


def _named_maps(calls: Sequence[Call], maps: Mapping[str, str]) -> dict[str, int]:
    places = {call.operation.name: place for place, call in enumerate(calls)}
    for level, name in maps.items():
        if level not in LEVELS:
            raise InputError(f"unknown map {level!r}; use {', '.join(LEVELS)}")
        if name not in places:
            raise InputError(f"{level}: the network has no layer {name!r} before its top")
    return {level: places[name] for level, name in maps.items()}
