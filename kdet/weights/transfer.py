"""Starting a detector from the weights of another."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from kdet.detectors.base import Detector
from kdet.errors import InputError, listed
from kdet.evaluation.names import pair_names

log = logging.getLogger(__name__)


def kept_classes(source: Detector, target: Detector) -> dict[str, str]:
    """For each class of `target` that `source` has, its name there."""
    if max(source.parents, default=-1) >= 0 and list(source.parents) == list(target.parents):
        return dict(zip(target.class_names, source.class_names, strict=True))  # one tree, renamed
    indices = pair_names(target.class_names, source.class_names)
    paired = zip(target.class_names, indices, strict=True)
    return {name: source.class_names[index] for name, index in paired if index >= 0}


def keeps_boxes(source: Detector | None, target: Detector) -> bool:
    """Whether `target` predicts boxes with trained weights, which depend on its anchors."""
    if source is None:
        return False
    return not target.boxes_need_a_kept_class or bool(kept_classes(source, target))


def with_classes(source: Detector, class_names: Sequence[str], **options: Any) -> Detector:
    """`source` for other classes or settings. Output rows of classes that both have are kept."""
    target = source.successor(class_names, **options)
    kept = kept_classes(source, target)
    old_channels, new_channels = source.output_channels(), target.output_channels()
    layers = ([layer for layer in m.network.layers if layer.weights] for m in (source, target))
    for old, new in zip(*layers, strict=True):
        values, starts = old.get_weights(), new.get_weights()
        if new.name in new_channels:
            place = {channel: index for index, channel in enumerate(old_channels[old.name])}
            wanted = (
                (at, kept.get(part) if isinstance(part, str) else part)
                for at, part in new_channels[new.name]
            )
            rows = np.array([place.get(channel, -1) for channel in wanted])
            values = [value[..., rows] for value in values]
        if [value.shape for value in values] != [start.shape for start in starts]:
            height, width = source.image_size
            raise InputError(f"the dense layers of {source.name} fit only {height}x{width} px")
        if new.name in new_channels:
            values = [np.where(rows >= 0, *pair) for pair in zip(values, starts, strict=True)]
        new.set_weights(values)
    new_names = [name for name in class_names if name not in kept]
    log.info(
        "Starting from the whole %s network. Classes that keep their weights: %s. New classes: %s",
        source.name,
        listed(list(kept)),
        listed(new_names),
    )
    if dropped := [name for name in source.class_names if name not in kept.values()]:
        log.warning(
            "The new model will no longer detect these classes, since the data lacks them: %s",
            listed(dropped),
        )
    return target
