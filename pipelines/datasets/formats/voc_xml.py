"""One PASCAL VOC XML file."""

from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from kdet.pipelines.datasets.problems import Problems
from kdet.pipelines.datasets.records import MAX_LABEL_BYTES, Object, number, stated_size
from kdet.storage.reading import FileError, read_bytes, reading

CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Document(NamedTuple):
    filename: str
    size: tuple[float, float]
    size_line: int | None
    objects: list[Object]


def parse(path: Path, problems: Problems) -> Document:
    data = read_bytes(path, MAX_LABEL_BYTES)
    if not data.strip(b"\xef\xbb\xbf \t\r\n"):  # only white space or a byte order mark
        return Document("", (0, 0), None, [])
    with reading(path, "VOC XML", expat.ExpatError, LookupError):
        root, lines = _tree(path, data)
        if root.tag != "annotation":
            raise ValueError(f"the root element is <{root.tag}>, not <annotation>")
    objects = []
    for item in root.findall("object"):
        with problems.collecting(), reading(path, "VOC XML", line=lines[item]):
            objects.append(_object(item, lines[item]))
    size = stated_size(root.findtext("size/height"), root.findtext("size/width"))
    return Document(_text(root, "filename", ""), size, lines.get(root.find("size")), objects)


def _tree(path: Path, data: bytes) -> tuple[Element, dict[Element | None, int]]:
    """The root, and each element's line, which ElementTree's own parser does not give."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    lines: dict[Element | None, int] = {}

    def start(tag: str, attributes: dict[str, str]) -> None:
        lines[builder.start(tag, attributes)] = parser.CurrentLineNumber

    def refuse(*_: object) -> None:
        cause = "declares an XML entity, which could expand without limit"
        raise FileError(path, cause, parser.CurrentLineNumber)

    parser.StartElementHandler, parser.EndElementHandler = start, builder.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, refuse
    try:
        parser.Parse(data, True)
    except expat.ExpatError as error:
        if error.code == expat.errors.codes[expat.errors.XML_ERROR_INVALID_TOKEN]:
            data.decode()  # raises a clearer error if the file is not UTF-8, the usual cause
        raise
    return builder.close(), lines


def _object(item: Element, line: int) -> Object:
    x1, y1, x2, y2 = (number(_text(item, f"bndbox/{key}")) for key in CORNERS)
    # Corners count from 1 and are inclusive. Two that coincide are a stray click.
    if (x1, y1) != (x2, y2):
        x1, y1 = x1 - 1, y1 - 1
    difficult = _text(item, "difficult", "0").lower() in ("1", "true")
    return Object(x1, y1, x2, y2, _text(item, "name"), line, difficult=difficult)


def _text(element: Element, key: str, default: str | None = None) -> str:
    text = element.findtext(key, "").strip() or default
    if text is None:
        raise ValueError(f"an <{element.tag}> has no <{key}>")
    return text
