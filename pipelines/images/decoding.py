"""Decoding images, in stock TensorFlow operations wherever those can do it.

Training, evaluation, prediction and the SavedModel all get their pixels here.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from kdet.errors import InputError
from kdet.pipelines.images.pillow_files import (
    FULL_DEPTH,
    JPEG_END,
    JPEG_ENDINGS,
    MAX_PIXELS,
    MAX_SIDE,
    TOO_LARGE,
    TOO_LONG,
    open_image,
    orientation,
    stored_pixels,
    upright_pixels,
)
from kdet.storage.reading import FileError, read_bytes

UNREADABLE = (
    "image_bytes must be a JPEG, PNG, GIF, still WebP, or uncompressed BMP of 8, 24 or 32 bits; "
    "convert TIFF and other formats to PNG"
)
DAMAGED = "the image is truncated or damaged"
ERRORS = ("", DAMAGED, UNREADABLE, TOO_LARGE, TOO_LONG)

_PNG, _EXIF = b"\x89PNG", b"Exif\0\0"
_BGRA_MASKS = bytes.fromhex("0000ff00 00ff0000 ff00")
_EXIF_BYTES = 1 << 16  # the most that a JPEG segment holds
_JPEG_HEAD = 4 * _EXIF_BYTES
_ORIENTATION_TAG = 0x0112
_DECODING_ERRORS = (
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
    tf.errors.UnknownError,
    FileError,
)

Decoder = Callable[[tf.Tensor], tf.Tensor]  # from a file's bytes


class Decoded(NamedTuple):
    pixels: tf.Tensor  # upright RGB [h, w, 3], or one black pixel if there is an error
    error: tf.Tensor  # one of `ERRORS`


def decode(encoded: tf.Tensor, bit_depth: int = FULL_DEPTH) -> tf.Tensor:
    """Upright RGB [h, w, 3] from the bytes of an image file. It may call Pillow.

    `bit_depth` is how many bits of a 16-bit file are in use.
    """
    encoded = tf.convert_to_tensor(encoded)

    def through_pillow() -> tf.Tensor:
        read = partial(_pillow, bit_depth)
        pixels, turn = tf.numpy_function(read, [encoded], [tf.uint8, tf.int32], stateful=False)
        return _turned(tf.ensure_shape(pixels, [None, None, 3]), tf.ensure_shape(turn, []))

    return _decode(encoded, bit_depth, lambda decoder: decoder(encoded), through_pillow)


def decode_in_graph(encoded: tf.Tensor, bit_depth: int = FULL_DEPTH) -> Decoded:
    """`decode` in stock operations alone, for a SavedModel. No file makes it fail."""
    nothing = np.zeros((0, 0, 3), "uint8")

    def run(decoder: Decoder) -> tf.Tensor:
        return _attempted(decoder, encoded, nothing)

    def read() -> tf.Tensor:
        return _decode(encoded, bit_depth, run, lambda: _decode_bmp_or_gif(encoded, run))

    error = _refusal(encoded)
    is_refused = tf.not_equal(error, "")
    pixels = tf.cond(is_refused, lambda: tf.constant(nothing), read)
    return tf.cond(
        tf.size(pixels) > 0,
        lambda: Decoded(pixels, error),
        lambda: Decoded(tf.zeros((1, 1, 3), tf.uint8), tf.where(is_refused, error, DAMAGED)),
    )


def size_error(sides: tf.Tensor) -> tf.Tensor:
    """Why an image of these two sides is refused, or ""."""
    sides = tf.cast(sides, tf.float64)  # a PNG's could overflow an integer
    too_long = tf.where(tf.reduce_max(sides) > MAX_SIDE, TOO_LONG, "")
    return tf.where(tf.reduce_prod(sides) > MAX_PIXELS, TOO_LARGE, too_long)


def _attempted(decoder: Decoder, encoded: tf.Tensor, fallback: np.ndarray) -> tf.Tensor:
    """`decoder(encoded)`, or `fallback` if that fails. Only tf.data can catch an error in a graph.

    It sets the function up anew in each call, so that is quick only for a few operations.
    """
    with tf.device("CPU"):
        files = tf.data.Dataset.from_tensors(encoded)
        results = files.map(tf.autograph.experimental.do_not_convert(decoder)).ignore_errors()
        results = results.concatenate(tf.data.Dataset.from_tensors(fallback))
        return results.take(1).get_single_element()


def _refusal(encoded: tf.Tensor) -> tf.Tensor:
    """Why the graph will not decode this file, from its header alone, or ""."""
    head, sides = _bytes(encoded, 0, 64), _stated_sides(encoded)
    plain = _has(head, 30, b"\0") | _has(head, 54, _BGRA_MASKS)
    bmp = _has(head, 0, b"BM") & (head[14] >= 40) & plain & _is_any(head[28], 8, 24, 32)
    known = tf.io.is_jpeg(encoded) | _has(head, 0, _PNG) | _is_still_webp(head)
    known |= bmp | _has(head, 0, b"GIF8")
    error = tf.where(tf.reduce_min(sides) > 0, size_error(sides), DAMAGED)
    return tf.where(known, error, UNREADABLE)


def _decode(
    encoded: tf.Tensor,
    bit_depth: int,
    run: Callable[[Decoder], tf.Tensor],
    otherwise: Callable[[], tf.Tensor],
) -> tf.Tensor:
    """`run` applies a decoder to `encoded`."""

    def jpeg() -> tf.Tensor:
        image = tf.cond(
            _has_jpeg_end(encoded), lambda: run(_decode_jpeg), lambda: run(_decode_endless_jpeg)
        )
        return _turned(image, _orientation(tf.strings.substr(encoded, 0, _JPEG_HEAD), _EXIF))

    def high_bytes() -> tf.Tensor:
        return run(lambda file: tf.io.decode_png(file, 3))

    def scaled(file: tf.Tensor) -> tf.Tensor:
        values = tf.cast(tf.io.decode_png(file, 3, tf.uint16), tf.int32)
        return tf.cast(tf.minimum(values // 2 ** (bit_depth - 8), 255), tf.uint8)

    def png() -> tf.Tensor:
        if bit_depth == FULL_DEPTH:
            image = high_bytes()
        else:
            is_deep = tf.equal(_bytes(encoded, 24, 1)[0], FULL_DEPTH)
            image = tf.cond(is_deep, lambda: run(scaled), high_bytes)
        return _turned(image, _orientation(encoded, b"eXIf"))

    def webp() -> tf.Tensor:
        # TensorFlow decodes a WebP only to the number of channels that the file has.
        image = run(lambda file: _decode_any(file, 0))
        return _turned(image, _orientation(encoded, b"EXIF", skip=4))

    def other() -> tf.Tensor:
        head = _bytes(encoded, 0, 32)
        return tf.case([(_has(head, 0, _PNG), png), (_is_still_webp(head), webp)], otherwise)

    return tf.ensure_shape(tf.cond(tf.io.is_jpeg(encoded), jpeg, other), [None, None, 3])


def _decode_jpeg(encoded: tf.Tensor) -> tf.Tensor:
    # The default method is less exact, and gives other pixels than Pillow and OpenCV do.
    return tf.io.decode_jpeg(encoded, 3, dct_method="INTEGER_ACCURATE")


def _has_jpeg_end(encoded: tf.Tensor) -> tf.Tensor:
    """Whether the marker follows the start of the last scan. Phones append more data after it."""
    last_scan = tf.raw_ops.StringSplitV2(input=[encoded], sep=b"\xff\xda").values[-1:]
    return tf.size(tf.raw_ops.StringSplitV2(input=last_scan, sep=JPEG_END).values) > 1


def _decode_endless_jpeg(encoded: tf.Tensor) -> tf.Tensor:
    """It fails if more than the end marker is missing."""
    image, other = (_decode_jpeg(encoded + ending) for ending in JPEG_ENDINGS)
    with tf.control_dependencies([tf.Assert(tf.reduce_all(tf.equal(image, other)), [DAMAGED])]):
        return tf.identity(image)


def _is_still_webp(head: tf.Tensor) -> tf.Tensor:
    animated = _has(head, 12, b"VP8X") & (tf.bitwise.bitwise_and(head[20], 2) > 0)
    return _has(head, 0, b"RIFF") & _has(head, 8, b"WEBP") & ~animated


def _decode_bmp_or_gif(encoded: tf.Tensor, run: Callable[[Decoder], tf.Tensor]) -> tf.Tensor:
    head = _bytes(encoded, 0, 32)

    def indexed() -> tf.Tensor:  # TensorFlow skips the palette
        palette = tf.reshape(_bytes(encoded, 14 + tf.cast(head[14], tf.int32), 1024), [256, 4])
        indices = run(lambda file: _decode_any(file, 0))[..., 0]
        return tf.gather(palette[:, 2::-1], tf.cast(indices, tf.int32))

    has_palette = _has(head, 0, b"BM") & tf.equal(head[28], 8)
    return tf.cond(has_palette, indexed, lambda: run(lambda file: _decode_any(file, 3)))


def _decode_any(encoded: tf.Tensor, channels: int) -> tf.Tensor:
    return tf.io.decode_image(encoded, channels, expand_animations=False)[..., :3]


def _has(head: tf.Tensor, offset: int, text: bytes) -> tf.Tensor:
    return tf.reduce_all(tf.equal(head[offset : offset + len(text)], list(text)))


def _pillow(bit_depth: int, encoded: bytes | np.ndarray) -> tuple[np.ndarray, np.int32]:
    file = np.asarray(encoded, object).item()
    with open_image(Path("image"), file) as image:
        return stored_pixels(image, bit_depth, file), np.int32(orientation(image))


def _bytes(text: tf.Tensor, start: tf.Tensor | int, count: int) -> tf.Tensor:
    """[count] uint8, with zeros past the end of `text`."""
    start = tf.minimum(start, tf.strings.length(text))
    return tf.io.decode_raw(tf.strings.substr(text, start, count), tf.uint8, fixed_length=count)


def _stated_sides(encoded: tf.Tensor) -> tf.Tensor:
    """The two sides, in either order, from the header alone. 0 if the graph cannot read it."""

    def from_first_bytes() -> tf.Tensor:
        head = _bytes(encoded, 0, 32)

        def sides(*places: list[int]) -> tf.Tensor:
            """A number from each list of bytes, which has the lowest byte first."""
            digits = tf.cast(tf.gather(head, places), tf.int64)
            return tf.reduce_sum(digits * 256 ** np.arange(len(places[0])), axis=1)

        bmp = sides([18, 19, 20, 21], [22, 23, 24, 25])
        kinds = {
            (0, _PNG): sides([19, 18, 17, 16], [23, 22, 21, 20]),
            (0, b"GIF8"): sides([6, 7], [8, 9]),
            (0, b"BM"): tf.minimum(bmp, 2**32 - bmp),  # a negative height means top row first
            (8, b"WEBPVP8 "): sides([26, 27], [28, 29]) % 2**14,
            (8, b"WEBPVP8L"): sides([21, 22, 23, 24]) // [1, 2**14] % 2**14 + 1,
            (8, b"WEBPVP8X"): sides([24, 25, 26], [27, 28, 29]) + 1,
        }
        is_kind = tf.stack([_has(head, *mark) for mark in kinds])
        return tf.reduce_sum(tf.stack([*kinds.values()])[is_kind], axis=0)

    def from_jpeg() -> tf.Tensor:
        unknown = np.zeros(2, "int64")
        return _attempted(lambda f: tf.io.extract_jpeg_shape(f, tf.int64)[:2], encoded, unknown)

    return tf.cond(tf.io.is_jpeg(encoded), from_jpeg, from_first_bytes)


def _turned(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def turned() -> tf.Tensor:
        swapped = tf.cond(orientation >= 5, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
        flips = tf.stack([_is_any(orientation, 3, 4, 7, 8), _is_any(orientation, 2, 3, 6, 7)])
        return tf.reverse(swapped, tf.where(flips)[:, 0])

    return tf.cond((orientation > 1) & (orientation <= 8), turned, lambda: image)


def _is_any(value: tf.Tensor, *options: int | bytes) -> tf.Tensor:
    return tf.reduce_any(tf.equal(value[..., None], options), axis=-1)


def _orientation(encoded: tf.Tensor, marker: bytes, skip: int = 0) -> tf.Tensor:
    """The EXIF orientation, or 0 if there is none. TensorFlow's decoders ignore it.

    EXIF data is a small TIFF file, which starts `skip` bytes after `marker`.
    """
    parts = tf.strings.split([encoded], marker).values[1:]

    def read() -> tf.Tensor:
        def cut(start: tf.Tensor | int, count: int) -> tf.Tensor:
            start = tf.minimum(start, tf.strings.length(parts))
            return tf.strings.substr(parts, start, tf.fill(tf.shape(parts), count))

        # Compressed pixels can spell a marker by chance, but not a TIFF header too.
        starts = skip + len(_EXIF) * tf.cast(tf.equal(cut(skip, len(_EXIF)), _EXIF), tf.int32)
        found = cut(starts, _EXIF_BYTES)[_is_any(cut(starts, 4), b"II*\0", b"MM\0*")]
        tiff = _bytes(tf.concat([found, [b""]], axis=0)[0], 0, _EXIF_BYTES)
        little_endian = tf.equal(tiff[0], ord("I"))

        def uint16(offset: tf.Tensor) -> tf.Tensor:
            offset = tf.minimum(offset, _EXIF_BYTES - 2)
            first, second = (tf.cast(tf.gather(tiff, offset + n), tf.int32) for n in (0, 1))
            return tf.where(little_endian, first + 256 * second, 256 * first + second)

        directory = uint16(tf.where(little_endian, 4, 6))  # the low half of a 32-bit offset
        entries = directory + 2 + 12 * tf.range(uint16(directory))
        # The value should have 16 bits. Some writers give it 32, of which one half is 0.
        is_long = tf.equal(uint16(entries + 2), 4)
        values = uint16(entries + 8) + tf.where(is_long, uint16(entries + 10), 0)
        values = tf.where(tf.equal(uint16(entries), _ORIENTATION_TAG), values, 0)
        return tf.reduce_max(tf.concat([values, [0]], axis=0))

    return tf.cond(tf.size(parts) > 0, read, lambda: 0)


@contextmanager
def naming_bad_images(paths: Iterable[Path]) -> Iterator[None]:
    """If TensorFlow fails on an image, find out which: its own errors do not name the file."""
    try:
        yield
    except _DECODING_ERRORS:
        for path in paths:
            try:
                decode(tf.io.read_file(str(path)))
            except (tf.errors.OpError, FileError) as error:
                raise InputError(f"{path}: {DAMAGED}") from error
        raise


def pixels_of(source: Path | np.ndarray, bit_depth: int = FULL_DEPTH) -> tf.Tensor:
    if not isinstance(source, Path):
        return upright_pixels(source, bit_depth)
    encoded = read_bytes(source)
    with open_image(source, encoded):  # refuses what is not an image, or is too large
        pass
    with naming_bad_images([source]):
        return decode(tf.constant(encoded), bit_depth)
