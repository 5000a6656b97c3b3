"""COCO JSON: one file, or a folder with a file for each split."""

import json
import re
from collections.abc import Iterable
from itertools import accumulate, pairwise, repeat
from pathlib import Path
from typing import Any

from kdet.pipelines.datasets.formats import layout
from kdet.pipelines.datasets.formats.shared.image_finder import locate_images
from kdet.pipelines.datasets.formats.shared.objects import Box, class_name, enclosing, marks, turned
from kdet.pipelines.datasets.formats.standard.coco_outlines import around_outline
from kdet.pipelines.datasets.problems import ASSUMED, Problems
from kdet.pipelines.datasets.records import (
    UNSPLIT,
    Annotations,
    Entry,
    Object,
    Part,
    id_text,
    stated_size,
)
from kdet.storage.reading import FileError, read_bytes, reading

_NO_BOX: tuple[object, ...] = (None, [], [0, 0, 0, 0])
_PLAIN_KEYS = {"id", "image_id", "category_id", "bbox", "area", "iscrowd", "segmentation", ""}


def find(path: Path) -> list[Path]:
    def fits(file: Path) -> bool:
        # Label Studio puts a notes.json of categories beside its YOLO labels.
        if file.name.startswith(("captions_", "image_info_", "notes.json")):
            return False
        if re.match(rb"[^[{]*\[", layout.head(file, 256)):  # a list, as other formats are
            return False
        keys = rb'(?s)[^[{]*{.*?"(images|annotations|categories)"\s*:\s*\['
        is_object = re.match(keys, layout.head(file))
        return bool(is_object or re.match(r"instances_(?!.*results)|_annotations", file.name))

    files = layout.annotation_files(path, {".json"}, fits)
    # COCO's own download has keypoints and stuff beside the instances.
    instances = [file for file in files if file.name.startswith("instances")]
    if not instances or path.is_file():
        return files
    splits = {file: layout.split_of(file.relative_to(path)) for file in files}
    taken = {UNSPLIT, *(splits[file] for file in instances)}
    others = [f for f in files if not f.name.startswith(("person_", "stuff_", "panoptic_"))]
    return [file for file in others if file in instances or splits[file] not in taken]


def read(path: Path, problems: Problems) -> Annotations:
    splits: dict[str, Part] = {}
    files = layout.file_per_split(find(path) or [path], path, problems)
    for name, file in files.items():
        with problems.collecting():
            part, stated = _read_file(file, name, problems)
            if len(files) == 1 and stated and all(stated):
                for entry, split in zip(part.entries, stated, strict=True):
                    splits.setdefault(str(split), Part([], part.categories)).entries.append(entry)
            else:
                splits[name] = part
    return Annotations.from_categories(splits)


def _read_file(file: Path, split: str, problems: Problems) -> tuple[Part, list[str | None]]:
    """The file's images, and the split that each states, if any."""
    data = _without_outlines(read_bytes(file))
    with reading(file, "JSON"):
        document = json.loads(data)
        if _needs_outlines(document):
            data = read_bytes(file)
            document = json.loads(data)
    if not isinstance(document, dict) or "images" not in document:
        raise FileError(file, 'no COCO annotations: expected a JSON object with "images"')
    with reading(file, "COCO JSON"):
        if split == "test" and not document.get("annotations"):
            document = {"categories": [], **document, "annotations": []}
        listed, images, items = (document[key] for key in ("categories", "images", "annotations"))
        categories = _categories(listed, items)
        names = {id_text(key): name for key, name in categories.items()}
        objects: dict[str, list[Object]] = {id_text(image["id"]): [] for image in images}
        if any(isinstance(image["id"], list | dict) for image in images):
            raise ValueError("an image's id must be a number or text")
        if len(objects) < len(images):
            raise FileError(file, "two images have the same id")
        _unmark_masks(items, file, problems)
        for item, line in zip(items, _lines(data, b"bbox", len(items)), strict=True):
            try:
                objects[id_text(item["image_id"])].append(_object(item, names, line))
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
                problems.refuse(file, _mistake(item, objects, names), line)

        files = [str(i.get("file_name") or i.get("coco_url") or i["id"]) for i in images]
        paths = locate_images(file, split, files)
        lines = _lines(data, b"file_name", len(images))
        entries = []
        for image, name, line in zip(images, files, lines, strict=True):
            key, size = image["id"], stated_size(image.get("height"), image.get("width"))
            entries.append(Entry(paths[name], key, file, objects[id_text(key)], size, line))
    return Part(entries, categories), [layout.stated_split(image.get("split")) for image in images]


def _without_outlines(data: bytes) -> bytes:
    """Polygons are most of COCO's file, and parsing them takes 2 GB. Line numbers are kept."""
    polygons = rb'"segmentation"\s*:\s*\[[^"]*\]\s*\]'
    if data.find(b"\n", 0, -2) < 0:
        return re.sub(polygons, b'"":0', data)
    return re.sub(polygons, lambda found: b'"":0' + b"\n" * found[0].count(b"\n"), data)


def _needs_outlines(document: Any) -> bool:
    """Whether an annotation has lost its polygon, and has no box."""
    items = document.get("annotations") if isinstance(document, dict) else None
    if not isinstance(items, list):
        return False
    return any("" in item for item in items if item.get("bbox") in _NO_BOX)


def _unmark_masks(items: list[dict[str, Any]], file: Path, problems: Problems) -> None:
    """CVAT and other tools set iscrowd on every mask, to say that it is not a polygon."""
    masks = [i for i in items if i.get("iscrowd") and isinstance(i.get("segmentation"), dict)]
    if len(masks) < len(items):
        masks = [i for i in masks if isinstance(i.get("attributes"), dict)]
        masks = [i for i in masks if "occluded" in i["attributes"]]
    for item in masks:
        item["iscrowd"] = 0
    if masks:
        message = f"{len(masks)} masks have iscrowd, as a labelling tool sets it; read as objects"
        problems.add(ASSUMED, file, message)


def _lines(data: bytes, key: bytes, count: int) -> Iterable[int | None]:
    """The line of each of `count` objects. It is unknown unless `key` occurs just `count` times."""
    if data.find(b"\n", 0, -2) < 0:
        return repeat(1, count)
    starts = [match.start() for match in re.finditer(b'"%s"\\s*:' % key, data)]
    if len(starts) != count:
        return repeat(None, count)
    breaks = accumulate(data.count(b"\n", *span) for span in pairwise([0, *starts]))
    return [line + 1 for line in breaks]


def _categories(listed: list[dict[str, Any]], items: list[dict[str, Any]]) -> dict[int | str, str]:
    categories: dict[int | str, str] = {}
    groups = {category.get("supercategory") for category in listed}
    for category in sorted(listed, key=lambda c: (len(str(c["id"])), str(c["id"]))):
        key, name = category["id"], class_name(category["name"])
        # Roboflow lists the name of the whole group as a first category, which has no boxes.
        is_group = category.get("supercategory") == "none" and name in groups
        if is_group and not any(id_text(item.get("category_id")) == id_text(key) for item in items):
            continue
        if categories.setdefault(key, name) != name:
            raise ValueError(f"{categories[key]!r} and {name!r} have the same id")
    return categories


def _object(item: dict[str, Any], names: dict[str, str], line: int | None) -> Object:
    name, area = names[id_text(item["category_id"])], float(item.get("area") or 0)
    box, attributes = _box(item), item.get("attributes")
    if _PLAIN_KEYS.issuperset(item) and not item.get("iscrowd"):  # most of a million are so
        return Object._make((*box, name, line, False, False, area))
    attributes = attributes if isinstance(attributes, dict) else {}
    if not (item.get("segmentation") or "" in item):  # an outline is turned already
        box = turned(box, float(attributes.get("rotation") or item.get("rotation") or 0))
    crowd, difficult = map(any, zip(marks(item), marks(attributes), strict=True))
    return Object(*box, name, line, crowd, difficult, area)


def _box(item: dict[str, Any]) -> Box:
    if (values := item.get("bbox")) in _NO_BOX:
        if not item.keys() & {"bbox", "segmentation", "keypoints"}:
            raise KeyError("bbox")
        return around_outline(item.get("segmentation"))
    if not isinstance(values, list):
        raise TypeError("bbox")
    if len(values) == 8:
        return enclosing([*map(float, values)])
    x, y, width, height = map(float, values)
    return x, y, x + width, y + height


def _mistake(item: dict[str, Any], images: dict[str, Any], names: dict[str, str]) -> str:
    which = f"annotation {item.get('id')}"
    if id_text(item.get("image_id")) not in images:
        return f"{which} has the unknown image_id {item.get('image_id')!r}"
    if id_text(category := item.get("category_id")) not in names:
        return (
            f"{which} has the unknown category_id {category!r}; "
            "do the annotations and the categories count from different numbers?"
        )
    values = {key: item[key] for key in ("bbox", "area", "segmentation") if key in item}
    return (
        f"{which} needs a bbox of 4 numbers or an outline, and a number for area: {values!s:.200}"
    )
