"""Decoding each image of a dataset once, to learn its size and whether it is whole."""

import hashlib
import io
import json
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import joblib
from PIL import Image, ImageFile
from tqdm import tqdm

from kdet.pipelines.datasets.near_duplicates import thumbnail
from kdet.pipelines.images.pillow_files import (
    FULL_DEPTH,
    JPEG_END,
    deep_pixels,
    eight_bits,
    open_image,
    orientation,
    turned_size,
    with_end_marker,
)
from kdet.storage.atomic import replacing
from kdet.storage.cache import cache_folder
from kdet.storage.reading import FileError, read_bytes

END_MARKERS = {"JPEG": JPEG_END, "MPO": JPEG_END, "PNG": b"\0\0\0\0IEND\xaeB`\x82"}
CHUNK = 256  # images that a worker takes at once
MANY_IMAGES = 5000  # with this many, processes are worth the time that they take to start


class Scan(NamedTuple):
    fault: str  # why the image cannot be used, if so
    height: int = 0  # upright
    width: int = 0
    orientation: int = 1
    digest: str = ""  # of the file's bytes
    thumbnail: str = ""
    bit_depth: int = 0  # that its values need, if the file has 16 bits


def scan_images(paths: Iterable[Path], dataset: Path) -> dict[Path, Scan]:
    """Results are cached for each `dataset`, and stand until a file is written to."""
    key = hashlib.sha256(os.fsencode(dataset.resolve())).hexdigest()[:32]
    file = cache_folder("scans-3") / f"{key}.json"
    known: dict[str, Scan] = {}
    with suppress(OSError, ValueError, TypeError, AttributeError):
        known = {stamp: Scan(*row) for stamp, row in json.loads(file.read_bytes()).items()}

    scans, stamps = {}, {}
    for path in paths:
        try:
            status = path.stat()
        except (OSError, ValueError):
            scans[path] = Scan("the image is missing")
        else:
            times = f"{status.st_mtime_ns}:{status.st_ctime_ns}"
            stamps[path] = f"{status.st_size}:{times}:{os.path.abspath(path)}"
    new = {stamp: os.path.abspath(path) for path, stamp in stamps.items() if stamp not in known}
    if new:
        known |= zip(new, _scan_all(list(new.values())), strict=True)
        # Faults are not cached, since one may be temporary, as on a network drive.
        whole = {stamp: known[stamp] for stamp in stamps.values() if not known[stamp].fault}
        with suppress(OSError), replacing(file) as partial:  # the cache is optional
            partial.write_text(json.dumps(whole))
    return scans | {path: known[stamp] for path, stamp in stamps.items()}


def _scan_all(paths: list[str]) -> list[Scan]:
    count = min(math.ceil(len(paths) / CHUNK), joblib.cpu_count())
    kind = "processes" if len(paths) >= MANY_IMAGES else "threads"
    workers = joblib.Parallel(count, prefer=kind, batch_size=CHUNK, return_as="generator")
    scans = workers(joblib.delayed(_scan)(Path(path)) for path in paths)
    return list(tqdm(scans, "Checking images", len(paths), leave=False, disable=None, delay=1))


def _scan(path: Path) -> Scan:
    try:
        encoded = read_bytes(path) if path.is_file() else b""
        finished = with_end_marker(encoded)
        with open_image(path, finished) as image:
            stored = (image.height, image.width)
            if not _is_whole(image, finished):
                return Scan("the image is truncated or damaged")
            turn, depth = orientation(image), 0
            shown: Image.Image = image
            if (deep := deep_pixels(image, finished)) is not None:
                depth = _depth_for(int(deep.max()))
                if depth < FULL_DEPTH:
                    shown = Image.fromarray(eight_bits(deep, depth))
            small = thumbnail(shown)
    except FileError as error:
        return Scan(error.cause)
    digest = hashlib.sha256(encoded).hexdigest()[:24]
    return Scan("", *turned_size(stored, turn), turn, digest, small, depth)


def _depth_for(brightest: int) -> int:
    """Cameras give 8, 10, 12, 14 or 16 bits."""
    return max(2 * math.ceil(brightest.bit_length() / 2), 8)


def _is_whole(image: ImageFile.ImageFile, encoded: bytes) -> bool:
    """Whether the image decodes. TensorFlow also needs its end marker and a PNG's checksums."""
    assert image.fp is not None
    end = END_MARKERS.get(image.format or "", b"")
    if encoded.rfind(end, image.fp.tell()) < 0:  # past the header, which may hold a thumbnail
        return False
    try:
        image.draft("L", (1, 1))  # a JPEG is still read to its end, at an eighth of the size
        image.load()
        if image.format == "PNG":
            Image.open(io.BytesIO(encoded), formats=["PNG"]).verify()
    except (OSError, SyntaxError, ValueError, EOFError):
        return False
    return True
