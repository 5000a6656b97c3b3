"""Heads: from feature maps to class logits and box values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import initializers, layers

from kdet.ops.part import Part
from kdet.ops.types import Tensor

CLASS_PRIOR = 0.01  # the score that a new sigmoid head gives everything


class Head(Part):
    """A dense detector calls it twice, with the `name` "class_logits" and then "box_deltas"."""

    def __call__(self, maps: list[Tensor], rows: Sequence[int], values: int, name: str) -> Tensor:
        """[B, all rows, values] in the order map, y, x, row. `rows` are a cell's, on each map."""
        raise NotImplementedError

    def class_layers(self, rows: Sequence[int]) -> dict[str, int]:
        """The layers that give class logits, with their rows. Other classes get new ones."""
        raise NotImplementedError


def _conv(filters: int, size: int, name: str, **options: Any) -> layers.Conv2D:
    options = {"kernel_initializer": initializers.RandomNormal(stddev=0.01), **options}
    return layers.Conv2D(filters, size, padding="same", name=name, **options)


@keras.saving.register_keras_serializable("kdet")
@dataclass(frozen=True)
class SharedTowers(Head):
    """RetinaNet's: one stack of `depth` hidden convolutions, which runs on every map.

    With `norm`, each hidden cell is normalised over its channels, and the head learns faster.
    `light` is for maps that are normalised already. The hidden layers then start with He's
    initialisation, and the output layer is 1x1.
    """

    depth: int = 4
    norm: bool = False
    light: bool = False

    def __call__(self, maps: list[Tensor], rows: Sequence[int], values: int, name: str) -> Tensor:
        tower, width = [], maps[0].shape[-1]
        options = {"kernel_initializer": "he_normal"} if self.norm or self.light else {}
        for n in range(self.depth):
            if self.norm:
                tower += [_conv(width, 3, f"{name}_conv{n}", **options)]
                tower += [layers.LayerNormalization(name=f"{name}_norm{n}"), layers.ReLU()]
            else:
                tower += [_conv(width, 3, f"{name}_conv{n}", activation="relu", **options)]
        bias = math.log(CLASS_PRIOR / (1 - CLASS_PRIOR)) if name == "class_logits" else 0
        start, size = initializers.Constant(bias), 1 if self.light else 3
        tower += [_conv(rows[0] * values, size, f"{name}_output", bias_initializer=start)]
        for layer in [*tower, layers.Reshape((-1, values))]:
            maps = [layer(x) for x in maps]
        return layers.Concatenate(axis=1, name=name)(maps)

    def class_layers(self, rows: Sequence[int]) -> dict[str, int]:
        return {"class_logits_output": rows[0]}


@keras.saving.register_keras_serializable("kdet")
@dataclass(frozen=True)
class Predictors(Head):
    """SSD's: one convolution for each map."""

    def __call__(self, maps: list[Tensor], rows: Sequence[int], values: int, name: str) -> Tensor:
        parts = [
            layers.Reshape((-1, values))(_conv(count * values, 3, f"{name}{level}")(x))
            for level, (x, count) in enumerate(zip(maps, rows, strict=True))
        ]
        return layers.Concatenate(axis=1, name=name)(parts)

    def class_layers(self, rows: Sequence[int]) -> dict[str, int]:
        return {f"class_logits{level}": count for level, count in enumerate(rows)}


def proposal_head(channels: int, levels: int, anchors: int, logits: int) -> keras.Model:
    """Faster R-CNN's RPN, from a list of maps to lists of logits and deltas [B, rows, values]."""
    maps = [keras.Input((None, None, channels)) for _ in range(levels)]
    hidden = list(map(_conv(channels, 3, "conv", activation="relu"), maps))
    outputs = {}
    for name, values in (("object_logits", logits), ("proposal_deltas", 4)):
        predictor = _conv(anchors * values, 1, name)
        outputs[name] = [layers.Reshape((-1, values))(predictor(x)) for x in hidden]
    return keras.Model(maps, outputs, name="rpn")


def dense_head(inputs: int, width: int, dropout: float) -> keras.Model:
    """The R-CNNs' fc6 and fc7."""
    x = features = keras.Input((inputs,))
    for name in ("fc6", "fc7"):
        x = layers.Dense(width, "relu", name=name)(x)
        x = layers.Dropout(dropout)(x) if dropout else x
    return keras.Model(features, x, name="head")
