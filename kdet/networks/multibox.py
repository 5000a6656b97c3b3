"""SSD's extra feature maps and convolutional predictors (Liu et al., 2016)."""

from collections.abc import Mapping, Sequence
from typing import Any

from keras import initializers, layers, ops

from kdet.ops.types import Tensor

# After the map of stride 16: the width of each 1x1 convolution, then the size, stride and padding
# of the one twice as wide that follows it.
_HALVE, _SHRINK = (3, 2, 1), (3, 1, 0)
EXTRAS = {
    300: ((256, *_HALVE), (128, *_HALVE), (128, *_SHRINK), (128, *_SHRINK)),
    512: ((256, *_HALVE), (128, *_HALVE), (128, *_HALVE), (128, *_HALVE), (128, 4, 1, 1)),
}


class L2Norm(layers.Layer):
    """Gives each cell unit length across channels, then a learned scale that starts at 20."""

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.gamma = self.add_weight(input_shape[-1:], initializers.Constant(20.0), name="gamma")

    def call(self, x: Tensor) -> Tensor:
        length = ops.sum(ops.square(ops.cast(x, "float32")), axis=-1, keepdims=True)
        return x * ops.cast(ops.rsqrt(ops.maximum(length, 1e-10)), x.dtype) * self.gamma


def multibox_maps(features: Mapping[str, Tensor], design: int, width: float) -> list[Tensor]:
    """The maps to predict from, finest first. Their sizes must be known.

    VGG16 comes without "C5", and gets the paper's L2 norm, conv6 and conv7. Any other backbone's
    "C5" takes the place of the first extra layer.
    """

    def conv(x: Tensor, filters: int, size: int, name: str, **options: Any) -> Tensor:
        options |= {"activation": "relu", "kernel_initializer": "he_normal", "name": name}
        return layers.Conv2D(round(filters * width), size, **options)(x)

    if "C5" in features:
        maps = [features[level] for level in ("C3", "C4", "C5")]
    else:
        x = layers.MaxPooling2D(3, 1, "same")(features["C4"])
        x = conv(conv(x, 1024, 3, "conv6", padding="same", dilation_rate=6), 1024, 1, "conv7")
        maps = [L2Norm(name="l2_norm")(features["C3"]), x]
    for filters, size, stride, padding in EXTRAS[design][len(maps) - 2 :]:
        name = f"conv{len(maps) + 6}"
        x = conv(maps[-1], filters, 1, f"{name}_1")
        sides = (padding, padding)
        if min(x.shape[1:3]) + 2 * padding < size:  # the image is smaller than the design's
            # Not "same": in bfloat16, oneDNN then leaves parts of the kernel's gradient unwritten.
            sides, stride = ((size - 1) // 2, size // 2), 2
        x = layers.ZeroPadding2D((sides, sides))(x) if any(sides) else x
        maps.append(conv(x, 2 * filters, size, f"{name}_2", strides=stride))
    return maps


def predictors(maps: Sequence[Tensor], rows: Sequence[int], values: int, name: str) -> Tensor:
    """One convolution for each map, giving [B, all rows, values] in the order map, y, x, row."""
    parts = []
    for level, (x, count) in enumerate(zip(maps, rows, strict=True)):
        start = initializers.RandomNormal(stddev=0.01)
        options = {"padding": "same", "kernel_initializer": start, "name": f"{name}{level}"}
        parts.append(layers.Reshape((-1, values))(layers.Conv2D(count * values, 3, **options)(x)))
    return layers.Concatenate(axis=1, name=name)(parts)
