"""Finding image files, and reading their size without decoding them."""

from pathlib import Path

from PIL import ExifTags, Image, UnidentifiedImageError

from kdet.errors import InputError
from kdet.pipelines.files import visible_files
from kdet.reading import reading

DECODABLE = {"JPEG", "MPO", "PNG", "BMP", "GIF", "WEBP"}
# Formats that cannot be decoded are listed too, so that they are refused and not passed over.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".heic", ".avif", ".jp2", ".ppm", ".pgm", ".dng"),
}


def find_images(folder: Path) -> list[Path]:
    return visible_files(folder, SUFFIXES)


def upright_size(path: Path) -> tuple[int, int]:
    """Height and width as `images.decode` gives them: a JPEG's EXIF orientation is applied."""
    with reading(path, "image data"):
        try:
            image = Image.open(path)
        except UnidentifiedImageError as error:
            raise InputError(f"{path}: not a JPEG, PNG, BMP, GIF or WebP image") from error
        except Image.DecompressionBombError as error:
            raise InputError(f"{path}: {error}") from error
        with image:
            if image.format not in DECODABLE:
                raise InputError(f"{path}: {image.format} is not supported; convert it to PNG")
            if image.format == "BMP" and image.mode in ("1", "P"):  # TensorFlow skips the palette
                raise InputError(f"{path}: BMP with a palette is not supported; convert it to PNG")
            if image.format == "WEBP" and getattr(image, "is_animated", False):
                raise InputError(f"{path}: animated WebP is not supported; convert it to PNG")
            exif = Image.Exif()
            if image.format in ("JPEG", "MPO"):
                exif.load(image.info.get("exif", b""))
            on_its_side = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return image.size if on_its_side else (image.height, image.width)
