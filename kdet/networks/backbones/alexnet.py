"""The convolutions of AlexNet (Krizhevsky et al., 2012), in the Caffe form that R-CNN used."""

import keras
from keras import layers, ops

from kdet.networks.backbones.imagenet import IMAGENET, PixelStatistics, standardized
from kdet.ops.types import Tensor


@keras.saving.register_keras_serializable("kdet")
class LocalResponseNorm(layers.Layer):
    """Divides by (1 + 1e-4 * the mean square of five neighbouring channels) ** 0.75."""

    def call(self, x: Tensor) -> Tensor:
        squares = ops.pad(ops.square(x), ((0, 0), (0, 0), (0, 0), (2, 2)))
        total = sum(squares[..., shift : shift + x.shape[-1]] for shift in range(5))
        return x * ops.power(1 + 1e-4 / 5 * total, -0.75)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape


def alexnet(pixels: PixelStatistics = IMAGENET) -> keras.Model:
    """Its only output is pool5 as "C5", which is 6x6x256 for a crop of 227 px."""

    def conv(x: Tensor, filters: int, size: int, groups: int, name: str) -> Tensor:
        # Without XLA, TensorFlow has no grouped convolution on a CPU.
        options = {"padding": "same", "activation": "relu", "kernel_initializer": "he_normal"}
        parts = [
            layers.Conv2D(filters // groups, size, name=f"{name}-{n}", **options)(part)
            for n, part in enumerate(ops.split(x, groups, axis=-1) if groups > 1 else [x])
        ]
        return layers.Concatenate()(parts) if groups > 1 else parts[0]

    images = keras.Input((None, None, 3), name="images")
    stem = layers.Conv2D(96, 11, 4, activation="relu", kernel_initializer="he_normal", name="conv1")
    x = LocalResponseNorm()(layers.MaxPooling2D(3, 2)(stem(standardized(images, pixels))))
    x = LocalResponseNorm()(layers.MaxPooling2D(3, 2)(conv(x, 256, 5, 2, "conv2")))
    x = conv(conv(conv(x, 384, 3, 1, "conv3"), 384, 3, 2, "conv4"), 256, 3, 2, "conv5")
    return keras.Model(images, {"C5": layers.MaxPooling2D(3, 2)(x)}, name="alexnet")
