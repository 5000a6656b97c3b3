"""Datasets of clean pictures and labels without scores, to be corrected and trained on."""

import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from kdet.errors import InputError, listed
from kdet.evaluation.types import Truth, box_areas
from kdet.pipelines.datasets.formats import writers
from kdet.pipelines.datasets.formats.standard.yolo_settings import (
    classes_in,
    read_settings,
    settings_files,
)
from kdet.pipelines.datasets.records import Record
from kdet.pipelines.inference.outputs.job import (
    Job,
    Passed,
    Stream,
    by_file,
    dispensable,
    growing,
    marked,
    with_pixels,
)
from kdet.pipelines.inference.outputs.yolo_places import label_stem, yolo_places
from kdet.pipelines.inference.results import Prediction
from kdet.storage.paths import unused_path

FRAME_QUALITY = 95  # of the JPEG that a video's frame becomes


def saving_voc(predictions: Stream, job: Job) -> Passed:
    return _saving_dataset(predictions, job, "voc", "JPEGImages")


def saving_coco(predictions: Stream, job: Job) -> Passed:
    return _saving_dataset(predictions, job, "coco", "images")


def _saving_dataset(predictions: Stream, job: Job, format: str, images: str) -> Passed:
    """In a folder of its own. Pictures are saved as they pass, and the labels at the end."""
    records: dict[str, Record] = {}
    taken: set[str] = set()
    with growing(job.folder / format, job.saved) as root:
        marked(root)
        try:
            for found, frame in _with_frames(predictions, job.with_pictures):
                # XML and list files cannot hold every character of a file's name.
                stem = "".join(c if c.isprintable() else "_" for c in found.stem_with_folders)
                stem = writers.free_stem(stem, taken)
                record = _record(found, root / images, stem, job)
                if job.with_pictures:
                    _save_clean(found, frame, record.path)
                records[stem] = record
                yield found
        finally:  # a command that is stopped keeps the labels so far
            writers.WRITERS[format](root, job.class_names, {writers.ONLY_SET: records})


def saving_yolo(predictions: Stream, job: Job) -> Passed:
    root, has_images = yolo_places(job.folder, job.inputs)
    copies = job.with_pictures and not has_images
    if has_images and (files := settings_files(root)):
        job = _numbered_as_in(files[0], job)
    with growing(marked(root) / "labels", job.saved) as labels:
        labels.mkdir()
        lines = "".join(" ".join(name.splitlines()) + "\n" for name in job.class_names)
        (labels / "classes.txt").write_text(lines, encoding="utf-8")
        for found, frame in _with_frames(predictions, copies):
            file = unused_path(labels / f"{label_stem(found, root, has_images)}.txt")
            stem = file.relative_to(labels).with_suffix("").as_posix()
            record = _record(found, root / "images", stem, job)
            writers.write_yolo_labels(file, record)
            if copies:
                _save_clean(found, frame, record.path)
            yield found
    if copies:
        with growing(root / "data.yaml", job.saved) as file:
            writers.write_yolo_settings(file, job.class_names, {"train": "images"})


def _numbered_as_in(file: Path, job: Job) -> Job:
    """Labels that join a dataset are read with the class numbers of its settings."""
    names = list(classes_in(read_settings(file), file).names.values())
    if missing := [name for name in job.class_names if name not in names]:
        raise InputError(
            f"{file} has no class {listed(missing)}; choose its classes with --classes, "
            "or give another --out"
        )
    return replace(job, class_names=names)


def _with_frames(
    predictions: Stream, needs_pixels: bool
) -> Iterator[tuple[Prediction, np.ndarray | None]]:
    if not needs_pixels:
        return ((found, None) for found in predictions)
    return (pair for first, group in by_file(predictions) for pair in with_pixels(first, group))


def _record(found: Prediction, images: Path, stem: str, job: Job) -> Record:
    """With the path of its clean picture, and with labels that count the reported classes."""
    suffix = writers.image_suffix(Path(str(found.image))) if found.frame is None else ".jpg"
    labels = np.array([job.class_names.index(name) for name in found.class_names], int)
    never = np.zeros(len(labels), bool)
    truth = Truth(found.boxes, labels, never, never, box_areas(found.boxes))
    return Record(images / f"{stem}{suffix}", found.size, truth, stem, {})


def _save_clean(found: Prediction, frame: np.ndarray | None, path: Path) -> None:
    """A copy of the image's file, or a JPEG of a video's `frame`."""
    with dispensable(found.image):
        path.parent.mkdir(parents=True, exist_ok=True)
        if frame is None:
            content = Path(str(found.image)).read_bytes()
        else:
            # Pillow does not notice when a full disk cuts its last write short.
            Image.fromarray(frame).save(encoded := io.BytesIO(), "JPEG", quality=FRAME_QUALITY)
            content = encoded.getvalue()
        # The labels stay partial until all pictures are whole, so none need wait for the disk.
        path.touch(exist_ok=False)
        try:
            path.write_bytes(content)
        except BaseException:
            path.unlink()
            raise
