"""Video files in and out, through OpenCV. Frames are upright RGB."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kdet.storage.reading import FileError

log = logging.getLogger(__name__)

SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"}
USUAL_RATE = 25  # for a video that states none
MOST_TICKS = 65_535  # in a second of MPEG-4, where a frame lasts a whole number of them


class Frame(NamedTuple):
    pixels: np.ndarray
    number: int  # from 0
    time: float  # in seconds from the start


def read_frames(path: Path, start: int = 0) -> Iterator[np.ndarray]:
    return (frame.pixels for frame in timed_frames(path, start))


def timed_frames(path: Path, start: int = 0) -> Iterator[Frame]:
    import cv2  # slow to import

    with _opened(path) as video:
        if start:
            video.set(cv2.CAP_PROP_POS_FRAMES, start)
        count, frame = start, video.read()[1]
        if frame is None:
            raise FileError(path, "not a video, or a damaged one")
        time = None
        while frame is not None:
            time = time_of_frame(video, time)
            yield Frame(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), count, time)
            count, frame = count + 1, video.read()[1]
        stated = video.get(cv2.CAP_PROP_FRAME_COUNT)
        if count < 0.95 * stated - 2:  # some containers only estimate their count
            log.warning("%s: ends after %d of %d frames, so may be damaged", path, count, stated)


def time_of_frame(video: Any, before: float | None) -> float:
    """The seconds into a recording of the frame just read. `before` is the previous frame's.

    A phone's video has no steady rate, so the rate serves only where a frame has no time stamp.
    """
    import cv2

    stamp = max(video.get(cv2.CAP_PROP_POS_MSEC) / 1000, 0.0)
    if before is None or stamp > before:
        return stamp
    rate = video.get(cv2.CAP_PROP_FPS)
    return before + 1 / (rate if rate > 0 else USUAL_RATE)


@contextmanager
def video_writer(
    path: Path, like: Path | float, size: tuple[int, int]
) -> Iterator[Callable[[np.ndarray], None]]:
    """Writes frames of `size` as MPEG-4 without sound, at the frame rate that `like` is or has."""
    import cv2

    if isinstance(like, Path):
        with _opened(like) as video:
            like = float(video.get(cv2.CAP_PROP_FPS))
    rate = writable_rate(like)
    codec, count = cv2.VideoWriter.fourcc(*"mp4v"), 0
    writer = cv2.VideoWriter(_name(path), cv2.CAP_FFMPEG, codec, rate, size[::-1])

    def write(frame: np.ndarray) -> None:
        nonlocal count
        count += 1
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    try:
        if not writer.isOpened():
            _give_up(path, f"MPEG-4 cannot hold frames of {size[1]}x{size[0]} pixels")
        yield write
    finally:
        writer.release()
    with _opened(path) as video:
        is_whole = video.get(cv2.CAP_PROP_FRAME_COUNT) == count and _ends_whole(path)
    if not is_whole:
        _give_up(path, "the video could not be written whole")


def writable_rate(rate: float) -> float:
    """The nearest rate that MPEG-4 takes. OpenCV passes it on in thousandths."""
    wanted = min(max(rate, 0.01), MOST_TICKS) if rate > 0 else USUAL_RATE
    near = (Fraction(round(wanted * 1000) + step, 1000) for step in range(-500, 501))
    taken = (option for option in near if 0 < option.numerator <= MOST_TICKS)
    return float(min(taken, key=lambda option: abs(option - wanted)))


def _ends_whole(path: Path) -> bool:
    """An MP4 file is a row of boxes, each of which starts with its length."""
    size, end = path.stat().st_size, 0
    with path.open("rb") as file:
        while end < size:
            file.seek(end)
            header = file.read(16)
            length = int.from_bytes(header[:4])
            if length == 1:  # it takes 64 bits
                length = int.from_bytes(header[8:])
            if length < 8:
                return False
            end += length
    return end == size


def _give_up(path: Path, cause: str) -> NoReturn:
    """OpenCV keeps quiet about a full disk, so a write of our own has to raise that error."""
    try:
        with path.open("ab") as file:
            file.write(bytes(1 << 16))
    finally:
        path.unlink(missing_ok=True)
    raise FileError(path, cause)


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
