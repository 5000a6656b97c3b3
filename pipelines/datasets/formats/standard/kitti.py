"""KITTI: a text file for each image, with a row of 15 values for each object."""

import re
from pathlib import Path

from kdet.pipelines.datasets.formats import layout
from kdet.pipelines.datasets.formats.shared import per_image
from kdet.pipelines.datasets.formats.shared.per_image import Document
from kdet.pipelines.datasets.problems import Problems
from kdet.pipelines.datasets.records import MAX_LABEL_BYTES, Annotations, Object, number
from kdet.storage.paths import visible_files
from kdet.storage.reading import numbered_lines

DONT_CARE = "dontcare"  # a region in which objects of any class went unlabelled

_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|nan", re.IGNORECASE)
_ROW = re.compile(
    rb"(\xef\xbb\xbf)?+\s*"
    rb"([^\s\d]|\d+[A-Za-z])[^\n:,]*?"  # a class, which is no number
    rb"([ \t]+-?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?){14}"
)


def find(path: Path) -> list[Path]:
    return layout.first_label_file(path, ".txt", _is_kitti)


def read(path: Path, problems: Problems) -> Annotations:
    files = [file for file in visible_files(path, {".txt"}) if not _is_class_list(file)]
    folders = {file.parent for file in files if _is_kitti(file)}
    files = [file for file in files if file.parent in folders]
    splits = per_image.read_set(path, files, _parse, problems)
    splits = per_image.with_ignored_regions(splits, DONT_CARE)
    return per_image.annotations_of(splits, "label", problems)


def _is_kitti(file: Path) -> bool:
    return bool(_ROW.match(layout.head(file, 256)))


def _is_class_list(file: Path) -> bool:
    return file.name.lower() in ("classes.txt", "labels.txt")


def _parse(file: Path, problems: Problems) -> Document:
    objects = []
    for line, text in numbered_lines(file, MAX_LABEL_BYTES):
        fields = text.split()
        # Some tools leave the spaces in a class's name.
        start = next((n for n, field in enumerate(fields) if n and _NUMBER.fullmatch(field)), 1)
        try:
            if len(fields) - start not in (14, 15):  # the last may be a score
                raise ValueError(f"expected a class and 14 numbers, not {len(fields)} values")
            x1, y1, x2, y2 = map(number, fields[start + 3 : start + 7])
            objects.append(Object(x1, y1, x2, y2, " ".join(fields[:start]), line))
        except ValueError as error:
            problems.refuse(file, str(error), line)
    return Document(objects=objects)
