"""Decoding and letterboxing in stock TensorFlow operations.

Training, evaluation, prediction and the SavedModel all get their pixels here.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from kdet.errors import InputError
from kdet.ops.types import FILL

_EXIF_BYTES = 1 << 16  # the most that a JPEG segment holds
_ORIENTATION_TAG = 0x0112


class Letterboxed(NamedTuple):
    pixels: tf.Tensor  # [H, W, 3] uint8, with the picture at the top left
    extent: tf.Tensor  # [2] float32: the height and width that it covers
    size: tf.Tensor  # [2] float32: its original height and width


def decode(encoded: tf.Tensor) -> tf.Tensor:
    """Upright RGB [h, w, 3] from the bytes of an image file."""

    def other(channels: int) -> tf.Tensor:
        return tf.io.decode_image(encoded, channels, expand_animations=False)[..., :3]

    # WebP can only be decoded with the channels that it has.
    is_webp = tf.equal(tf.strings.substr(encoded, 0, 4), b"RIFF")
    image = tf.cond(
        tf.io.is_jpeg(encoded),
        lambda: _decode_jpeg(encoded),
        lambda: tf.cond(is_webp, lambda: other(0), lambda: other(3)),
    )
    return tf.ensure_shape(image, [None, None, 3])


def _decode_jpeg(encoded: tf.Tensor) -> tf.Tensor:
    # The default method is less exact, and gives other pixels than Pillow and OpenCV do.
    image = tf.io.decode_jpeg(encoded, channels=3, dct_method="INTEGER_ACCURATE")
    orientation = _orientation(encoded)

    def turned() -> tf.Tensor:
        swapped = tf.cond(orientation >= 5, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
        flips = tf.stack([_is_any(orientation, 3, 4, 7, 8), _is_any(orientation, 2, 3, 6, 7)])
        return tf.reverse(swapped, tf.where(flips)[:, 0])

    return tf.cond((orientation > 1) & (orientation <= 8), turned, lambda: image)


def _is_any(value: tf.Tensor, *options: int) -> tf.Tensor:
    return tf.reduce_any(tf.equal(value, options))


def _orientation(jpeg: tf.Tensor) -> tf.Tensor:
    """The EXIF orientation, or 0 if there is none. TensorFlow's decoder ignores it."""
    head = tf.strings.substr(jpeg, 0, 4 * _EXIF_BYTES)
    parts = tf.strings.split(head, b"Exif\0\0", maxsplit=1)

    def read() -> tf.Tensor:
        tiff = tf.io.decode_raw(parts[1], tf.uint8, fixed_length=_EXIF_BYTES)
        little_endian = tf.equal(tiff[0], ord("I"))

        def uint16(offset: tf.Tensor) -> tf.Tensor:
            offset = tf.minimum(offset, _EXIF_BYTES - 2)
            first, second = (tf.cast(tf.gather(tiff, offset + n), tf.int32) for n in (0, 1))
            return tf.where(little_endian, first + 256 * second, 256 * first + second)

        directory = uint16(tf.where(little_endian, 4, 6))  # the low half of a 32-bit offset
        entries = directory + 2 + 12 * tf.range(uint16(directory))
        values = tf.where(tf.equal(uint16(entries), _ORIENTATION_TAG), uint16(entries + 8), 0)
        return tf.reduce_max(tf.concat([values, [0]], axis=0))

    return tf.cond(tf.size(parts) > 1, read, lambda: 0)


def letterbox(image: tf.Tensor, canvas: tuple[int, int], resize: str = "letterbox") -> Letterboxed:
    """Scale `image` to fit `canvas` (height, width) and pad below or to the right, or "stretch"."""
    size = tf.cast(tf.shape(image)[:2], tf.float32)
    scales = tf.constant(canvas, tf.float32) / size
    scale = tf.reduce_min(scales)
    extent = tf.maximum(tf.round(size * (scales if resize == "stretch" else scale)), 1.0)
    shape = tf.cast(extent, tf.int32)
    # Down to half size the fast kernel still reads every pixel; beyond that it would alias.
    resized = tf.cond(
        scale < 0.5,
        lambda: tf.image.resize(image, shape, antialias=True),
        lambda: tf.image.resize(image, shape),
    )
    padding = [[0, canvas[0] - shape[0]], [0, canvas[1] - shape[1]], [0, 0]]
    pixels = tf.pad(tf.cast(resized + 0.5, tf.uint8), padding, constant_values=FILL)
    return Letterboxed(tf.ensure_shape(pixels, [*canvas, 3]), extent, size)


def per_corner(sizes: tf.Tensor) -> tf.Tensor:
    """Heights and widths [..., 2] as [..., 1, 4], to scale or clip `xyxy` boxes [..., N, 4]."""
    return tf.gather(sizes, [[1, 0, 1, 0]], axis=-1)


@contextmanager
def naming_bad_images(paths: Iterable[Path]) -> Iterator[None]:
    """If TensorFlow fails on an image, find out which: its own errors do not name the file."""
    try:
        yield
    except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError):
        for path in paths:
            try:
                decode(tf.io.read_file(str(path)))
            except tf.errors.OpError as error:
                raise InputError(f"{path}: the image is truncated or damaged") from error
        raise
