"""The table of formats that kdet reads, and telling which of them a path holds."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kdet.errors import listed
from kdet.pipelines.datasets.formats import predicted
from kdet.pipelines.datasets.formats.layout import IMAGE_FOLDERS, split_of, subfolders
from kdet.pipelines.datasets.formats.standard import coco, csv_table, kitti, tfrecord, voc, yolo
from kdet.pipelines.datasets.formats.tools import (
    createml,
    cvat,
    hugging_face,
    keras_yolo,
    label_studio,
    labelme,
)
from kdet.pipelines.datasets.problems import REFUSED, Problems
from kdet.pipelines.datasets.records import UNSPLIT, Annotations
from kdet.pipelines.images.pillow_files import SUFFIXES
from kdet.storage.archives import is_archive
from kdet.storage.paths import is_visible, visible_files
from kdet.storage.reading import FileError

MOST_FOLDERS = 50  # that are searched for datasets, for the message about an unknown one


class Format(NamedTuple):
    find: Callable[[Path], list[Path]]  # files of this format in a folder, or the file itself
    read: Callable[[Path, Problems], Annotations]
    description: str
    suffixes: tuple[str, ...] = ()  # of a file that it reads if no format knows the content


# Where a folder holds several, the first is used.
FORMATS = {
    "YOLO": Format(yolo.find, yolo.read, "YOLO labels with a data.yaml or classes.txt"),
    "VOC": Format(voc.find, voc.read, "VOC XML"),
    "COCO": Format(coco.find, coco.read, "COCO JSON", (".json",)),
    "CSV": Format(csv_table.find, csv_table.read, "CSV tables of boxes", (".csv", ".tsv")),
    "TFRecord": Format(tfrecord.find, tfrecord.read, "TFRecords"),
    "CVAT": Format(cvat.find, cvat.read, "CVAT XML"),
    "Label Studio": Format(label_studio.find, label_studio.read, "Label Studio JSON"),
    "LabelMe": Format(labelme.find, labelme.read, "LabelMe JSON"),
    "CreateML": Format(createml.find, createml.read, "Create ML JSON"),
    "KITTI": Format(kitti.find, kitti.read, "KITTI labels"),
    "Keras YOLO": Format(keras_yolo.find, keras_yolo.read, "Roboflow's _annotations.txt"),
    "Hugging Face": Format(
        hugging_face.find, hugging_face.read, "Hugging Face metadata.jsonl or Parquet", (".jsonl",)
    ),
}


def recognise(path: Path) -> tuple[Path, dict[str, Path]]:
    """The dataset's own folder or file, and a file of each format there, the preferred first."""
    if not os.path.exists(path):
        raise FileError(path, "no such file or folder")
    if inner := predicted.sole_dataset(path):
        return recognise(inner)
    folders = subfolders(path)
    if len(folders) == 1 and split_of(folders[0].name) == UNSPLIT:
        # An archive unpacks into a folder of its own, with at most a note beside it.
        beside = [name for name in os.listdir(path) if is_visible(name) and name != folders[0].name]
        if all(name.lower().startswith(("readme", "license")) for name in beside):
            with suppress(FileError):
                return recognise(folders[0])
    found = _formats(path)
    if not found:
        raise FileError(path, _unknown(path))
    # Also list other formats in subfolders, so that the user learns that they are not used.
    for folder in folders:
        if split_of(folder.name) == UNSPLIT and folder.name.lower() not in IMAGE_FOLDERS:
            found |= _formats(folder, *found)
    return path, found


def _formats(path: Path, *known: str) -> dict[str, Path]:
    found = {}
    for name, format in FORMATS.items():
        if name not in known and (files := format.find(path)):
            found[name] = files[0]
    if "YOLO" in found and found["YOLO"].suffix.lower() == ".txt":
        # YOLO labels without a settings file say the least, so every other format goes first.
        found["YOLO"] = found.pop("YOLO")
    if not found and path.is_file():
        return {name: path for name, f in FORMATS.items() if path.suffix.lower() in f.suffixes}
    return found


def _unknown(path: Path) -> str:
    """What is at a path that is no dataset, and what kdet would have read."""
    files = visible_files(path, {""}, depth=3)
    counts = Counter(map(_kind, files)).most_common()
    kinds = [f"{count} {kind}" if count == 1 else f"{count} {kind}s" for kind, count in counts]
    text = "not a dataset that kdet knows."
    if path.is_dir():
        text += f" It holds {listed(kinds) if kinds else 'no files'}."
    inner = [
        f"{folder} ({next(iter(found))})"
        for folder in subfolders(path)[:MOST_FOLDERS]
        if (found := _formats(folder))
    ]
    inner += [str(file) for file in files if is_archive(file)]
    if inner:
        text += f" Pass one or more of these: {listed(inner)}."
    elif fault := _first_fault(files):
        text += f" {fault}."
    return f"{text} kdet reads {', '.join(format.description for format in FORMATS.values())}"


def _first_fault(files: list[Path]) -> str:
    """Why the first file with the suffix of a format is not read."""
    readers = {suffix: format.read for format in FORMATS.values() for suffix in format.suffixes}
    file = next((file for file in files if file.suffix.lower() in readers), None)
    problems = Problems()
    if file:
        with problems.collecting():
            readers[file.suffix.lower()](file, problems)
    return next((str(problem) for problem in problems if problem.kind == REFUSED), "")


def _kind(file: Path) -> str:
    suffix = file.suffix.lower()
    return "image" if suffix in SUFFIXES else f"{suffix or 'other'} file"
