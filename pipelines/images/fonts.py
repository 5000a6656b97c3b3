"""Fonts that have the characters of a label, in any script."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path

from PIL import ImageFont

log = logging.getLogger(__name__)

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_STYLED = re.compile(r"bold|black|italic|oblique|light|thin|serif", re.IGNORECASE)


def runs_of(text: str, size: float, stand_in: str) -> list[tuple[str, Font]]:
    """`text` in pieces, each with its font. `stand_in` replaces characters that no font has."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if text.isascii():
        return [(text, _font(None, size))]
    runs = []
    for file, characters in groupby(text, _file_with):
        if file is None:
            _warn_of_missing_font()
        runs.append(("".join(characters) if file else stand_in, _font(file, size)))
    return runs


@lru_cache(64)
def _font(file: Path | None, size: float) -> Font:
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)


@cache
def _file_with(character: str) -> Path | None:
    return next((file for file in _files() if ord(character) in _code_points(file)), None)


def _files() -> Iterator[Path]:
    try:
        import matplotlib  # slow to import, and ASCII needs none of it
    except ImportError:  # an installation that only runs exports
        log.warning("Pictures need matplotlib to find a font for names that are not ASCII")
        return

    yield Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    yield from _system_files()


@cache
def _system_files() -> list[Path]:
    """Plain faces come first. Last Resort has only a box for every character."""
    from matplotlib.font_manager import findSystemFonts

    files = (Path(name) for name in findSystemFonts() if "lastresort" not in name.lower())
    return sorted(files, key=lambda file: (bool(_STYLED.search(file.name)), file))


@cache
def _code_points(file: Path) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        ImageFont.truetype(file, 11)  # refuses bitmap fonts, which have only their own sizes
        return frozenset(FT2Font(str(file)).get_charmap())
    except (OSError, RuntimeError):
        return frozenset()


@cache
def _warn_of_missing_font() -> None:
    log.warning(
        "No installed font has every character of the class names, so pictures show # and the "
        "class's number in their place. Install the Noto font of that script, such as Noto Sans "
        "CJK (on Debian, fonts-noto-cjk or fonts-noto-core)"
    )
