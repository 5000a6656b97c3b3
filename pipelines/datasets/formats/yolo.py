"""YOLO: a text file for each image, with a row for each object."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from kdet.pipelines.datasets.cleaning import MAX_FRACTION
from kdet.pipelines.datasets.formats import yolo_layout
from kdet.pipelines.datasets.formats.layout import loose
from kdet.pipelines.datasets.formats.yolo_layout import is_label_file, label_folders
from kdet.pipelines.datasets.problems import NOT_USED, UNLABELLED, Problems
from kdet.pipelines.datasets.records import (
    MAX_BOXES,
    MAX_LABEL_BYTES,
    TOO_MANY_BOXES,
    Annotations,
    Entry,
    Object,
    Part,
    ids_from_zero,
    number,
)
from kdet.storage.paths import visible_files
from kdet.storage.reading import FileError, numbered_lines

find = yolo_layout.find


def read(path: Path, problems: Problems, class_names: Sequence[str] = ()) -> Annotations:
    """`class_names` serve a folder that has none of its own."""
    layout = yolo_layout.read(path, problems, class_names)
    folders = {image.parent for images in layout.splits.values() for image in images}
    places = {folder: label_folders(folder) for folder in folders}
    files: dict[Path, dict[str, Path]] = {}
    for place in sorted({place for options in places.values() for place in options}):
        found = visible_files(place, {".txt"}, depth=0)
        files[place] = {loose(f.stem): f for f in found} | {f.stem: f for f in found}
    owners: dict[Path, Path] = {}

    def entry(image: Path) -> Entry:
        in_places = (files[place] for place in places[image.parent])
        options = (stems.get(image.stem) or stems.get(loose(image.stem)) for stems in in_places)
        labels, *others = [file for file in options if file] or [image]
        if labels == image:
            if image.exists():
                problems.add(UNLABELLED, image, "has no label file; taken as background")
            return Entry(image, image.stem, image)
        first = owners.setdefault(labels, image)
        if first != image:
            problems.refuse(labels, f"fits both {first} and {image}, which have the same stem")
        for other in others:
            owners[other] = image
            problems.add(NOT_USED, other, f"not used; {labels} labels the same image")
        objects = []
        with problems.collecting():
            objects = _parse(labels, layout.class_names, layout.keypoints, problems)
        return Entry(image, image.stem, labels, objects)

    categories = ids_from_zero(layout.class_names)
    splits = {}
    for name, images in layout.splits.items():
        splits[name] = Part([*map(entry, images)], categories, fractions=True)
    # Unless a list picks the images, a label file without an image means that one is missing.
    for name, images in layout.splits.items():
        for folder in sorted({image.parent for image in images} - layout.listed_folders):
            label_files = {file for place in places[folder] for file in files[place].values()}
            for file in sorted(label_files - owners.keys()):
                if is_label_file(file):
                    owners[file] = folder / f"{file.stem}.jpg"
                    splits[name].entries.append(Entry(owners[file], file.stem, file))
    return Annotations(layout.class_names, splits)


def _parse(path: Path, names: list[str], keypoints: bool, problems: Problems) -> list[Object]:
    lines = numbered_lines(path, MAX_LABEL_BYTES)
    if len(lines) > MAX_BOXES:
        raise FileError(path, TOO_MANY_BOXES)
    objects = []
    for line, text in lines:
        fields = text.split()
        if "," in text or ";" in text:  # from a spreadsheet, where a comma may also be decimal
            separator = r",?[\s;]+" if len(fields) > 1 or ";" in text else ","
            fields = [field for field in re.split(separator, text.rstrip(",")) if field]
        if not fields or text.startswith("#"):
            continue
        try:
            row = [*map(number, fields)]
            objects.append(_parse_row(row[:5] if keypoints else row, names, line))
        except ValueError as error:
            problems.refuse(path, str(error), line)
    return objects


def _parse_row(row: list[float], names: list[str], line: int) -> Object:
    label, *values = row
    if len(values) < 4 or len(values) % 2:
        hint = "; is the last a score?" if len(row) == 6 else ""
        raise ValueError(f"expected `class cx cy w h` or a polygon, not {len(row)} values{hint}")
    if not (label.is_integer() and 0 <= label < len(names)):
        one_over = label == len(names)
        hint = "do the labels count from 1" if one_over else "are the names another set's"
        raise ValueError(
            f"class {label:g} is not one of the {len(names)} names, counted from 0; "
            f"{hint}, or is a name missing?"
        )
    for value in values:
        if not math.isfinite(value):
            raise ValueError(f"{value} is not finite; was it divided by an image size of 0?")
        if abs(value) > MAX_FRACTION:
            raise ValueError(f"{value:g} is not a fraction of the image; are these pixels?")
    if len(values) == 4:
        x, y, w, h = values
        return Object(x - w / 2, y - h / 2, x + w / 2, y + h / 2, names[int(label)], line)
    xs, ys = values[0::2], values[1::2]
    return Object(min(xs), min(ys), max(xs), max(ys), names[int(label)], line)
