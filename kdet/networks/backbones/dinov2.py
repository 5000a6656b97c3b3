"""DINOv2's small vision transformer (Oquab et al., 2023), with patches of 16 px.

Every weight here is kept divided by `PACE`. Adam moves what is kept by about the learning rate,
so the transformer learns that much more slowly than the new layers after it, under one optimizer.
"""

from typing import Any

import keras
import numpy as np
from keras import initializers, layers, ops
from PIL import Image

from kdet.backend import cpu
from kdet.networks.backbones.imagenet import IMAGENET, PixelStatistics, standardized
from kdet.ops.types import Tensor

WIDTH, HEADS, BLOCKS = 384, 6, 12
PATCH = 16
POSITIONS = 37  # on each side of the learnt grid
PACE = 0.05
EPSILON = 1e-6


class _SlowLayer(layers.Layer):
    """Its weights carry timm's names, with "-" in place of "."."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kept: dict[str, keras.Variable] = {}

    def keep(self, name: str, shape: tuple[int, ...], start: float | None = None) -> None:
        """Without a `start`, the values are random."""
        random = initializers.TruncatedNormal(stddev=0.02 / PACE)
        initializer = random if start is None else initializers.Constant(start / PACE)
        self.kept[name] = self.add_weight(shape, initializer, name=f"slow-{name}", autocast=False)

    def value(self, name: str) -> Tensor:
        return ops.cast(PACE * self.kept[name], self.compute_dtype)


@keras.saving.register_keras_serializable("kdet")
class PatchTokens(_SlowLayer):
    """From images to [B, 1 + patches, WIDTH]. The first token stands for the whole image."""

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.keep("patch_embed-proj-weight", (PATCH, PATCH, 3, WIDTH))
        self.keep("patch_embed-proj-bias", (WIDTH,), 0)
        self.keep("cls_token", (1, 1, WIDTH))
        self.keep("pos_embed", (1, 1 + POSITIONS**2, WIDTH))

    def call(self, images: Tensor) -> Tensor:
        x = ops.conv(images, self.value("patch_embed-proj-weight"), PATCH, "valid", "channels_last")
        rows, columns = x.shape[1:3]
        first, grid = ops.split(self.value("pos_embed")[0], [1])
        down, across = (ops.cast(_bicubic(n), grid.dtype) for n in (rows, columns))
        grid = ops.matmul(down, ops.reshape(grid, (POSITIONS, -1)))
        grid = ops.matmul(across[None], ops.reshape(grid, (rows, POSITIONS, WIDTH)))
        x = ops.reshape(x + self.value("patch_embed-proj-bias") + grid, (-1, rows * columns, WIDTH))
        whole = ops.zeros_like(x[:, :1]) + self.value("cls_token") + first
        return ops.concatenate([whole, x], axis=1)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (input_shape[0], None, WIDTH)


def _bicubic(count: int) -> np.ndarray:
    """The matrix [count, POSITIONS] that resizes one axis of the grid."""
    identity = Image.fromarray(np.eye(POSITIONS, dtype="float32"))
    return np.array(identity.resize((POSITIONS, count), Image.Resampling.BICUBIC))


@keras.saving.register_keras_serializable("kdet")
class TransformerBlock(_SlowLayer):
    def build(self, input_shape: tuple[Any, ...]) -> None:
        sizes = {"attn-qkv": (1, 3), "attn-proj": (1, 1), "mlp-fc1": (1, 4), "mlp-fc2": (4, 1)}
        for name, (inputs, outputs) in sizes.items():
            self.keep(f"{name}-weight", (inputs * WIDTH, outputs * WIDTH))
            self.keep(f"{name}-bias", (outputs * WIDTH,), 0)
        for n in (1, 2):
            self.keep(f"norm{n}-weight", (WIDTH,), 1)
            self.keep(f"norm{n}-bias", (WIDTH,), 0)
            self.keep(f"ls{n}-gamma", (WIDTH,), 1)

    def call(self, x: Tensor) -> Tensor:
        tokens = x.shape[1]
        x = ops.reshape(x, (-1, WIDTH))
        parts = self._dense(self._normalised(x, "norm1"), "attn-qkv")
        parts = ops.unstack(ops.reshape(parts, (-1, tokens, 3, HEADS, WIDTH // HEADS)), 3, axis=2)
        attended = ops.reshape(ops.dot_product_attention(*parts), (-1, WIDTH))
        x += self.value("ls1-gamma") * self._dense(attended, "attn-proj")
        hidden = cpu.gelu(self._dense(self._normalised(x, "norm2"), "mlp-fc1"))
        x += self.value("ls2-gamma") * self._dense(hidden, "mlp-fc2")
        return ops.reshape(x, (-1, tokens, WIDTH))

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape

    def _dense(self, x: Tensor, name: str) -> Tensor:
        return ops.matmul(x, self.value(f"{name}-weight")) + self.value(f"{name}-bias")

    def _normalised(self, x: Tensor, name: str) -> Tensor:
        return _standard(x) * self.value(f"{name}-weight") + self.value(f"{name}-bias")


def _standard(x: Tensor) -> Tensor:
    return ops.layer_normalization(x, epsilon=EPSILON)


@keras.saving.register_keras_serializable("kdet")
class TokenMap(_SlowLayer):
    """Several blocks' patch tokens, each after the final norm, as one map of the `images`."""

    def build(self, *_: Any) -> None:
        self.keep("norm-weight", (WIDTH,), 1)
        self.keep("norm-bias", (WIDTH,), 0)

    def call(self, tokens: list[Tensor], images: Tensor) -> Tensor:
        scale, shift = self.value("norm-weight"), self.value("norm-bias")
        x = ops.concatenate([_standard(x[:, 1:]) * scale + shift for x in tokens], axis=-1)
        return ops.reshape(x, (-1, *(side // PATCH for side in images.shape[1:3]), x.shape[-1]))

    def compute_output_spec(self, tokens: list[Tensor], images: Tensor) -> Tensor:
        return keras.KerasTensor((None, None, None, len(tokens) * WIDTH), self.compute_dtype)


def dinov2(pixels: PixelStatistics = IMAGENET) -> keras.Model:
    """Its one map, "C4", joins blocks 6, 9 and 12. For `freeze`, every three blocks are a stage."""
    images = keras.Input((None, None, 3), name="images")
    x = PatchTokens(name="tokens")(standardized(images, pixels))
    stages: list[Tensor] = []
    for number in range(BLOCKS):
        x = TransformerBlock(name=f"blocks-{number}")(x)
        if number % 3 == 2:
            x = layers.Identity(name=f"end_of_C{len(stages) + 1}")(x)
            stages.append(x)
    return keras.Model(images, {"C4": TokenMap(name="map")(stages[1:], images)}, name="dinov2")
