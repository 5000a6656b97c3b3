"""The pictures that users pass in: files, folders, arrays and Pillow images."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps

from kdet.errors import InputError
from kdet.pipelines.image_files import find_images, open_image, stored_pixels
from kdet.pipelines.images import decode
from kdet.reading import StrPath

Source = StrPath | np.ndarray


def pixels_of(source: Path | np.ndarray) -> tf.Tensor:
    return decode(tf.constant(source.read_bytes())) if isinstance(source, Path) else source


def expand(images: Source | Iterable[Source]) -> list[Path | np.ndarray]:
    single = isinstance(images, str | os.PathLike | Image.Image)
    items: Any = [images] if single or getattr(images, "ndim", 4) < 4 else images
    sources: list[Path | np.ndarray] = []
    for item in items:
        if isinstance(item, str | os.PathLike):
            sources += _files(Path(item))
            continue
        if isinstance(item, Image.Image):
            item = stored_pixels(ImageOps.exif_transpose(item))
        array = np.asarray(item)
        if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
            raise InputError(
                f"an image array must be uint8 RGB [h, w, 3], not {array.dtype} {list(array.shape)}"
            )
        sources.append(array)
    return sources


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    files = find_images(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path}: there are no images in this folder")
    for file in files:
        with open_image(file):  # refuses what is not an image before any work is done
            pass
    return files
