"""From the shapes, marks and names that tools write to an `Object`'s box, flags and class."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

Box = tuple[float, float, float, float]

NO_BOX = "Shapes passed over for having no box"
SOLE_CLASS = "object"  # where the labels name none

_CROWD = ("iscrowd", "crowd", "isgroupof", "groupof", "ignore", "ignored", "isignored")
_DIFFICULT = ("difficult", "isdifficult")
MARKS = (*_CROWD, *_DIFFICULT)


@lru_cache(maxsize=1024)
def plain(key: str) -> str:
    """A heading or key in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", key.lower())


def is_set(value: object) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes", "y")


def marks(attributes: Mapping[str, Any]) -> tuple[bool, bool]:
    """Whether a region is a crowd, as one to ignore is too, and whether it is difficult."""
    keys = {plain(key) for key, value in attributes.items() if value and is_set(value)}
    return not keys.isdisjoint(_CROWD), not keys.isdisjoint(_DIFFICULT)


def class_name(value: object) -> str:
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError(f"a class needs a name, not {json.dumps(value, default=str):.40}")
    return str(value).strip()


def numbered_names(names: Iterable[str]) -> list[str]:
    """The distinct names, sorted so that 2 comes before 10."""
    return sorted(set(names), key=lambda name: (len(name) if name.isdecimal() else math.inf, name))


def enclosing(values: Sequence[float]) -> Box:
    """The upright box around the points x, y, x, y, ..."""
    if not values or len(values) % 2:
        raise ValueError(f"{len(values)} numbers are not a list of points")
    if any(map(math.isnan, values)):  # `min` would pass over it
        return math.nan, math.nan, math.nan, math.nan
    xs, ys = values[0::2], values[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def around_points(points: Iterable[Sequence[Any]]) -> Box:
    return enclosing([float(value) for x, y in points for value in (x, y)])


def from_corner(x: float, y: float, width: float, height: float) -> Box:
    return x, y, x + width, y + height


def from_centre(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def turned(box: Box, degrees: float, pivot: tuple[float, float] | None = None) -> Box:
    """The upright box around `box` after it turns clockwise about `pivot`, or its centre."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    px, py = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    corners = ((x - px, y - py) for x in (x1, x2) for y in (y1, y2))
    return around_points((px + x * cos - y * sin, py + x * sin + y * cos) for x, y in corners)


def around_ellipse(x: float, y: float, x_radius: float, y_radius: float, degrees: float) -> Box:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    width = 2 * math.hypot(x_radius * cos, y_radius * sin)
    return from_centre(x, y, width, 2 * math.hypot(x_radius * sin, y_radius * cos))
