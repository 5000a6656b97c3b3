"""Video files in and out, through OpenCV. Frames are upright RGB."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kdet.storage.reading import FileError

log = logging.getLogger(__name__)

SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"}


def read_frames(path: Path, start: int = 0) -> Iterator[np.ndarray]:
    import cv2  # slow to import

    with _opened(path) as video:
        if start:
            video.set(cv2.CAP_PROP_POS_FRAMES, start)
        count, frame = start, video.read()[1]
        if frame is None:
            raise FileError(path, "not a video, or a damaged one")
        while frame is not None:
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            count, frame = count + 1, video.read()[1]
        stated = video.get(cv2.CAP_PROP_FRAME_COUNT)
        if count < 0.95 * stated - 2:  # some containers only estimate their count
            log.warning("%s: ends after %d of %d frames, so may be damaged", path, count, stated)


@contextmanager
def video_writer(
    path: Path, like: Path, size: tuple[int, int]
) -> Iterator[Callable[[np.ndarray], None]]:
    """Writes frames of `size` as MPEG-4 without sound, at the frame rate of `like`."""
    import cv2

    with _opened(like) as video:
        rate = video.get(cv2.CAP_PROP_FPS)
    codec = cv2.VideoWriter.fourcc(*"mp4v")
    writer = cv2.VideoWriter(_name(path), cv2.CAP_FFMPEG, codec, rate, size[::-1])
    try:
        if not writer.isOpened():
            raise FileError(path, "cannot write this video; add --no-pictures")
        yield lambda frame: writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    finally:
        writer.release()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import cv2

    video = cv2.VideoCapture(_name(path), cv2.CAP_FFMPEG)
    try:
        yield video
    finally:
        video.release()


def _name(path: Path) -> Any:
    """OpenCV may take a relative path for a URL, and crashes on a `str` that is not UTF-8."""
    return os.fsencode(path.absolute())
