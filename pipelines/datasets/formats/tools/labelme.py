"""LabelMe, and the tools that share its format: a JSON file of shapes for each image."""

import base64
import math
import re
from pathlib import Path
from typing import Any

from kdet.pipelines.datasets.formats import layout
from kdet.pipelines.datasets.formats.shared import embedded, per_image
from kdet.pipelines.datasets.formats.shared.objects import (
    NO_BOX,
    Box,
    around_ellipse,
    around_points,
    class_name,
    enclosing,
    marks,
)
from kdet.pipelines.datasets.formats.shared.per_image import Document
from kdet.pipelines.datasets.problems import Problems
from kdet.pipelines.datasets.records import Annotations, Entry, Object, stated_size
from kdet.pipelines.images.pillow_files import find_images
from kdet.storage.paths import visible_files
from kdet.storage.reading import MB, FileError, read_json, reading

MAX_BYTES = 256 * MB  # a file may hold its image
IGNORE = "__ignore__"  # the label of a region that counts for no class
_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def find(path: Path) -> list[Path]:
    if path.is_file():
        return layout.annotation_files(path, {".json"}, _is_labelme)
    return layout.first_label_file(path, ".json", _is_labelme)


def read(path: Path, problems: Problems) -> Annotations:
    if path.is_file():
        raise FileError(path, "LabelMe has such a file for each image; pass their folder")
    files = visible_files(path, {".json"})
    # A damaged file is known by its image, and must not leave that image as background.
    stems = {image.with_suffix("") for image in find_images(path)}
    files = [file for file in files if file.with_suffix("") in stems or _is_labelme(file)]
    splits = per_image.read_set(path, files, _parse, problems)
    splits = per_image.with_ignored_regions(splits, IGNORE)
    splits = {name: [_with_image(e, problems) for e in split] for name, split in splits.items()}
    return per_image.annotations_of(splits, "JSON", problems)


def _is_labelme(file: Path) -> bool:
    start = layout.head(file, 4096)
    return bool(re.match(rb'(?s)[^[{]*{.*?"(shapes"\s*:\s*\[|imagePath"|imageData")', start))


def _parse(file: Path, problems: Problems) -> Document:
    document = read_json(file, MAX_BYTES)
    objects: dict[object, Object] = {}
    with reading(file, "LabelMe JSON"):
        for n, shape in enumerate(document["shapes"]):
            kind, name = shape.get("shape_type") or "polygon", class_name(shape["label"])
            if kind in _WITHOUT_AREA:
                problems.add(NO_BOX, file, f"the {kind} {name!r} has no box; passed over")
                continue
            box = _box(kind, shape["points"])
            # The polygons of one group are the visible parts of one object.
            is_part = kind == "polygon" and shape.get("group_id") is not None
            key = (name, shape["group_id"]) if is_part else n
            if key in objects:
                box = enclosing([*box, *objects[key][:4]])
            flags = shape | (shape.get("flags") or {}) | dict(shape.get("attributes") or {})
            objects[key] = Object(*box, name, None, *marks(flags))
        size = stated_size(document.get("imageHeight"), document.get("imageWidth"))
        return Document(str(document.get("imagePath") or ""), list(objects.values()), size)


def _box(kind: str, points: list[Any]) -> Box:
    if kind != "circle":
        return around_points(points)
    centre, rim = points
    radius = math.dist(centre, rim)
    return around_ellipse(centre[0], centre[1], radius, radius, 0)


def _with_image(entry: Entry, problems: Problems) -> Entry:
    """If the image's file is absent, the copy in the label file serves."""
    if entry.source.suffix.lower() != ".json" or entry.image.exists():
        return entry
    with problems.collecting(), reading(entry.source, "LabelMe JSON"):
        if text := read_json(entry.source, MAX_BYTES).get("imageData"):
            image = embedded.place_for(entry.source, 1, entry.image.name)
            embedded.unpack(base64.b64decode(text), image)
            return entry._replace(image=image)
    return entry
