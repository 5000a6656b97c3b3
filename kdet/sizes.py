"""The range of each setting that takes memory without having weights."""

import math
from typing import Any

import numpy as np

from kdet.errors import InputError

MOST_DETECTIONS = 100_000
CANVAS_SIDE = 8192  # a canvas of another shape may have as many pixels as this square

_CAPS = (
    *("max_candidates", "level_cap", "class_cap", "candidate_anchors"),
    *("max_proposals", "training_proposals", "regions_per_image"),
)
_RANGES = {
    "max_detections": (1, MOST_DETECTIONS),
    **dict.fromkeys(_CAPS, (0, 10 * MOST_DETECTIONS)),
    **dict.fromkeys(("multi_scale", "search_size"), (0, CANVAS_SIDE)),
    "crop_size": (1, 1024),  # of each of R-CNN's regions
    "anchors_per_object": (1, 16),
    "bit_depth": (8, 16),
    "depth": (0, 1000),
    "strides": (1, CANVAS_SIDE),
}
_LEAST_SIDES = {"image_size": 1, "tile": 8}


def check_size(name: str, value: Any) -> None:
    """Refuse `value`, a number or several, if the setting `name` has a range and it is outside."""
    if value is None:
        return
    if name in _LEAST_SIDES:
        sides, least = np.broadcast_to(value, 2).tolist(), _LEAST_SIDES[name]
        if min(sides) < least or math.prod(sides) > CANVAS_SIDE**2:
            raise InputError(
                f"{name} must have sides of at least {least}, and at most as many pixels as "
                f"{CANVAS_SIDE}x{CANVAS_SIDE}, not {sides[0]}x{sides[1]}"
            )
    elif name in _RANGES:
        least, most = _RANGES[name]
        for number in np.ravel(value).tolist():
            if not least <= number <= most:
                raise InputError(f"{name} must be from {least} to {most:,}, not {number}")
