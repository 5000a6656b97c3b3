"""What detectors do with any backbone."""

import math
import re
from collections.abc import Sequence

import keras

from kdet.errors import InputError
from kdet.ops.types import Tensor

TRIAL_SIDE = 1024  # so large that a border which a network loses hardly counts


def check_strides(backbone: keras.Model) -> None:
    """Anchors and regions are placed by a map's name, so a wrong one would train in silence."""
    maps = getattr(backbone, "output", None)
    if not isinstance(maps, dict):
        return
    size = [side or TRIAL_SIDE for side in backbone.inputs[0].shape[1:3]]
    for level, spec in backbone.compute_output_spec(keras.KerasTensor((1, *size, 3))).items():
        if not re.fullmatch(r"C\d", level):
            continue
        if len(spec.shape) != 4:
            raise InputError(f'the backbone {backbone.name}: "{level}" must be a map [B, H, W, C]')
        for side, cells in zip(size, spec.shape[1:3], strict=True):
            if cells and (power := round(math.log2(side / cells))) != int(level[1]):
                raise InputError(
                    f'the backbone {backbone.name}: "{level}" must have a stride of '
                    f"{2 ** int(level[1])}, but has {2**power}"
                )


def features_of(backbone: keras.Model, images: Tensor, levels: Sequence[str]) -> dict[str, Tensor]:
    """Apply `backbone`, less any layers beyond the last of `levels`, which no loss would reach."""
    features = backbone(images)
    if not isinstance(features, dict) or not set(levels) <= features.keys():
        wanted = ", ".join(f'"{level}"' for level in levels)
        hint = "" if isinstance(features, dict) else "; kdet.as_backbone makes one of a classifier"
        raise InputError(f"the backbone {backbone.name} must give a dict with {wanted}{hint}")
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
