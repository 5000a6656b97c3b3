"""Where a picture ends and its padding begins, for a graph that is given only the canvas."""

from typing import Any

import numpy as np
import tensorflow as tf

from kdet.padding import DARKNET_GREY, FILL


def reaches_picture(boxes: Any, canvases: Any, resize: str) -> tf.Tensor:
    """Which `boxes` [B, N, 4] have area off the padding of the uint8 `canvases` [B, H, W, 3].

    The padding is the outer rows and columns whose sums are exactly those of its grey.
    """
    x1, y1, x2, y2 = (boxes[..., corner] for corner in range(4))
    has_area = tf.logical_and(x1 < x2, y1 < y2)
    if resize == "stretch":
        return has_area
    height, width = canvases.shape[1:3]
    grey = float(DARKNET_GREY if resize == "centred" else FILL)
    rows = tf.reshape(tf.cast(canvases, tf.float32), (-1, height, width * 3))
    top, bottom = _span(tf.abs(tf.reduce_sum(rows, axis=2) - grey * width * 3))
    column_sums = tf.ones((1, height)) @ rows  # faster than a sum over that axis
    by_column = tf.abs(column_sums - grey * height)
    left, right = _span(tf.reduce_sum(tf.reshape(by_column, (-1, width, 3)), axis=2))
    return has_area & (x1 < right) & (x2 > left) & (y1 < bottom) & (y2 > top)


def _span(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The start and the end [B, 1] of the whole numbers [B, L] that are above 0."""
    length, marks = values.shape[1], tf.minimum(values, 1.0)
    from_start = np.arange(1, length + 1, dtype="float32")
    end = tf.reduce_max(marks * from_start, axis=1, keepdims=True)
    start = length - tf.reduce_max(marks * from_start[::-1], axis=1, keepdims=True)
    return start, end
