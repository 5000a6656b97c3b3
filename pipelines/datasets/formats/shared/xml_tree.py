"""Parsing XML safely, in the encoding that it declares, with each element's line."""

import re
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from kdet.storage.reading import FileError, reading

_DECLARATION = re.compile(rb"""<\?xml[^>]*?encoding\s*=\s*["']([\w.-]+)""")
# Windows programs declare these, and write the larger sets that include them.
_SUPERSETS = {"gb2312": "gbk", "shift_jis": "cp932", "euc-kr": "cp949"}


class Tree(NamedTuple):
    root: Element
    lines: dict[Element | None, int]  # which ElementTree's own parser does not give


def parse_xml(path: Path, data: bytes, kind: str, root_tag: str) -> Tree:
    builder, parser = TreeBuilder(), expat.ParserCreate()
    lines: dict[Element | None, int] = {}

    def start(tag: str, attributes: dict[str, str]) -> None:
        lines[builder.start(tag, attributes)] = parser.CurrentLineNumber

    def refuse(*_: object) -> None:
        cause = "declares an XML entity, which could expand without limit"
        raise FileError(path, cause, parser.CurrentLineNumber)

    parser.StartElementHandler, parser.EndElementHandler = start, builder.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, refuse
    with reading(path, kind, expat.ExpatError, LookupError):
        declared = _DECLARATION.match(data)  # expat itself knows no multi-byte encoding but UTF
        encoding = declared[1].decode().lower() if declared else ""
        try:
            parser.Parse(
                data.decode(_SUPERSETS.get(encoding, encoding)) if declared else data, True
            )
        except expat.ExpatError as error:
            is_token = error.code == expat.errors.codes[expat.errors.XML_ERROR_INVALID_TOKEN]
            if is_token and not declared:
                data.decode()  # raises a clearer error if the file is not UTF-8, the usual cause
            raise
        if (root := builder.close()).tag != root_tag:
            raise ValueError(f"the root element is <{root.tag}>, not <{root_tag}>")
    return Tree(root, lines)
