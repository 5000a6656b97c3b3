"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with regions in percent."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from kdet.pipelines.datasets.formats import layout
from kdet.pipelines.datasets.formats.shared.listings import Listed, Listing, read_listings
from kdet.pipelines.datasets.formats.shared.objects import (
    NO_BOX,
    SOLE_CLASS,
    Box,
    around_ellipse,
    around_points,
    class_name,
    from_corner,
    marks,
    turned,
)
from kdet.pipelines.datasets.problems import NOT_USED, Problems
from kdet.pipelines.datasets.records import Annotations, Object, stated_size
from kdet.pipelines.images.pillow_files import SUFFIXES
from kdet.storage.reading import read_json, reading

UNFINISHED = "Tasks left out because nobody has labelled them"

_TASKS = re.compile(rb'(?s)[^[{]*\[.*?"(original_width|rectanglelabels|file_upload|inner_id)"')
_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")

Region = dict[str, Any]  # a result's value, with the size of its image


class Annotation(NamedTuple):
    is_ground_truth: bool
    updated: str
    regions: list[Region]


def find(path: Path) -> list[Path]:
    return layout.annotation_files(path, {".json"}, lambda f: bool(_TASKS.match(layout.head(f))))


def read(path: Path, problems: Problems) -> Annotations:
    return read_listings(find(path), path, _parse, problems, fractions=True)


def _parse(file: Path, problems: Problems) -> Listing:
    # JSON-MIN has a row for each annotation, and an image may have been imported twice.
    annotations: dict[str, list[Annotation]] = defaultdict(list)
    splits = {}
    for position, task in enumerate(read_json(file), start=1):
        with problems.collecting(), reading(file, f"Label Studio JSON, in task {position}"):
            data = task.get("data", task)
            name = _image_name(data)
            annotations[name] += _finished(task)
            splits[name] = layout.stated_split(data.get("split"))
    images = []
    for name, own in annotations.items():
        if not own:
            problems.add(UNFINISHED, file, f"{name} has no finished annotation; left out")
            continue
        *others, chosen = sorted(own, key=lambda one: (one.is_ground_truth, one.updated))
        if others:
            which = "the ground truth" if chosen.is_ground_truth else "the latest"
            problems.add(NOT_USED, file, f"{name} has {len(own)} annotations; {which} is used")
        with problems.collecting(), reading(file, f"Label Studio JSON, for {name}"):
            objects = _objects(chosen.regions, name, file, problems)
            size = _size(chosen.regions[0]) if chosen.regions else (0, 0)
            images.append(Listed(name, objects, size, split=splits[name]))
    return Listing(images)


def _image_name(data: dict[str, Any]) -> str:
    """The path in an upload's address, a local file's or a storage's."""
    addresses = [value for value in (data.get("image"), *data.values()) if isinstance(value, str)]
    paths = [re.sub(r"^.*?\?d=|\?.*", "", address) for address in addresses]
    images = [path for path in paths if os.path.splitext(path)[1].lower() in SUFFIXES]
    if not images and not isinstance(data.get("image"), str):
        raise ValueError("it names no image")
    return unquote((images or paths)[0])


def _finished(task: dict[str, Any]) -> list[Annotation]:
    if "data" not in task:  # JSON-MIN has the regions under the names of the controls
        lists = (value for value in task.values() if isinstance(value, list))
        regions = [r for rs in lists for r in rs if isinstance(r, dict) and "original_width" in r]
        is_labelled = regions or task.get("annotation_id") or task.get("annotator")
        return [_annotation(task, regions)] if is_labelled and not task.get("was_cancelled") else []
    items = task.get("annotations") or task.get("completions") or ()
    finished = (item for item in items if not item.get("was_cancelled"))
    return [_annotation(item, _regions(item["result"])) for item in finished]


def _annotation(item: dict[str, Any], regions: list[Region]) -> Annotation:
    return Annotation(bool(item.get("ground_truth")), str(item.get("updated_at") or ""), regions)


def _regions(results: list[dict[str, Any]]) -> list[Region]:
    regions: dict[object, Region] = defaultdict(dict)  # a region has a result for each control
    for n, result in enumerate(results):
        region, value = regions[result.get("id", n)], result.get("value", {})
        choices = [*region.get("choices", ()), *value.get("choices", ())]
        region.update(result | value, choices=choices)
    return [r for r in regions.values() if r.keys() & {"x", "points", "rle"}]


def _objects(regions: list[Region], name: str, file: Path, problems: Problems) -> list[Object]:
    objects = []
    for region in regions:
        if box := _box(region):
            flags = marks(dict.fromkeys(region.get("choices", ()), True))
            objects += [Object(*box, label, None, *flags) for label in _labels(region)]
        else:
            problems.add(NO_BOX, file, f"a point or brush stroke in {name} has no box; passed over")
    return objects


def _size(region: Region) -> tuple[float, float]:
    return stated_size(region.get("original_height"), region.get("original_width"))


def _labels(region: Region) -> list[str]:
    names = next((region[key] for key in _LABEL_KEYS if key in region), [SOLE_CLASS])
    if not isinstance(names, list) or not names:
        raise ValueError("a region has no label")
    return [class_name(name) for name in names]


def _box(region: Region) -> Box | None:
    """In fractions. A shape turns in pixels, and a rectangle about its top left corner."""
    degrees = float(region.get("rotation") or 0)
    height, width = _size(region) if degrees else (100, 100)
    if not height:
        raise ValueError("a turned region lacks original_width and original_height")

    def pixels(x_key: str, y_key: str) -> tuple[float, float]:
        return float(region[x_key]) * width / 100, float(region[y_key]) * height / 100

    if "points" in region:
        box = around_points((x * width / 100, y * height / 100) for x, y in region["points"])
    elif "radiusX" in region:
        box = around_ellipse(*pixels("x", "y"), *pixels("radiusX", "radiusY"), degrees)
    elif "height" in region:
        corner = pixels("x", "y")
        box = turned(from_corner(*corner, *pixels("width", "height")), degrees, corner)
    else:
        return None
    return box[0] / width, box[1] / height, box[2] / width, box[3] / height
