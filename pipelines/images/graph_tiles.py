"""`tiles.py` in stock TensorFlow operations, for the input pipeline and the SavedModel."""

import tensorflow as tf

from kdet.padding import FILL
from kdet.pipelines.images.tiles import OVERLAP, SLACK, Size


def tiles_in_graph(size: tf.Tensor, tile: Size) -> tuple[tf.Tensor, tf.Tensor]:
    """As `tiles_of`: the origins [T, 2] in int32, and the cores [T, 4]."""
    rows, columns = (_spans(size[axis], side) for axis, side in enumerate(tile))
    places = tf.range(tf.shape(rows)[0] * tf.shape(columns)[0])
    top, y1, y2 = tf.unstack(tf.gather(rows, places // tf.shape(columns)[0]), 3, axis=1)
    left, x1, x2 = tf.unstack(tf.gather(columns, places % tf.shape(columns)[0]), 3, axis=1)
    origins, cores = tf.stack([top, left], axis=1), tf.stack([x1, y1, x2, y2], axis=1)
    return tf.cast(origins, tf.int32), tf.cast(cores, tf.float32)


def _spans(length: tf.Tensor, side: int) -> tf.Tensor:
    length = tf.cast(length, tf.float64)
    room = tf.maximum(length - side, 0)
    steps = tf.math.ceil(room / (side * (1 - OVERLAP)))
    starts = tf.round(tf.range(steps + 1) * tf.math.divide_no_nan(room, steps))
    borders = tf.concat([starts[:1], (starts[:-1] + starts[1:] + side) / 2, length[None]], axis=0)
    return tf.stack([starts, borders[:-1] - SLACK * side, borders[1:] + SLACK * side], axis=1)


def cut_in_graph(image: tf.Tensor, origin: tf.Tensor, tile: Size) -> tf.Tensor:
    """As `tiles.cut`."""
    piece = image[origin[0] : origin[0] + tile[0], origin[1] : origin[1] + tile[1]]
    height, width = tile[0] - tf.shape(piece)[0], tile[1] - tf.shape(piece)[1]
    return tf.pad(piece, [[0, height], [0, width], [0, 0]], constant_values=FILL)
