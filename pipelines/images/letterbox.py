"""Fitting a picture to a model's canvas, in stock TensorFlow operations."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kdet.padding import DARKNET_GREY, FILL


class Letterboxed(NamedTuple):
    pixels: tf.Tensor  # [H, W, 3] uint8
    extent: tf.Tensor  # [2] float32: the height and width that the picture covers
    size: tf.Tensor  # [2] float32: its original height and width
    offset: tf.Tensor  # [2] float32: its top and left, which are 0 unless it is centred

    def placed(self, boxes: tf.Tensor) -> tf.Tensor:
        """From the picture's original pixels to those of the canvas."""
        return boxes * per_corner(self.extent / self.size) + per_corner(self.offset)

    def inputs(self, proposals: tf.Tensor | None = None) -> Any:
        """A detector's `x`. Any `proposals` are in the picture's original pixels."""
        if proposals is None:
            return self.pixels
        return {"images": self.pixels, "proposals": self.placed(proposals)}


def letterbox(image: tf.Tensor, canvas: tuple[int, int], resize: str = "letterbox") -> Letterboxed:
    """Scale `image` to fit `canvas` (height, width), and pad it below or to the right.

    "stretch" fills the canvas. "centred" pads both sides, with Darknet's rounding and its grey.
    """
    size = tf.cast(tf.shape(image)[:2], tf.float32)
    scales = tf.constant(canvas, tf.float32) / size
    scale = tf.reduce_min(scales)
    extent = tf.maximum(tf.round(size * (scales if resize == "stretch" else scale)), 1.0)
    offset = tf.zeros(2)
    if resize == "centred":
        whole, tight = tf.shape(image, tf.int64)[:2], tf.argmin(scales)
        floored = whole * tf.constant(canvas, tf.int64)[tight] // whole[tight]
        extent = tf.clip_by_value(tf.cast(floored, tf.float32), 1.0, canvas)
        offset = (canvas - extent) // 2
    shape = tf.cast(extent, tf.int32)

    def resized() -> tf.Tensor:
        # Down to half size the fast kernel still reads every pixel; beyond that it would alias.
        exact = tf.cond(
            scale < 0.5,
            lambda: tf.image.resize(image, shape, antialias=True),
            lambda: tf.image.resize(image, shape),
        )
        return tf.cast(exact + 0.5, tf.uint8)

    fitted = tf.cond(tf.reduce_all(tf.equal(extent, size)), lambda: tf.identity(image), resized)
    if resize == "centred":
        before = tf.cast(offset, tf.int32)
        margins = tf.concat([tf.stack([before, canvas - shape - before], axis=1), [[0, 0]]], axis=0)
        pixels = tf.pad(fitted, margins, constant_values=DARKNET_GREY)
        return Letterboxed(tf.ensure_shape(pixels, [*canvas, 3]), extent, size, offset)
    # Joining rows of bytes copies whole runs, where `tf.pad` works out each byte's place.
    rows = tf.reshape(fitted, [shape[0], 3 * shape[1]])
    grey = np.uint8(FILL)
    rows = tf.concat([rows, tf.fill([shape[0], 3 * (canvas[1] - shape[1])], grey)], axis=1)
    rows = tf.concat([rows, tf.fill([canvas[0] - shape[0], 3 * canvas[1]], grey)], axis=0)
    return Letterboxed(tf.reshape(rows, [*canvas, 3]), extent, size, offset)


def per_corner(sizes: tf.Tensor) -> tf.Tensor:
    """Heights and widths [..., 2] as [..., 1, 4], to scale or clip `xyxy` boxes [..., N, 4]."""
    return tf.gather(sizes, [[1, 0, 1, 0]], axis=-1)
