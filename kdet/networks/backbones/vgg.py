"""The convolutions of VGG16 (Simonyan and Zisserman, 2015)."""

import keras
from keras import layers

from kdet.networks.backbones.imagenet import IMAGENET, PixelStatistics, standardized

BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # width, convolutions


def vgg16(pixels: PixelStatistics = IMAGENET) -> keras.Model:
    """ "C1" to "C4" are conv2_2, conv3_3, conv4_3 and conv5_3, and "C5" is pool5.

    Pooling rounds up, as in Caffe. Layers are numbered as in PyTorch.
    """
    images = keras.Input((None, None, 3), name="images")
    x = standardized(images, pixels)
    features, number = {}, 0
    for level, (width, depth) in enumerate(BLOCKS):
        for _ in range(depth):
            options = {"kernel_initializer": "he_normal", "name": f"features-{number}"}
            x = layers.Conv2D(width, 3, padding="same", activation="relu", **options)(x)
            number += 2
        if level:
            features[f"C{level}"] = x
        x = layers.MaxPooling2D(2, padding="same")(x)
        number += 1
    return keras.Model(images, {**features, "C5": x}, name="vgg16")
