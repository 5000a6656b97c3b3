"""What the writers share. Each takes a stream of predictions, and passes it on as it writes."""

import logging
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

import numpy as np

from kdet.pipelines.datasets.formats.predicted import OUTPUT_MARK
from kdet.pipelines.images.video import read_frames
from kdet.pipelines.inference.results import Prediction
from kdet.storage.atomic import NO_ROOM
from kdet.storage.paths import unused_path

log = logging.getLogger(__name__)

Stream = Iterable[Prediction]
Passed = Generator[Prediction, None, None]


@dataclass(frozen=True)
class Job:
    """What the writers of one command share."""

    folder: Path
    class_names: list[str]  # those that are reported
    inputs: Sequence[Path]
    with_pictures: bool
    saved: list[Path]  # grows as results become whole


def marked(folder: Path) -> Path:
    """A new one is marked, so that a later run on the folder above does not read its pictures."""
    if not folder.is_dir():
        folder.mkdir(parents=True)
        (folder / OUTPUT_MARK).touch()
    return folder


@contextmanager
def growing(path: Path, saved: list[Path]) -> Iterator[Path]:
    """A place with "partial" in its name, which stays if the command fails or is stopped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = unused_path(path.with_stem(f"{path.stem}.partial"))
    yield partial
    saved.append(partial.rename(unused_path(path)))


@contextmanager
def dispensable(source: object) -> Iterator[None]:
    """A picture that cannot be made costs no detections. A full disk would fail all that follow."""
    try:
        yield
    except (OSError, ValueError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise
        log.warning("No picture of %s is saved: %s", source, error)


def by_file(predictions: Stream) -> Iterator[tuple[Prediction, Iterator[Prediction]]]:
    """For each image or video, its first prediction and all of them."""
    starts = 0

    def file_of(prediction: Prediction) -> int:
        nonlocal starts
        starts += not prediction.frame
        return starts

    for _, group in groupby(predictions, file_of):
        first = next(group)
        yield first, chain([first], group)  # noqa: B031


def with_pixels(first: Prediction, group: Stream) -> Iterator[tuple[Prediction, np.ndarray | None]]:
    """One file's predictions, each with its frame. A video is read again, and an image has none."""
    if first.frame is not None and isinstance(first.image, Path):
        return zip(group, read_frames(first.image), strict=False)
    return ((prediction, prediction.pixels) for prediction in group)
