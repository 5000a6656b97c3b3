"""What detectors do with any backbone."""

from collections.abc import Sequence

import keras

from kdet.errors import InputError
from kdet.ops.types import Tensor


def features_of(backbone: keras.Model, images: Tensor, levels: Sequence[str]) -> dict[str, Tensor]:
    """Apply `backbone`, less any layers beyond the last of `levels`, which no loss would reach."""
    features = backbone(images)
    if not isinstance(features, dict) or not set(levels) <= features.keys():
        wanted = ", ".join(f'"{level}"' for level in levels)
        raise InputError(f"the backbone {backbone.name} must give a dict with {wanted}")
    if max(features) > max(levels) and hasattr(backbone, "output"):
        kept = {level: x for level, x in backbone.output.items() if level <= max(levels)}
        return keras.Model(backbone.inputs[0], kept, name=backbone.name)(images)
    return features


def freeze_stages(backbone: keras.Model, stages: int) -> None:
    """Train only the layers after "C<stages>". 0 trains them all.

    A stage without a map of its own may end in a layer that is named "end_of_C<n>".
    """
    frozen = []
    if stages:
        marks = (layer for layer in backbone.layers if layer.name.startswith("end_of_"))
        ends = {mark.name.removeprefix("end_of_"): mark.output for mark in marks} | backbone.output
        levels = [level for level in ends if level <= f"C{stages}"]
        if not levels:
            raise InputError(f"the backbone {backbone.name} has no stage {stages} to freeze")
        frozen = keras.Model(backbone.inputs[0], ends[max(levels)]).layers
    for layer in backbone.layers:
        layer.trainable = layer not in frozen
