"""Roboflow's _annotations.txt, as keras-yolo3 has it: a line for each image and its boxes."""

import re
from pathlib import Path

from kdet.pipelines.datasets.formats import layout
from kdet.pipelines.datasets.formats.shared.listings import Listed, Listing, read_listings
from kdet.pipelines.datasets.formats.shared.objects import numbered_names
from kdet.pipelines.datasets.problems import Problems
from kdet.pipelines.datasets.records import UNSPLIT, Annotations, Object, number
from kdet.pipelines.images.pillow_files import SUFFIXES
from kdet.storage.paths import visible_files
from kdet.storage.reading import MAX_YAML_BYTES, numbered_lines

_NAMES_FILES = {"classes.txt", ".names"}
_SUFFIX = "(" + "|".join(map(re.escape, sorted(SUFFIXES))) + ")"
_NAME_END = re.compile(_SUFFIX + r"(?=\s|$)", re.IGNORECASE)
_WITH_BOX = re.compile(_SUFFIX.encode() + rb"[ \t]+(-?[\d.]+,){4}\d+(\s|$)", re.IGNORECASE)


def find(path: Path) -> list[Path]:
    def fits(file: Path) -> bool:
        if file.name == "_annotations.txt":
            return True
        # Folders hold a text file for each image in other formats, so the name must suggest a list.
        is_list = file == path or re.search("annot|train|val|test|label", file.name.lower())
        return bool(is_list and _WITH_BOX.search(layout.head(file, 4096)))

    return layout.annotation_files(path, {".txt"}, fits)


def read(path: Path, problems: Problems) -> Annotations:
    return read_listings(find(path), path, _parse, problems)


def _parse(file: Path, problems: Problems) -> Listing:
    names, images = _class_names(file.parent), []
    for line, text in numbered_lines(file):
        try:
            if not (end := _NAME_END.search(text)):
                raise ValueError("expected an image's file name, and then its boxes")
            objects = [_object(box, names, line) for box in text[end.end() :].split()]
            images.append(Listed(text[: end.end()], objects, line=line))
        except ValueError as error:
            problems.refuse(file, str(error), line)
    used = (item.name for image in images for item in image.objects)
    return Listing(images, names or numbered_names(used))


def _class_names(folder: Path) -> list[str]:
    files = visible_files(folder, _NAMES_FILES, depth=0)
    if not files and layout.split_of(folder.resolve().name) != UNSPLIT:
        files = visible_files(layout.above(folder), _NAMES_FILES, depth=0)
    return [name for _, name in numbered_lines(files[0], MAX_YAML_BYTES)] if files else []


def _object(text: str, names: list[str], line: int) -> Object:
    *corners, label = text.split(",")
    if len(corners) != 4 or not label.isdecimal():
        raise ValueError(f"expected a box as x1,y1,x2,y2,class, not {text!r:.60}")
    if names and int(label) >= len(names):
        raise ValueError(f"class {label} is not one of the {len(names)} names, counted from 0")
    x1, y1, x2, y2 = map(number, corners)
    return Object(x1, y1, x2, y2, names[int(label)] if names else str(int(label)), line)
