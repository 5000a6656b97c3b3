"""A dataset in another format, with copies of its images."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from kdet.errors import InputError
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.formats.writers import WRITERS, free_stem
from kdet.pipelines.datasets.joining.classes import ClassChoice
from kdet.pipelines.datasets.joining.request import Paths
from kdet.pipelines.datasets.loading import Data, load_dataset, request_for
from kdet.pipelines.datasets.records import UNSPLIT, Record
from kdet.storage.atomic import scratch_folder
from kdet.storage.reading import StrPath
from kdet.storage.remote import is_remote, writing_to

log = logging.getLogger(__name__)


def convert_dataset(
    data: Data,
    out: StrPath,
    format: str,
    val_data: Paths | None = None,
    images: Paths | None = None,
    classes: ClassChoice | None = None,
) -> Path | str:
    """Write the checked boxes as "voc", "coco", "yolo" or "tfrecord" into a new folder.

    The result is that folder's path, or its URL if `out` is one. The other arguments are
    those of `load_dataset`.
    """
    if format not in WRITERS:
        raise InputError(f"unknown format {format!r}; use {', '.join(WRITERS)}")
    with writing_to(out) as folder:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{out}: already exists; choose another --out, or delete it")
        dataset = load_dataset(data, val_data=val_data, images=images, classes=classes)
        if request_for(dataset).holds(out):
            raise InputError(f"{out}: lies in the dataset, which would then hold its labels twice")
        log.info("%s", dataset)
        _write(dataset, folder, format)
    return str(out) if is_remote(out) else folder


def _write(dataset: Dataset, folder: Path, format: str) -> None:
    taken: set[str] = set()
    chosen = dict(_for_yolo(dataset) if format == "yolo" else dataset.stated)
    if dataset.is_joined and chosen.get("train") and chosen.get("val"):
        chosen["train"] = dataset.split("train")  # other trainers would learn the copies of val
    splits = {}
    for name, records in chosen.items():
        fitted = _fitted(records, format, name)
        splits[name] = {free_stem(_safe_stem(record), taken): record for record in fitted}
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder, folder) as scratch:
        WRITERS[format](scratch, dataset.class_names, splits)
        for written in list(scratch.iterdir()):
            written.rename(folder / written.name)


def _for_yolo(dataset: Dataset) -> dict[str, list[Record]]:
    """YOLO's trainers cannot divide a set, so they get the train and val that kdet would use."""
    if dataset.divided in ("val", "test"):
        log.warning("This is a %s set, so data.yaml names no train images", dataset.divided)
    if dataset.divided not in ("train", UNSPLIT) or not dataset.splits["train"]:
        return dataset.stated
    log.info("YOLO needs a val split, so it is written as kdet divides the set")
    return dataset.used_splits()


def _safe_stem(record: Record) -> str:
    """On any file system, and in a list file."""
    return re.sub(r"[^\w .()+@,=\u0300-\u036f-]|^[ .]| $", "_", record.path.stem)


def _fitted(records: list[Record], format: str, split: str) -> list[Record]:
    """Warn about the boxes that `format` cannot express, and drop the crowds for YOLO."""
    crowds = sum(int(record.truth.crowd.sum()) for record in records)
    difficult = sum(int(record.truth.difficult.sum()) for record in records)
    if format == "voc" and crowds:
        log.warning("VOC has no crowds: %d in %s are marked difficult", crowds, split)
    if format == "yolo" and difficult:
        log.warning("YOLO has no difficult boxes: %d in %s become ordinary", difficult, split)
    if format == "yolo" and crowds:
        log.warning("YOLO has no crowds: %d in %s are left out", crowds, split)
        return [replace(r, truth=r.truth.select(~r.truth.crowd)) for r in records]
    return records
