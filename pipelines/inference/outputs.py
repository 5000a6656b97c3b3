"""Writing predictions as they stream past. Nothing is overwritten."""

import json
import logging
import shutil
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import chain, groupby, repeat
from pathlib import Path

import numpy as np
from PIL import Image

from kdet.pipelines.datasets.formats.coco_results import result_rows
from kdet.pipelines.images.drawing import save_picture
from kdet.pipelines.images.pillow_files import SUFFIXES
from kdet.pipelines.images.video import read_frames, video_writer
from kdet.pipelines.inference.predict import Prediction
from kdet.pipelines.inference.sources import OUTPUT_MARK
from kdet.pipelines.inference.yolo_places import label_stem, yolo_places
from kdet.storage.atomic import NO_ROOM, replacing
from kdet.storage.paths import unused_path
from kdet.storage.reading import StrPath
from kdet.storage.remote import writing_to

log = logging.getLogger(__name__)

Stream = Iterable[Prediction]
Passed = Generator[Prediction, None, None]


@dataclass(frozen=True)
class Job:
    """What the writers of one command share."""

    folder: Path
    class_names: Sequence[str]
    inputs: Sequence[Path]
    with_pictures: bool
    saved: list[Path]  # grows as results become whole


@contextmanager
def saving(
    predictions: Stream,
    out: StrPath,
    formats: Sequence[str],
    class_names: Sequence[str],
    inputs: Sequence[Path],
    with_pictures: bool,
) -> Iterator[Stream]:
    """The same predictions, which are written to the folder or URL `out` as they are taken."""
    with writing_to(out) as folder, ExitStack() as stack:
        job = Job(_marked(folder), class_names, inputs, with_pictures, [])
        if with_pictures:
            # Pictures beside a folder of labels would be read as the images of a dataset.
            has_labels = "yolo" in formats or (folder / "labels").exists()
            drawn = _marked(folder / "drawn") if has_labels else folder
            predictions = stack.enter_context(closing(_saving_pictures(predictions, drawn)))
        for name in dict.fromkeys(formats):
            predictions = stack.enter_context(closing(FORMATS[name](predictions, job)))
        yield predictions
    for path in job.saved:
        log.info("Saved %s/%s", str(out).rstrip("/"), path.relative_to(folder).as_posix())


def _marked(folder: Path) -> Path:
    """A new one is marked, so that a later run on the folder above does not read its pictures."""
    if not folder.is_dir():
        folder.mkdir(parents=True)
        (folder / OUTPUT_MARK).touch()
    return folder


@contextmanager
def _growing(path: Path, saved: list[Path]) -> Iterator[Path]:
    """A place with "partial" in its name, which stays if the command fails or is stopped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = unused_path(path.with_stem(f"{path.stem}.partial"))
    yield partial
    saved.append(partial.rename(unused_path(path)))


@contextmanager
def _dispensable(source: object) -> Iterator[None]:
    """A picture that cannot be made costs no detections. A full disk would fail all that follow."""
    try:
        yield
    except (OSError, ValueError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise
        log.warning("No picture of %s is saved: %s", source, error)


def _by_file(predictions: Stream) -> Iterator[tuple[Prediction, Iterator[Prediction]]]:
    """For each image or video, its first prediction and all of them."""
    starts = 0

    def file_of(prediction: Prediction) -> int:
        nonlocal starts
        starts += not prediction.frame
        return starts

    for _, group in groupby(predictions, file_of):
        first = next(group)
        yield first, chain([first], group)  # noqa: B031


def _with_pixels(
    first: Prediction, group: Stream
) -> Iterator[tuple[Prediction, np.ndarray | None]]:
    """One file's predictions, each with its frame. A video is read again, and an image has none."""
    if first.frame is not None and isinstance(first.image, Path):
        return zip(group, read_frames(first.image), strict=False)
    return ((prediction, prediction.pixels) for prediction in group)


def _saving_pictures(predictions: Stream, folder: Path) -> Passed:
    """A picture of each image and an MP4 of each video, with the boxes drawn."""
    for first, group in _by_file(predictions):
        if first.frame is None or isinstance(video := first.image, np.ndarray):
            with _dispensable(first.image):
                first.save_picture(folder)
            yield first
            continue
        with ExitStack() as stack:
            write = None
            with _dispensable(video), ExitStack() as opening:
                path = opening.enter_context(_growing(folder / f"{first.name}.mp4", []))
                like = video if isinstance(video, Path) else video.rate
                write = opening.enter_context(video_writer(path, like, first.size))
                stack.push(opening.pop_all())
            for prediction, pixels in _with_pixels(first, group):
                if write is not None:
                    write(np.asarray(prediction.draw(pixels)))
                yield prediction
            with _dispensable(video):
                stack.close()


def _saving_jsonl(predictions: Stream, job: Job) -> Passed:
    with _growing(job.folder / "detections.jsonl", job.saved) as path, path.open("x") as lines:
        for prediction in predictions:
            print(json.dumps(prediction.to_json()), file=lines)
            yield prediction


def _saving_coco(predictions: Stream, job: Job) -> Passed:
    """COCO results, with the ids that kdet gives a dataset that has none: stem and class index."""
    with _growing(job.folder / "results.json", job.saved) as path, path.open("x") as file:
        file.write("[")
        separator = ""
        for found in predictions:
            for row in result_rows(found.stem, found.detections):
                file.write(separator + json.dumps(row))
                separator = ",\n"
            yield found
        file.write("]\n")


def _saving_yolo(predictions: Stream, job: Job) -> Passed:
    """Labels without scores, and clean images, so that they can be corrected and trained on."""
    root, has_images = yolo_places(job.folder, job.inputs)
    with _growing(root / "labels", job.saved) as labels:
        labels.mkdir()
        listed = "".join(" ".join(name.splitlines()) + "\n" for name in job.class_names)
        (labels / "classes.txt").write_text(listed, encoding="utf-8")
        for first, group in _by_file(predictions):
            source = Path(str(first.image))
            copies = job.with_pictures and not has_images
            for found, frame in _with_pixels(first, group) if copies else zip(group, repeat(None)):
                file = unused_path(labels / f"{label_stem(found, root, has_images)}.txt")
                _write_labels(found, file)
                if copies:
                    copy = root / "images" / file.relative_to(labels)
                    with _dispensable(source):
                        _write_clean(source, frame, copy)
                yield found


def _write_labels(found: Prediction, file: Path) -> None:
    boxes = found.boxes / (found.size[::-1] * 2)
    rows = np.column_stack(
        [found.labels, (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(file, rows, "%d" + " %.7f" * 4)


def _write_clean(source: Path, frame: np.ndarray | None, like: Path) -> None:
    """Copy an image, or save a video's `frame`, to `like` with a picture's suffix."""
    if frame is not None:
        save_picture(Image.fromarray(frame), like.parent, like.stem)
        return
    suffix = source.suffix if source.suffix.lower() in SUFFIXES else ".jpg"
    with replacing(like.with_suffix(suffix)) as place:
        shutil.copyfile(source, place)


FORMATS = {"jsonl": _saving_jsonl, "coco": _saving_coco, "yolo": _saving_yolo}
