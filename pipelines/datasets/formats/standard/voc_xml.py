"""One PASCAL VOC XML file."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from kdet.pipelines.datasets.formats.shared.objects import (
    Box,
    enclosing,
    from_centre,
    marks,
    turned,
)
from kdet.pipelines.datasets.formats.shared.per_image import Document
from kdet.pipelines.datasets.formats.shared.xml_tree import parse_xml
from kdet.pipelines.datasets.problems import Problems
from kdet.pipelines.datasets.records import MAX_LABEL_BYTES, Object, number, stated_size
from kdet.storage.reading import read_bytes, reading

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def parse(path: Path, problems: Problems) -> Document:
    data = read_bytes(path, MAX_LABEL_BYTES)
    if not data.strip(b"\xef\xbb\xbf \t\r\n"):  # only white space or a byte order mark
        return Document()
    root, lines = parse_xml(path, data, "VOC XML", "annotation")
    first = 0 if _is_cvats(root) else 1
    objects = []
    for item in root.findall("object"):
        with problems.collecting(), reading(path, "VOC XML", line=lines[item]):
            objects.append(_object(item, first, lines[item]))
    size = stated_size(root.findtext("size/height"), root.findtext("size/width"))
    return Document(_text(root, "filename", ""), objects, size, lines.get(root.find("size")))


def _is_cvats(root: Element) -> bool:
    """CVAT fills <source> with three unknowns, and keeps a shape's attributes in a list."""
    source = [root.findtext(f"source/{key}") for key in ("database", "annotation", "image")]
    return source == ["Unknown"] * 3 or root.find("object/attributes/attribute/value") is not None


def _object(item: Element, first: int, line: int) -> Object:
    """`first` is the number of the first row and column of pixels."""
    attributes = {child.tag: child.text for child in item}
    for pair in item.iterfind("attributes/attribute"):
        attributes[pair.findtext("name", "")] = pair.findtext("value")
    box = turned(_box(item, first), number(attributes.get("rotation") or "0"))
    return Object(*box, _text(item, "name"), line, *marks(attributes))


def _box(item: Element, first: int) -> Box:
    if item.find("bndbox/xmin") is None:
        if item.find("robndbox") is not None:  # roLabelImg
            keys = ("cx", "cy", "w", "h", "angle")
            x, y, width, height, angle = (number(_text(item, f"robndbox/{key}")) for key in keys)
            return turned(from_centre(x, y, width, height), math.degrees(angle))
        for outline in (*item.findall("bndbox"), *item.findall("polygon")):
            ends = [child.tag[1:] for child in outline if child.tag[1:].isdecimal()]
            tags = [axis + end for end in dict.fromkeys(ends) for axis in "xy"]
            if tags:
                return enclosing([number(_text(outline, key)) for key in tags])
    x1, y1, x2, y2 = (number(_text(item, f"bndbox/{key}")) for key in CORNERS)
    # Corners are inclusive. Two that coincide are a stray click.
    if (x1, y1) == (x2, y2):
        return x1, y1, x2, y2
    return x1 - first, y1 - first, x2, y2


def _text(element: Element, key: str, default: str | None = None) -> str:
    text = element.findtext(key, "").strip() or default
    if text is None:
        raise ValueError(f"an <{element.tag}> has no <{key}>")
    return text
