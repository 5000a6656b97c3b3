"""Catches the mistakes in a user's own batches that would otherwise train in silence.

They are made on the host, since a compiled step cannot raise.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kdet.errors import InputError
from kdet.ops.types import images_of


def check_batch(x: Any, y: Any, classes: int) -> None:
    if not isinstance(y, Mapping) or not {"boxes", "labels"} <= y.keys():
        raise InputError('y must be a dict with "boxes" [B, M, 4] and "labels" [B, M]')
    if isinstance(x, Mapping) and (
        x.keys() != {"images", "proposals"} or np.shape(x["proposals"])[2:] != (4,)
    ):
        raise InputError('x must be images, or a dict of "images" and "proposals" [B, P, 4]')
    pixels = np.asarray(images_of(x)[:8])
    boxes, labels = np.asarray(y["boxes"]), np.asarray(y["labels"])
    if boxes.shape != (*labels.shape, 4) or labels.ndim != 2:
        raise InputError(
            f"boxes {boxes.shape} and labels {labels.shape} must be [B, M, 4] and [B, M]"
        )
    if pixels.dtype.kind == "f" and 0 < np.abs(pixels).max() < 3:
        raise InputError("images must be in 0 to 255; the detector normalises them itself")
    if labels.max(initial=0) >= classes:
        raise InputError(
            f"label {labels.max()} is not one of the {classes} classes, counted from 0"
        )
    real = boxes[labels >= 0]
    if len(real) and 0 < real.max() <= 1:
        raise InputError("boxes must be in pixels, not fractions of the image")
    if not (real[:, 2:] >= real[:, :2]).all():
        raise InputError("boxes must be x1, y1, x2, y2, with x1 <= x2 and y1 <= y2")
    if not real.any(axis=1).all():
        raise InputError("a box of zeros has a class; padding must have the label -1")
