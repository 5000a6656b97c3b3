"""The one builder from sections to a functional graph, for named models and imported ones."""

from collections.abc import Sequence

import keras
from keras import layers, ops

from kdet.networks.backbones.imagenet import PixelStatistics, standardized
from kdet.networks.conv_norm import EPSILON, ConvNorm
from kdet.networks.darknet.layers import LocallyConnected, Reorg
from kdet.networks.darknet.sections import FEATURES, Section
from kdet.ops.types import Tensor


def layer_name(index: int, section: Section) -> str:
    """The Keras layer that holds a section's weights."""
    return section.get("name", f"{section['type']}{index}")


def darknet_graph(images: Tensor, sections: Sequence[Section]) -> list[Tensor]:
    """Every section's output, from RGB in 0 to 255. A head passes its raw input on."""
    if "pixels" in sections[0]:
        x = standardized(images, PixelStatistics(*sections[0]["pixels"]))
    else:
        x = layers.Rescaling(1 / 255)(images)
    outputs: list[Tensor] = []
    for index, section in enumerate(sections):
        if "backbone" in section:
            features = keras.models.model_from_json(section["backbone"])(images)
        if section["type"] == FEATURES:
            x = features[f"C{section['level']}"]
        x = _apply(section, x, outputs, layer_name(index, section))
        match section.get("activation", "linear"):
            case "leaky":
                x = layers.LeakyReLU(0.1)(x)
            case "relie":
                x = layers.LeakyReLU(0.01)(x)
            case "logistic":
                x = layers.Activation("sigmoid")(x)
            case activation if activation != "linear":
                x = layers.Activation(activation)(x)
        outputs.append(x)
    return outputs


def _apply(section: Section, x: Tensor, earlier: list[Tensor], name: str) -> Tensor:
    match section["type"]:
        case "convolutional":
            return _convolution(section, x, name)
        case "local":
            shape = (section[key] for key in ("filters", "size", "stride", "pad"))
            return LocallyConnected(*shape, name=name)(x)
        case "connected":
            normalised = section["batch_normalize"]
            x = layers.Dense(section["output"], use_bias=not normalised, name=name)(_flatten(x))
            if normalised:
                x = layers.BatchNormalization(epsilon=EPSILON, name=f"{name}_norm")(x)
        case "maxpool":
            return _max_pool(x, section["size"], section["stride"], section["padding"])
        case "shortcut":
            return layers.Add()([x, _with_channels(earlier[section["from"]], x.shape[-1])])
        case "route":
            parts = [earlier[index] for index in section["layers"]]
            if (groups := section["groups"]) > 1:
                parts = [ops.split(part, groups, axis=-1)[section["group_id"]] for part in parts]
            return layers.Concatenate()(parts) if len(parts) > 1 else parts[0]
        case "upsample":
            return layers.UpSampling2D(section["stride"])(x)
        case "reorg":
            return Reorg(section["stride"])(x)
        case "dropout":
            return layers.Dropout(section["probability"])(x)
        case "detection":
            return _flatten(x)
    return x


def _convolution(section: Section, x: Tensor, name: str) -> Tensor:
    shape = (section["filters"], section["size"], section["stride"])
    padding, groups = section["padding"], section["groups"]
    common = {"groups": groups, "name": name, "trainable": section.get("trainable", True)}
    if section["batch_normalize"]:
        layer = ConvNorm(*shape, section.get("frozen_norm", False), padding, **common)
        x = layer(x)
        if "gain" in section:
            layer.gamma.assign(section["gain"] * layer.gamma)
        return x
    padded = layers.ZeroPadding2D(padding)(x) if padding else x
    return layers.Conv2D(*shape, kernel_initializer="he_normal", **common)(padded)


def _max_pool(x: Tensor, size: int, stride: int, padding: int) -> Tensor:
    if size == 1 and not padding:
        return x[:, ::stride, ::stride]
    if padding == size - 1 and (stride == 1 or size == stride == 2):
        return layers.MaxPooling2D(size, stride, "same")(x)
    side = (padding // 2, padding - padding // 2)
    padded = ops.pad(x, ((0, 0), side, side, (0, 0)), constant_values=float("-inf"))
    return layers.MaxPooling2D(size, stride)(padded)


def _with_channels(x: Tensor, channels: int) -> Tensor:
    """A shortcut adds only the leading channels that both maps have."""
    if (missing := channels - x.shape[-1]) > 0:
        return ops.pad(x, ((0, 0), (0, 0), (0, 0), (0, missing)))
    return x[..., :channels] if missing else x


def _flatten(x: Tensor) -> Tensor:
    """In Darknet's order: channel, row, column."""
    return layers.Flatten()(layers.Permute((3, 1, 2))(x)) if len(x.shape) == 4 else x
