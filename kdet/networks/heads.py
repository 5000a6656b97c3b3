"""Convolutional prediction heads."""

from collections.abc import Iterable
from typing import Any

import keras
from keras import initializers, layers

from kdet.ops.types import Tensor


def shared_tower(
    maps: Iterable[Tensor],
    depth: int,
    rows: int,
    values: int,
    name: str,
    bias: float = 0.0,
    norm: bool = False,
) -> Tensor:
    """One stack of convolutions on every map, giving `rows` rows of `values` for each cell.

    The result is [B, all rows, values], in the order map, y, x, row. `bias` is the initial output.
    With `norm`, each hidden cell is normalised over its channels.
    """
    maps = list(maps)

    def conv(filters: int, suffix: str, **options: Any) -> layers.Conv2D:
        options = {"kernel_initializer": initializers.RandomNormal(stddev=0.01), **options}
        return layers.Conv2D(filters, 3, padding="same", name=f"{name}_{suffix}", **options)

    tower, width = [], maps[0].shape[-1]
    for n in range(depth):
        if norm:
            tower += [conv(width, f"conv{n}", kernel_initializer="he_normal")]
            tower += [layers.LayerNormalization(name=f"{name}_norm{n}"), layers.ReLU()]
        else:
            tower += [conv(width, f"conv{n}", activation="relu")]
    tower += [conv(rows * values, "output", bias_initializer=initializers.Constant(bias))]
    tower += [layers.Reshape((-1, values))]
    for layer in tower:
        maps = [layer(x) for x in maps]
    return layers.Concatenate(axis=1, name=name)(maps)


def proposal_head(channels: int, levels: int, anchors: int, logits: int) -> keras.Model:
    """Faster R-CNN's RPN, from a list of maps to lists of logits and deltas [B, rows, values]."""

    def conv(filters: int, size: int, name: str, activation: str | None = None) -> layers.Conv2D:
        start = initializers.RandomNormal(stddev=0.01)
        return layers.Conv2D(
            filters,
            size,
            padding="same",
            activation=activation,
            kernel_initializer=start,
            name=name,
        )

    maps = [keras.Input((None, None, channels)) for _ in range(levels)]
    hidden = list(map(conv(channels, 3, "conv", "relu"), maps))
    outputs = {
        name: [
            layers.Reshape((-1, values))(x) for x in map(conv(anchors * values, 1, name), hidden)
        ]
        for name, values in (("object_logits", logits), ("proposal_deltas", 4))
    }
    return keras.Model(maps, outputs, name="rpn")


def dense_head(inputs: int, width: int, dropout: float) -> keras.Model:
    """The R-CNNs' fc6 and fc7."""
    x = features = keras.Input((inputs,))
    for name in ("fc6", "fc7"):
        x = layers.Dense(width, "relu", name=name)(x)
        x = layers.Dropout(dropout)(x) if dropout else x
    return keras.Model(features, x, name="head")
