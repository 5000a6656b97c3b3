"""What every augmentation layer shares."""

from typing import Any

import keras

from kdet.ops.replicas import uniform_rows
from kdet.ops.types import Batch, Tensor


class Augmentation(keras.layers.Layer):
    """A layer from `Batch` to `Batch` with static shapes, which draws afresh for each image.

    Detectors call these in training only. They work in float32 whatever the global policy is.
    """

    saved_settings: tuple[str, ...] = ()  # the attributes that a subclass adds to its config

    def __init__(self, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.seed = seed
        self.generator = keras.random.SeedGenerator(seed)
        self.built = True

    def draw(self, batch: Batch, count: int) -> list[Tensor]:
        """`count` vectors [B], uniform in [0, 1)."""
        shape = (count, keras.ops.shape(batch.images)[0])
        values = uniform_rows(shape, self.generator, axis=1)
        return keras.ops.unstack(values, num=count)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("seed", *self.saved_settings)}
        return {**super().get_config(), **own}
