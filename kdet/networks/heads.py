"""Convolutional prediction heads."""

from collections.abc import Iterable

from keras import initializers, layers

from kdet.ops.types import Tensor


def shared_tower(
    maps: Iterable[Tensor], depth: int, rows: int, values: int, name: str, bias: float = 0.0
) -> Tensor:
    """One stack of convolutions on every map, giving `rows` rows of `values` for each cell.

    The result is [B, all rows, values], in the order map, y, x, row. `bias` is the initial output.
    """
    maps = list(maps)

    def conv(filters: int, suffix: str, activation: str | None, bias: float) -> layers.Conv2D:
        return layers.Conv2D(
            filters,
            3,
            padding="same",
            activation=activation,
            kernel_initializer=initializers.RandomNormal(stddev=0.01),
            bias_initializer=initializers.Constant(bias),
            name=f"{name}_{suffix}",
        )

    tower = [conv(maps[0].shape[-1], f"conv{i}", "relu", 0.0) for i in range(depth)]
    tower += [conv(rows * values, "output", None, bias), layers.Reshape((-1, values))]
    for layer in tower:
        maps = [layer(x) for x in maps]
    return layers.Concatenate(axis=1, name=name)(maps)
