"""Image files through Pillow: finding them, their size, and the kinds that TensorFlow lacks."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from kdet.storage.paths import visible_files
from kdet.storage.reading import FileError, read_bytes, reading

MAX_PIXELS = 160_000_000  # TensorFlow's JPEG decoder stops at 179 million
TOO_LARGE = f"the image has more than the limit of {MAX_PIXELS // 10**6} megapixels"
MAX_SIDE = 100_000  # resizing takes memory for each row and column, however thin the image is
TOO_LONG = f"the image has a side of more than the limit of {MAX_SIDE:,} pixels"

# Pillow knows more formats, but they include EPS, which it reads by running the file as a program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "JPEG2000", "AVIF")
# HEIC and DNG are listed too, so that they are reported and not passed over.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".heic", ".avif", ".jp2", ".ppm", ".pgm", ".dng"),
}

FULL_DEPTH = 16  # bits
JPEG_END = b"\xff\xd9"
# A JPEG that lacks its end marker is whole if it gives the same pixels with either ending. One
# that was cut short reads the filler as pixels.
JPEG_ENDINGS = (JPEG_END, b"\x5a\xc3\xe7" * 32 + JPEG_END)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides


def find_images(folder: Path) -> list[Path]:
    return visible_files(folder, SUFFIXES)


@contextmanager
def open_image(path: Path, encoded: bytes | None = None) -> Iterator[ImageFile.ImageFile]:
    """The image at `path`, or in its bytes, not yet decoded. Errors within name the file."""
    with reading(path, "image data", EOFError, IndexError, RuntimeError, struct.error):
        try:
            image = Image.open(path if encoded is None else io.BytesIO(encoded), formats=FORMATS)
        except UnidentifiedImageError as error:
            raise FileError(path, "not a JPEG, PNG, BMP, GIF, WebP or TIFF image") from error
        except Image.DecompressionBombError as error:
            raise FileError(path, TOO_LARGE) from error
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise FileError(path, TOO_LARGE)
            if max(image.size) > MAX_SIDE:
                raise FileError(path, TOO_LONG)
            if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
                cause = "signed or 32-bit pixels have no set range; save 8 or 16 bits"
                raise FileError(path, cause)
            yield image


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8, that is still to be applied. Pillow turns a TIFF itself."""
    if image.format == "PNG":
        image.load()  # the tag may follow the pixels
    if "exif" not in image.info:
        return 1
    exif = Image.Exif()
    with suppress(SyntaxError, struct.error):  # damaged metadata does not spoil the picture
        exif.load(image.info["exif"])
    value = exif.get(ExifTags.Base.Orientation)
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def turned_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation >= 5 else size


def upright_size(path: Path) -> tuple[int, int]:
    """Height and width as `decoding.decode` gives them."""
    with open_image(path) as image:
        return turned_size((image.height, image.width), orientation(image))


def with_end_marker(encoded: bytes) -> bytes:
    """The file as it is, unless it is a JPEG that lacks only its end marker."""
    if not encoded.startswith(b"\xff\xd8") or encoded.rfind(JPEG_END) > encoded.rfind(b"\xff\xda"):
        return encoded
    with suppress(FileError):
        pixels = []
        for ending in JPEG_ENDINGS:
            with open_image(Path("image"), encoded + ending) as image:
                pixels.append(image.tobytes())
        if pixels[0] == pixels[1]:
            return encoded + JPEG_END
    return encoded


def deep_pixels(image: Image.Image, encoded: bytes = b"") -> np.ndarray | None:
    """uint16 RGB [h, w, 3] if the image has 16 bits. A colour image needs its file's bytes."""
    if image.mode.startswith("I"):
        grey = np.asarray(image).astype(np.uint16)
        return np.broadcast_to(grey[..., None], (*grey.shape, 3))
    is_deep_png = image.format == "PNG" and encoded[24:25] == b"\x10"
    tags = image.tag_v2 if isinstance(image, TiffImageFile) and encoded else {}
    if not is_deep_png and tags.get(ExifTags.Base.BitsPerSample, ())[:1] != (16,):
        return None
    import cv2  # slow to import. Pillow keeps only the high bytes of colour

    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    return pixels[..., ::-1] if pixels is not None and pixels.dtype == np.uint16 else None


def eight_bits(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """The highest 8 of `bit_depth` bits. Values past that range become white."""
    return np.minimum(pixels >> (bit_depth - 8), 255).astype(np.uint8)


def stored_pixels(
    image: Image.Image, bit_depth: int = FULL_DEPTH, encoded: bytes = b""
) -> np.ndarray:
    """uint8 RGB [h, w, 3] as TensorFlow's decoders give it, without alpha."""
    if (deep := deep_pixels(image, encoded)) is not None:
        return eight_bits(deep, bit_depth)
    if image.format == "GIF":  # transparent pixels become black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def upright_pixels(source: Path | np.ndarray, bit_depth: int = FULL_DEPTH) -> np.ndarray:
    """What `decoding.pixels_of` gives, without TensorFlow."""
    if not isinstance(source, Path):
        return eight_bits(source, bit_depth) if source.dtype == np.uint16 else source
    encoded = with_end_marker(read_bytes(source))
    with open_image(source, encoded) as image:
        pixels, turn = stored_pixels(image, bit_depth, encoded), orientation(image)
    if turn >= 5:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]
