"""The pictures that users pass in: files, folders, patterns, videos, cameras and arrays."""

import glob
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from kdet.errors import InputError
from kdet.evaluation.types import Detections
from kdet.pipelines.datasets.formats.predicted import OUTPUT_MARK
from kdet.pipelines.images import pillow_files, video
from kdet.pipelines.images.live import LiveSource
from kdet.pipelines.images.pillow_files import stored_pixels
from kdet.pipelines.images.tiles import Size
from kdet.storage.paths import visible_files
from kdet.storage.reading import StrPath

log = logging.getLogger(__name__)

Source = StrPath | np.ndarray | int  # a number is a camera

SUFFIXES = pillow_files.SUFFIXES | video.SUFFIXES


class Picture(NamedTuple):
    source: Path | np.ndarray  # a file, or pixels
    optional: bool = False  # if it cannot be read, say so and go on
    video: Path | LiveSource | None = None
    frame: int | None = None  # in that video, from 0
    stem: str = "image"  # for the files that are written about it
    folders: tuple[str, ...] = ()  # that lead to it from the folder that was given
    time: float | None = None  # of a frame, in seconds

    def fail(self, error: InputError) -> None:
        if not self.optional:
            raise error
        log.warning("Passed over %s", error)


class Found(NamedTuple):
    picture: Picture
    size: Size  # upright
    detections: Detections


def expand(images: Source | Iterable[Source]) -> list[Picture]:
    """What a folder or a pattern holds is optional. Videos stay whole until `frames_of`."""
    single = isinstance(images, int | str | os.PathLike | Image.Image)
    items: Any = [images] if single or getattr(images, "ndim", 4) < 4 else images
    pictures: list[Picture] = []
    homes = set()
    for item in items:
        if live := LiveSource.named_by(item):
            raise InputError(f"{live} may never end, so give it alone, to a streaming prediction")
        if isinstance(item, str | os.PathLike):
            pictures += _files(item)
            homes.add(_home(Path(item)))
        else:
            pictures.append(Picture(_pixels(item)))
    return _with_folders(_with_stems(pictures), homes)


def _pixels(item: Any) -> np.ndarray:
    """RGB [h, w, 3]. 16 bits stay, since it is the model that has their scale."""
    if isinstance(item, Image.Image):
        item = ImageOps.exif_transpose(item)
        deep = pillow_files.deep_pixels(item)
        item = stored_pixels(item) if deep is None else deep
    array = np.asarray(item)
    is_grey = array.ndim == 2 or array.shape[2:] == (1,)
    is_picture = array.size > 0 and (is_grey or array.shape[2:] == (3,))
    if not is_picture or array.dtype not in (np.uint8, np.uint16):
        raise InputError(
            "an image array must be uint8 RGB [h, w, 3] or grey [h, w], or the same in uint16, "
            f"not {array.dtype} {list(array.shape)}"
        )
    return np.dstack([array] * 3) if is_grey else array


def _home(given: Path) -> str:
    """The folder that is given, or the one that holds the file or all of a pattern's matches."""
    return os.path.abspath(next(path for path in (given, *given.parents) if os.path.isdir(path)))


def _with_folders(pictures: list[Picture], homes: set[str]) -> list[Picture]:
    """Each file gets its folder's path from the innermost folder that holds all `homes`."""
    parents = {p.source.parent for p in pictures if isinstance(p.source, Path)}
    if not parents:
        return pictures
    whole = {parent: Path(os.path.abspath(parent)) for parent in parents}
    try:
        root = os.path.commonpath([*homes, *map(str, whole.values())])
    except ValueError:  # they are on several drives
        return pictures
    below = {parent: path.relative_to(root).parts for parent, path in whole.items()}
    return [
        p._replace(folders=below[p.source.parent]) if isinstance(p.source, Path) else p
        for p in pictures
    ]


def _with_stems(pictures: list[Picture]) -> list[Picture]:
    """If two files share a stem, all take their path from the common folder, or its suffix too."""
    paths = {
        p.source: Path(os.path.abspath(p.source)) for p in pictures if isinstance(p.source, Path)
    }
    stems = {path: path.stem for path in paths}
    for keep_suffix in (False, True):
        if len(set(stems.values())) < len(set(paths.values())):
            root = os.path.commonpath([path.parent for path in paths.values()])
            below = {path: whole.relative_to(root) for path, whole in paths.items()}
            stems = {
                k: (p if keep_suffix else p.with_suffix("")).as_posix() for k, p in below.items()
            }
    return [p._replace(stem=stems[p.source]) if isinstance(p.source, Path) else p for p in pictures]


def frames_of(pictures: Iterable[Picture | None]) -> Iterator[Picture | None]:
    """Each video becomes its frames. A None, which marks a pause, passes through."""
    for picture in pictures:
        if picture is None:
            yield None
            continue
        if not (isinstance(path := picture.source, Path) and path.suffix.lower() in video.SUFFIXES):
            yield picture
            continue
        try:
            for pixels, number, time in video.timed_frames(path):
                yield picture._replace(source=pixels, video=path, frame=number, time=time)
        except InputError as error:
            picture.fail(error)


def live_frames(source: LiveSource) -> Iterator[Picture | None]:
    """With a pause after each, so that no frame is taken before the model is free for it."""
    for pixels, number, time in source.frames():
        yield Picture(pixels, video=source, frame=number, stem=source.stem, time=time)
        yield None


def _files(given: StrPath) -> list[Picture]:
    if given == "":
        raise InputError("a path is empty")
    if (path := Path(given)).is_dir():
        files = visible_files(path, SUFFIXES)
        folders = {folder for file in files for folder in file.relative_to(path).parents[:-1]}
        outputs = {path / folder for folder in folders if (path / folder / OUTPUT_MARK).exists()}
        files = [file for file in files if outputs.isdisjoint(file.parents)]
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
