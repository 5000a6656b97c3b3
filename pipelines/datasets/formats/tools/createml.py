"""Create ML's JSON: a list of images, whose boxes are a centre and a size."""

import re
from pathlib import Path
from typing import Any

from kdet.pipelines.datasets.formats import layout
from kdet.pipelines.datasets.formats.shared import per_image
from kdet.pipelines.datasets.formats.shared.listings import Listed, Listing, read_listings
from kdet.pipelines.datasets.formats.shared.objects import class_name, from_centre, marks
from kdet.pipelines.datasets.formats.shared.per_image import Document
from kdet.pipelines.datasets.problems import Problems
from kdet.pipelines.datasets.records import Annotations, Object
from kdet.storage.paths import visible_files
from kdet.storage.reading import FileError, read_json, reading

_START = re.compile(rb"[^[{]*\[\s*{")
_KEYS = re.compile(rb'"coordinates"\s*:\s*{|"annotations?"\s*:\s*\[\s*\]')
_IMAGE = re.compile(rb'"image(filename)?"\s*:\s*"', re.IGNORECASE)


def find(path: Path) -> list[Path]:
    return _lists(path) or layout.first_label_file(path, ".json", _is_createml)


def read(path: Path, problems: Problems) -> Annotations:
    files = _lists(path)
    if path.is_file() or (files and not _is_for_one_image(files[0])):
        return read_listings(files, path, _parse, problems)
    files = [file for file in visible_files(path, {".json"}) if _is_createml(file)]
    splits = per_image.read_set(path, files, _parse_one, problems)
    return per_image.annotations_of(splits, "JSON", problems)


def _lists(path: Path) -> list[Path]:
    return layout.annotation_files(path, {".json"}, _is_createml)


def _is_createml(file: Path) -> bool:
    start = layout.head(file)
    return bool(_START.match(start) and _KEYS.search(start) and _IMAGE.search(start))


def _is_for_one_image(file: Path) -> bool:
    """LabelImg saves a file for each image, under that image's name."""
    return [Path(image.name).stem for image in _parse(file, Problems()).images] == [file.stem]


def _parse(file: Path, problems: Problems) -> Listing:
    images = []
    for position, item in enumerate(read_json(file), start=1):
        with problems.collecting(), reading(file, f"Create ML JSON, in image {position}"):
            name = item.get("imagefilename") or item.get("imageFilename") or item["image"]
            regions = item["annotation"] if "annotation" in item else item["annotations"]
            images.append(Listed(str(name), [_object(region) for region in regions or ()]))
    return Listing(images)


def _parse_one(file: Path, problems: Problems) -> Document:
    images = _parse(file, problems).images
    if len(images) > 1:
        raise FileError(file, "lists several images; pass this file itself")
    return Document(images[0].name, images[0].objects) if images else Document()


def _object(region: dict[str, Any]) -> Object:
    x, y, width, height = (float(region["coordinates"][k]) for k in ("x", "y", "width", "height"))
    name = class_name(region["label"])
    return Object(*from_centre(x, y, width, height), name, None, *marks(region))
