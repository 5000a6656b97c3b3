"""MobileNetV3 (Howard et al., 2019), as timm has it."""

from functools import partial

import keras
from keras import layers

from kdet.networks.backbones.imagenet import IMAGENET, PixelStatistics, standardized
from kdet.networks.conv_norm import ConvNorm
from kdet.ops.types import Tensor

# Each block's kernel size, stride, and expanded, squeezed (0 for none) and output channels.
LARGE = (
    ((3, 1, 16, 0, 16),),
    ((3, 2, 64, 0, 24), (3, 1, 72, 0, 24)),
    ((5, 2, 72, 24, 40), (5, 1, 120, 32, 40), (5, 1, 120, 32, 40)),
    ((3, 2, 240, 0, 80), (3, 1, 200, 0, 80), (3, 1, 184, 0, 80), (3, 1, 184, 0, 80)),
    ((3, 1, 480, 120, 112), (3, 1, 672, 168, 112)),
    ((5, 2, 672, 168, 160), (5, 1, 960, 240, 160), (5, 1, 960, 240, 160)),
)
SMALL = (
    ((3, 2, 16, 8, 16),),
    ((3, 2, 72, 0, 24), (3, 1, 88, 0, 24)),
    ((5, 2, 96, 24, 40), (5, 1, 240, 64, 40), (5, 1, 240, 64, 40)),
    ((5, 1, 120, 32, 48), (5, 1, 144, 40, 48)),
    ((5, 2, 288, 72, 96), (5, 1, 576, 144, 96), (5, 1, 576, 144, 96)),
)
# name: (stages, how many of them use ReLU and not hard swish)
MOBILENETS = {"mobilenetv3": (LARGE, 3), "mobilenetv3-small": (SMALL, 2)}


@keras.saving.register_keras_serializable("kdet")
class FixedDense(layers.Dense):
    """A dense layer that is never trained, whichever stages are frozen."""

    @property
    def trainable(self) -> bool:
        return False

    @trainable.setter
    def trainable(self, _: bool) -> None:
        pass


def mobilenet(
    network: str, frozen_norm: bool = False, pixels: PixelStatistics = IMAGENET
) -> keras.Model:
    """Each level is the last expansion at its stride, which is where the paper detects from.

    Layers carry timm's names, with "-" in place of ".".
    """
    stages, with_relu = MOBILENETS[network]
    conv = partial(ConvNorm, frozen_norm=frozen_norm)
    # In the small model, the norms after the gates amplify up to several hundred times. With
    # those norms frozen, training the gates can blow up the features.
    dense = FixedDense if frozen_norm and stages is SMALL else layers.Dense
    images = keras.Input((None, None, 3), name="images")
    x = standardized(images, pixels)
    x = layers.Activation("hard_swish")(conv(16, 3, 2, name="conv_stem")(x))
    levels = []
    for stage, blocks in enumerate(stages):
        activate = partial(layers.Activation, "relu" if stage < with_relu else "hard_swish")
        for index, (size, stride, expanded, squeezed, filters) in enumerate(blocks):
            name, branch = f"blocks-{stage}-{index}", x
            if stage:
                branch = activate()(conv(expanded, 1, name=f"{name}-conv_pw")(branch))
            if stride > 1:
                levels.append(branch)
            depthwise = conv(expanded, size, stride, groups=expanded, name=f"{name}-conv_dw")
            branch = activate()(depthwise(branch))
            if squeezed:
                branch = _squeeze_and_excite(branch, squeezed, f"{name}-se", dense)
            last = "conv_pwl" if stage else "conv_pw"
            branch = conv(filters, 1, name=f"{name}-{last}")(branch)
            x = layers.Add()([x, branch]) if stride == 1 and x.shape[-1] == filters else branch
    x = conv(6 * x.shape[-1], 1, name=f"blocks-{len(stages)}-0-conv")(x)
    levels.append(layers.Activation("hard_swish")(x))
    return keras.Model(images, {f"C{n}": x for n, x in enumerate(levels, 1)}, name=network)


def _squeeze_and_excite(x: Tensor, squeezed: int, name: str, dense: type[layers.Dense]) -> Tensor:
    gate = layers.GlobalAveragePooling2D(keepdims=True)(x)
    gate = dense(squeezed, "relu", name=f"{name}-conv_reduce")(gate)
    gate = dense(x.shape[-1], "hard_sigmoid", name=f"{name}-conv_expand")(gate)
    return layers.Multiply()([x, gate])
