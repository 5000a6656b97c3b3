"""A dataset in another format, with copies of its images."""

import logging
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from kdet.errors import InputError
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.formats.layout import loose
from kdet.pipelines.datasets.formats.writers import WRITERS
from kdet.pipelines.datasets.loading import load_dataset
from kdet.pipelines.datasets.records import Record
from kdet.storage.reading import StrPath

log = logging.getLogger(__name__)


def convert_dataset(
    data: Dataset | StrPath, out: StrPath, format: str, val_data: StrPath | None = None
) -> Path:
    """Write the checked boxes as "voc", "coco", "yolo" or "tfrecord" into a new folder."""
    out = Path(out)
    if format not in WRITERS:
        raise InputError(f"unknown format {format!r}; use {', '.join(WRITERS)}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: already exists; choose another --out, or delete it")
    dataset = load_dataset(data, val_data=val_data)
    if out.resolve().is_relative_to(dataset.path.resolve()):
        raise InputError(f"{out}: lies in the dataset, which would then hold its labels twice")
    log.info("%s", dataset)

    taken: set[str] = set()
    splits = {}
    for name, records in dataset.stated.items():
        splits[name] = {_free_stem(r.path.stem, taken): r for r in _fitted(records, format, name)}
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as scratch:
        WRITERS[format](Path(scratch), dataset.class_names, splits)
        for written in list(Path(scratch).iterdir()):
            written.rename(out / written.name)
    return out


def _free_stem(stem: str, taken: set[str]) -> str:
    """A stem that clashes with none in `taken` on any file system, and is safe in a list file."""
    free = stem = re.sub(r"[^\w .()+@,=\u0300-\u036f-]|^[ .]| $", "_", stem)
    number = 1
    while loose(free) in taken:
        number += 1
        free = f"{stem}-{number}"
    taken.add(loose(free))
    return free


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
