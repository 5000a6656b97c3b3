"""Types shared by everything that runs on the device."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kdet.padding import FILL as FILL
from kdet.padding import PADDING as PADDING

type Tensor = Any  # whichever tensor class the Keras backend uses

ANY_BOX = np.array([0, 0, 1, 1], "float32")  # stands in for an unused box where one needs area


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
    proposals: Tensor = None  # [B, P, 4], padded with 0. Augmentation layers never see any
    extents: Tensor = None  # [B, 2]: the height and width that letterboxed pictures cover

    @classmethod
    def from_xy(cls, x: Any, y: Mapping[str, Tensor]) -> "Batch":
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
        images, proposals = split_inputs(x)
        image_labels = ops.cast(image_labels, "int32")
        extents = ops.cast(y["extent"], "float32") if "extent" in y else None
        return cls(images, boxes, labels, ignore & present, image_labels, proposals, extents)


def images_of(x: Any) -> Tensor:
    """`x` is images, or a dict of "images" and "proposals"."""
    return x["images"] if isinstance(x, Mapping) else x


def split_inputs(x: Any) -> tuple[Tensor, Tensor | None]:
    """Images and any proposals, as float32."""
    proposals = ops.cast(x["proposals"], "float32") if isinstance(x, Mapping) else None
    return ops.cast(images_of(x), "float32"), proposals
