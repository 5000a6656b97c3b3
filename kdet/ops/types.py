"""Types shared by everything that runs on the device."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from keras import ops

Tensor: TypeAlias = Any  # whichever tensor class the Keras backend uses

PADDING = -1  # the label of an unused row of truth or detections
FILL = 114  # the grey of pixels outside the picture


class Unmatched(IntEnum):
    """What an anchor without an object holds in place of an index or a class."""

    BACKGROUND = -1
    IGNORED = -2


class Batch(NamedTuple):
    images: Tensor  # [B, H, W, 3] float32 RGB, 0 to 255
    boxes: Tensor  # [B, M, 4]
    labels: Tensor  # [B, M] int32, PADDING in unused rows
    ignore: Tensor  # [B, M] bool: regions that are neither object nor background
    image_labels: Tensor  # [B] int32: the class of an image that has no boxes, else PADDING

    @classmethod
    def from_xy(cls, x: Tensor, y: Mapping[str, Tensor]) -> "Batch":
        """Convert what a dataset yields."""
        labels = ops.cast(y["labels"], "int32")
        present = labels >= 0
        ignore = ops.zeros_like(present)
        for flag in ("crowd", "difficult"):
            if flag in y:
                ignore = ignore | ops.cast(y[flag], "bool")
        # Padding may hold anything, NaN included, and must not reach a gradient.
        boxes = ops.where(present[..., None], ops.cast(y["boxes"], "float32"), 0.0)
        image_labels = y["image_label"] if "image_label" in y else 0 * labels[:, 0] + PADDING
        images = ops.cast(x, "float32")
        return cls(images, boxes, labels, ignore & present, ops.cast(image_labels, "int32"))
