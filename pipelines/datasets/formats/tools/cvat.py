"""CVAT's own XML, for images or for the frames of a video."""

import re
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from kdet.pipelines.datasets.formats import layout
from kdet.pipelines.datasets.formats.shared.listings import Listed, Listing, read_listings
from kdet.pipelines.datasets.formats.shared.objects import (
    NO_BOX,
    Box,
    around_ellipse,
    class_name,
    enclosing,
    from_corner,
    is_set,
    marks,
    turned,
)
from kdet.pipelines.datasets.formats.shared.xml_tree import Tree, parse_xml
from kdet.pipelines.datasets.problems import Problems
from kdet.pipelines.datasets.records import UNSPLIT, Annotations, Object, number, stated_size
from kdet.storage.reading import MB, FileError, read_bytes, reading

MAX_BYTES = 256 * MB
_WITH_AREA = ("", "any", "bbox", "rectangle", "polygon", "ellipse", "mask")  # types of label


def find(path: Path) -> list[Path]:
    def fits(file: Path) -> bool:
        return bool(re.search(rb"<annotations[\s>]", layout.head(file, 1024)))

    return layout.annotation_files(path, {".xml"}, fits)


def read(path: Path, problems: Problems) -> Annotations:
    return read_listings(find(path) or [path], path, _parse, problems)


def _parse(file: Path, problems: Problems) -> Listing:
    tree = parse_xml(file, read_bytes(file, MAX_BYTES), "CVAT XML", "annotations")
    images = []
    for image in tree.root.iterfind("image"):
        with problems.collecting(), reading(file, "CVAT XML", line=tree.lines[image]):
            objects = _objects([(shape, shape) for shape in image], tree, file, problems)
            size = stated_size(image.get("height"), image.get("width"))
            listed = Listed(image.attrib["name"], objects, size, tree.lines[image])
            images.append(_in_subset(listed, image.get("subset")))
    with reading(file, "CVAT XML"):
        images += _frames(tree, file, problems)
        labels = tree.root.iterfind("meta/*/labels/label")
        boxed = (label for label in labels if label.findtext("type", "") in _WITH_AREA)
        return Listing(images, [class_name(label.findtext("name")) for label in boxed])


def _in_subset(image: Listed, subset: str | None) -> Listed:
    """A project's export has a folder of images for each subset."""
    if not subset:
        return image
    split = layout.split_of(subset)
    return image._replace(name=f"{subset}/{image.name}", split=None if split == UNSPLIT else split)


def _frames(tree: Tree, file: Path, problems: Problems) -> list[Listed]:
    """The frames that tracks pass through."""
    tracks = tree.root.findall("track")
    if len({track.get("task_id") for track in tracks}) > 1:
        raise FileError(file, "holds the tracks of several videos; export it as CVAT for images")
    frames = defaultdict(list)
    for track in tracks:
        for shape in track.iterfind("*[@frame]"):
            if not is_set(shape.get("outside")):
                frames[int(shape.attrib["frame"])].append((shape, track))
    images = []
    for frame, shapes in sorted(frames.items()):
        listed = Listed(f"frame_{frame:06}.png", _objects(shapes, tree, file, problems))
        images.append(_in_subset(listed, tracks[0].get("subset")))
    return images


def _objects(
    shapes: list[tuple[Element, Element]], tree: Tree, file: Path, problems: Problems
) -> list[Object]:
    """Each shape comes with the element that has its label: itself or its track."""
    objects = []
    for shape, labelled in shapes:
        line = tree.lines[shape]
        with problems.collecting(), reading(file, "CVAT XML", line=line):
            if (box := _box(shape)) is None:
                if shape.tag != "tag":  # that is about the whole image
                    problems.add(NO_BOX, file, f"a <{shape.tag}> has no box; passed over", line)
                continue
            attributes = {pair.get("name", ""): pair.text for pair in shape.iterfind("attribute")}
            name = class_name(labelled.get("label"))
            objects.append(Object(*box, name, line, *marks(shape.attrib | attributes)))
    return objects


def _box(shape: Element) -> Box | None:
    def numbers(*keys: str) -> Box:
        a, b, c, d = (number(shape.attrib[key]) for key in keys)
        return a, b, c, d

    degrees = number(shape.get("rotation", "0"))
    if shape.tag == "box":
        return turned(numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    if shape.tag == "ellipse":
        return around_ellipse(*numbers("cx", "cy", "rx", "ry"), degrees)
    if shape.tag == "mask":
        return from_corner(*numbers("left", "top", "width", "height"))
    if shape.tag == "polygon":
        return enclosing([*map(number, re.split("[,;]", shape.attrib["points"]))])
    return None
