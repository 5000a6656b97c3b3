"""Fitting a picture to a model's canvas, in stock TensorFlow operations."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kdet.ops.types import FILL


class Letterboxed(NamedTuple):
    pixels: tf.Tensor  # [H, W, 3] uint8, with the picture at the top left
    extent: tf.Tensor  # [2] float32: the height and width that it covers
    size: tf.Tensor  # [2] float32: its original height and width

    def inputs(self, proposals: tf.Tensor | None = None) -> Any:
        """A detector's `x`. Any `proposals` are in the picture's original pixels."""
        if proposals is None:
            return self.pixels
        return {"images": self.pixels, "proposals": proposals * per_corner(self.extent / self.size)}


def letterbox(image: tf.Tensor, canvas: tuple[int, int], resize: str = "letterbox") -> Letterboxed:
    """Scale `image` to fit `canvas` (height, width) and pad below or to the right, or "stretch"."""
    size = tf.cast(tf.shape(image)[:2], tf.float32)
    scales = tf.constant(canvas, tf.float32) / size
    scale = tf.reduce_min(scales)
    extent = tf.maximum(tf.round(size * (scales if resize == "stretch" else scale)), 1.0)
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
    # Joining rows of bytes copies whole runs, where `tf.pad` works out each byte's place.
    rows = tf.reshape(fitted, [shape[0], 3 * shape[1]])
    grey = np.uint8(FILL)
    rows = tf.concat([rows, tf.fill([shape[0], 3 * (canvas[1] - shape[1])], grey)], axis=1)
    rows = tf.concat([rows, tf.fill([canvas[0] - shape[0], 3 * canvas[1]], grey)], axis=0)
    return Letterboxed(tf.reshape(rows, [*canvas, 3]), extent, size)


def per_corner(sizes: tf.Tensor) -> tf.Tensor:
    """Heights and widths [..., 2] as [..., 1, 4], to scale or clip `xyxy` boxes [..., N, 4]."""
    return tf.gather(sizes, [[1, 0, 1, 0]], axis=-1)
