"""Images that lie inside a label file. They go into the cache, to be files like all others."""

import re
from pathlib import Path

from kdet.errors import InputError
from kdet.pipelines.datasets.formats.layout import path_parts
from kdet.storage.atomic import replacing
from kdet.storage.cache import cache_folder, file_key

CACHE = "embedded-1"


def place_for(file: Path, number: int, name: str) -> Path:
    """Where the cache keeps an image of `file`. `name` is what the file calls it, if anything."""
    safe = re.sub(r"[^\w .()+-]|^\.", "_", path_parts(name)[-1][-60:]) or f"{number}.jpg"
    return cache_folder(CACHE) / file_key(file) / str(number) / safe


def is_unpacked(image: Path) -> bool:
    return image.is_relative_to(cache_folder(CACHE))


def unpack(encoded: bytes, image: Path) -> None:
    if image.exists():
        return
    try:
        with replacing(image) as partial:
            partial.write_bytes(encoded)
    except OSError as error:
        raise InputError(
            f"{image}: cannot unpack the dataset's images here: {error.strerror}; "
            "set KDET_CACHE to a folder with room for them"
        ) from error
