"""Feature pyramid (Lin et al., 2017)."""

from collections.abc import Mapping

from keras import layers

from kdet.ops.types import Tensor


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


def coarse_levels(source: Tensor, width: int) -> dict[str, Tensor]:
    """RetinaNet's P6 and P7, from a map of stride 32."""

    def halve(x: Tensor, name: str) -> Tensor:
        return layers.Conv2D(width, 3, strides=2, name=name)(layers.ZeroPadding2D(1)(x))

    p6 = halve(source, "p6")
    return {"P6": p6, "P7": halve(layers.ReLU()(p6), "p7")}
