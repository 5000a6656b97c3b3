"""The pictures that users pass in: files, folders, patterns, videos, arrays and Pillow images."""

import glob
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps

from kdet.errors import InputError
from kdet.pipelines import image_files, video
from kdet.pipelines.files import visible_files
from kdet.pipelines.image_files import open_image, stored_pixels
from kdet.pipelines.images import decode, naming_bad_images
from kdet.reading import StrPath, read_bytes

log = logging.getLogger(__name__)

Source = StrPath | np.ndarray

SUFFIXES = image_files.SUFFIXES | video.SUFFIXES


class Picture(NamedTuple):
    source: Path | np.ndarray  # a file, or pixels
    optional: bool = False  # if it cannot be read, say so and go on
    video: Path | None = None
    frame: int | None = None  # in that video, from 0

    def fail(self, error: InputError) -> None:
        if not self.optional:
            raise error
        log.warning("Passed over %s", error)


def pixels_of(source: Path | np.ndarray) -> tf.Tensor:
    if not isinstance(source, Path):
        return source
    encoded = read_bytes(source)
    with open_image(source, encoded):  # refuses what is not an image, or is too large
        pass
    with naming_bad_images([source]):
        return decode(tf.constant(encoded))


def expand(images: Source | Iterable[Source]) -> list[Picture]:
    """What a folder or a pattern holds is optional. Videos stay whole until `frames_of`."""
    single = isinstance(images, str | os.PathLike | Image.Image)
    items: Any = [images] if single or getattr(images, "ndim", 4) < 4 else images
    pictures: list[Picture] = []
    for item in items:
        if isinstance(item, str | os.PathLike):
            pictures += _files(Path(item))
            continue
        if isinstance(item, Image.Image):
            item = stored_pixels(ImageOps.exif_transpose(item))
        array = np.asarray(item)
        if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
            raise InputError(
                f"an image array must be uint8 RGB [h, w, 3], not {array.dtype} {list(array.shape)}"
            )
        pictures.append(Picture(array))
    return pictures


def frames_of(pictures: Iterable[Picture]) -> Iterator[Picture]:
    for picture in pictures:
        if not (isinstance(path := picture.source, Path) and path.suffix.lower() in video.SUFFIXES):
            yield picture
            continue
        try:
            for number, frame in enumerate(video.read_frames(path)):
                yield Picture(frame, video=path, frame=number)
        except InputError as error:
            picture.fail(error)


def _files(path: Path) -> list[Picture]:
    if path.is_dir():
        files = visible_files(path, SUFFIXES)
    elif path.exists():
        return [Picture(path)]
    elif glob.escape(str(path)) != str(path):
        matches = map(Path, sorted(glob.iglob(str(path), recursive=True)))
        files = [file for file in matches if file.suffix.lower() in SUFFIXES and file.is_file()]
    else:
        raise InputError(f"{path}: no such file or folder")
    if not files:
        raise InputError(f"{path}: there are no images or videos here")
    return [Picture(file, optional=True) for file in files]
