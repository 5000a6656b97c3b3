"""Necks: from a backbone's features to the maps that a head predicts from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import keras
from keras import initializers, layers, ops

from kdet.networks.backbones.imagenet import standardized
from kdet.networks.backbones.stages import features_of
from kdet.ops.part import Part
from kdet.ops.types import Tensor

# After the map of stride 16: the width of each 1x1 convolution, then the size, stride and padding
# of the one twice as wide that follows it.
_HALVE, _SHRINK = (3, 2, 1), (3, 1, 0)
EXTRAS = {
    300: ((256, *_HALVE), (128, *_HALVE), (128, *_SHRINK), (128, *_SHRINK)),
    512: ((256, *_HALVE), (128, *_HALVE), (128, *_HALVE), (128, *_HALVE), (128, 4, 1, 1)),
}


class Neck(Part):
    has_fixed_size: ClassVar[bool] = False  # whether its layers depend on the image size

    def __call__(self, backbone: keras.Model, images: Tensor) -> list[Tensor]:
        """Add layers to a functional graph, and give its maps, finest first."""
        raise NotImplementedError


def feature_pyramid(features: Mapping[str, Tensor], width: int, lowest: int) -> dict[str, Tensor]:
    """P<lowest> to P5 from C<lowest> to C5. Image sides must be multiples of 32."""
    pyramid = {}
    above = None
    for level in range(5, lowest - 1, -1):
        x = layers.Conv2D(width, 1, name=f"lateral{level}")(features[f"C{level}"])
        if above is not None:
            x = layers.Add()([x, layers.UpSampling2D(2)(above)])
        pyramid[f"P{level}"] = layers.Conv2D(width, 3, padding="same", name=f"p{level}")(x)
        above = x
    return dict(reversed(pyramid.items()))


@keras.saving.register_keras_serializable("kdet")
@dataclass(frozen=True)
class FeaturePyramid(Neck):
    """P3 to P7 (Lin et al., 2017). The paper builds P6 on "C5", and torchvision on "P5".

    With `norm`, each cell of every map is normalised over its channels.
    """

    width: int = 256
    p6_from: str = "C5"
    norm: bool = False

    def __call__(self, backbone: keras.Model, images: Tensor) -> list[Tensor]:
        def halve(x: Tensor, name: str) -> Tensor:
            return layers.Conv2D(self.width, 3, strides=2, name=name)(layers.ZeroPadding2D(1)(x))

        features = features_of(backbone, images, ("C3", "C4", "C5"))
        pyramid = feature_pyramid(features, self.width, lowest=3)
        p6 = halve((features | pyramid)[self.p6_from], "p6")
        maps = [*pyramid.values(), p6, halve(layers.ReLU()(p6), "p7")]
        if self.norm:
            return list(map(layers.LayerNormalization(name="pyramid_norm"), maps))
        return maps


@keras.saving.register_keras_serializable("kdet")
@dataclass(frozen=True)
class SimplePyramid(Neck):
    """P3 to P7 from the one map of a vision transformer, "C4", as in ViTDet (Li et al., 2022).

    A patch hides where its edges lie, so P3 also gets two small convolutions of the image.
    """

    width: int = 128

    def __call__(self, backbone: keras.Model, images: Tensor) -> list[Tensor]:
        def conv(x: Tensor, filters: int, size: int, stride: int, name: str) -> Tensor:
            x = layers.ZeroPadding2D(size // 2)(x) if size > 1 else x
            x = layers.Conv2D(filters, size, stride, name=name)(x)
            return layers.LayerNormalization(name=f"{name}_norm")(x)

        detail = layers.Conv2D(32, 4, 4, activation="relu", name="detail2")(standardized(images))
        detail = conv(detail, self.width, 3, 2, "detail3")
        tokens = features_of(backbone, images, ("C4",))["C4"]
        maps = [conv(tokens, self.width, 1, 1, "p4")]
        finer = layers.UpSampling2D(2)(conv(tokens, self.width, 1, 1, "lateral3"))
        maps.insert(0, conv(layers.ReLU()(layers.Add()([finer, detail])), self.width, 3, 1, "p3"))
        for level in (5, 6, 7):
            maps.append(conv(layers.ReLU()(maps[-1]), self.width, 3, 2, f"p{level}"))
        return maps


class L2Norm(layers.Layer):
    """Gives each cell unit length across channels, then a learned scale that starts at 20."""

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.gamma = self.add_weight(input_shape[-1:], initializers.Constant(20.0), name="gamma")

    def call(self, x: Tensor) -> Tensor:
        length = ops.sum(ops.square(ops.cast(x, "float32")), axis=-1, keepdims=True)
        return x * ops.cast(ops.rsqrt(ops.maximum(length, 1e-10)), x.dtype) * self.gamma


@keras.saving.register_keras_serializable("kdet")
@dataclass(frozen=True)
class ExtraLayers(Neck):
    """SSD's maps of falling size (Liu et al., 2016), with `width` times the paper's channels.

    VGG16 gets the paper's L2 norm, conv6 and conv7. Any other backbone's "C5" takes the place of
    the first extra layer.
    """

    has_fixed_size = True
    design: int = 300
    width: float = 1.0

    def __call__(self, backbone: keras.Model, images: Tensor) -> list[Tensor]:
        def conv(x: Tensor, filters: int, size: int, name: str, **options: Any) -> Tensor:
            options |= {"activation": "relu", "kernel_initializer": "he_normal", "name": name}
            return layers.Conv2D(round(filters * self.width), size, **options)(x)

        levels = ("C3", "C4") if backbone.name == "vgg16" else ("C3", "C4", "C5")
        features = features_of(backbone, images, levels)
        if "C5" in features:
            maps = [features[level] for level in ("C3", "C4", "C5")]
        else:
            x = layers.MaxPooling2D(3, 1, "same")(features["C4"])
            x = conv(conv(x, 1024, 3, "conv6", padding="same", dilation_rate=6), 1024, 1, "conv7")
            maps = [L2Norm(name="l2_norm")(features["C3"]), x]
        for filters, size, stride, padding in EXTRAS[self.design][len(maps) - 2 :]:
            name = f"conv{len(maps) + 6}"
            x = conv(maps[-1], filters, 1, f"{name}_1")
            sides = (padding, padding)
            if min(x.shape[1:3]) + 2 * padding < size:  # the image is smaller than the design's
                # With "same" in bfloat16, oneDNN leaves parts of the kernel's gradient unwritten.
                sides, stride = ((size - 1) // 2, size // 2), 2
            x = layers.ZeroPadding2D((sides, sides))(x) if any(sides) else x
            maps.append(conv(x, 2 * filters, size, f"{name}_2", strides=stride))
        return maps


@keras.saving.register_keras_serializable("kdet")
@dataclass(frozen=True)
class HalvingLayers(Neck):
    """SSD's `maps` for images of any size: the extra layers all halve theirs, as in SSDLite.

    The backbone's three maps each get two layers before their predictors, as in DSSD (Fu et al.,
    2017). All maps have `width` times 128 channels.
    """

    maps: int = 6
    width: float = 0.5

    def __call__(self, backbone: keras.Model, images: Tensor) -> list[Tensor]:
        channels = max(round(128 * self.width), 2)

        def conv(x: Tensor, name: str, **options: Any) -> Tensor:
            options |= {"activation": "relu", "kernel_initializer": "he_normal", "name": name}
            return layers.Conv2D(channels, 3, **options)(x)

        features, maps = features_of(backbone, images, ("C3", "C4", "C5")), []
        for level in (3, 4, 5):
            x = layers.Conv2D(channels, 1, name=f"lateral{level}")(features[f"C{level}"])
            x = layers.LayerNormalization(name=f"lateral{level}_norm")(x)
            maps.append(conv(x, f"map{level}", padding="same"))
        for level in range(6, 3 + self.maps):
            maps.append(conv(layers.ZeroPadding2D(1)(maps[-1]), f"map{level}", strides=2))
        return maps
