"""What the headings of a table of boxes mean."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from kdet.pipelines.datasets.formats.shared.box_forms import (
    CENTRE_AND_SIZE,
    CORNER_AND_SIZE,
    CORNERS,
    Form,
    OpenForm,
)
from kdet.pipelines.datasets.formats.shared.objects import MARKS, plain

# Columns of yes and no, and the split that each answer means.
SPLIT_FLAGS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("val", "train")),
    "istest": ("test", "train"),
    **dict.fromkeys(("istrain", "istraining"), ("train", "val")),
}
# Each column's headings, the likeliest first, as `heading_of` gives them.
_HEADINGS = {
    "image": (
        *("filename", "imagepath", "filepath", "path", "image", "imagename", "file", "imageid"),
        *("imagefile", "imagefilename", "imgpath", "imgname", "img", "imgid", "fname", "frame"),
    ),
    "class": (
        *("classname", "labelname", "categoryname", "class", "label", "category", "name"),
        *("labels", "classes", "species", "tag", "object", "type", "cls"),
        *("classid", "categoryid", "labelid"),
    ),
    "height": ("imageheight", "imgheight", "imgh", "height"),
    "width": ("imagewidth", "imgwidth", "imgw", "width"),
    "split": ("split", "subset", "set", "datasplit", "mluse", "partition", *SPLIT_FLAGS),
    "rotation": ("rotation",),
    "angle": ("angle", "theta"),
}
# Pairs of headings. Any of them may also start with box or bbox.
_FIRST_CORNERS = (
    *(("xmin", "ymin"), ("minx", "miny"), ("left", "top"), ("xtl", "ytl"), ("xleft", "ytop")),
    *(("topleftx", "toplefty"), ("x0", "y0"), ("x1", "y1")),
)
_SECOND_CORNERS = (
    *(("xmax", "ymax"), ("maxx", "maxy"), ("right", "bottom"), ("xbr", "ybr")),
    *(("xright", "ybottom"), ("bottomrightx", "bottomrighty"), ("x2", "y2"), ("x1", "y1")),
)
_CENTRES = (
    *(("cx", "cy"), ("xc", "yc"), ("xcenter", "ycenter"), ("centerx", "centery")),
    *(("xcentre", "ycentre"), ("centrex", "centrey")),
)
_SIZES = (("w", "h"), ("bw", "bh"), ("width", "height"))
_NAMED_CORNERS = (("tl", "tr", "br", "bl"), ("topleft", "topright", "bottomright", "bottomleft"))
_UNIT = re.compile(r"(?<=\w)[\W_]+(px|pixels?|norm|normali[sz]ed)\W*$", re.IGNORECASE)
_PREFIXES = ("bbox", "box", "")

_LISTS = ("bbox", "box", "bboxes", "boxes", "boundingbox", "boxesstring")
_LIST_FORMS = {"xyxy": CORNERS, "xywh": CORNER_AND_SIZE, "cxcywh": CENTRE_AND_SIZE}

_XY = OpenForm(
    "x, y and the size",
    (CORNER_AND_SIZE, CENTRE_AND_SIZE),
    None,
    "Name the columns xmin and ymin for a corner, or cx and cy for a centre",
)
_LIST = OpenForm(
    "the box column",
    (CORNER_AND_SIZE, CORNERS, CENTRE_AND_SIZE),
    CORNER_AND_SIZE,
    "The heading bbox_xywh, bbox_xyxy or bbox_cxcywh would settle it",
)
NO_BOX_COLUMNS = (
    "found no columns for the box; name them xmin,ymin,xmax,ymax, or xmin,ymin,w,h, or "
    "cx,cy,w,h, or x1,y1 to x4,y4, or have one bbox column"
)


class Columns(NamedTuple):
    named: dict[str, int]  # the place of each key of `_HEADINGS` that the table has
    box: Sequence[int]  # four numbers, one list of them, or the points of an outline
    form: Form | OpenForm = CORNERS  # of four numbers
    marks: Sequence[tuple[str, int]] = ()
    header: Sequence[str] = ()


WITHOUT_HEADER = {
    6: Columns({"image": 0, "class": 5}, range(1, 5)),
    8: Columns({"image": 0, "width": 1, "height": 2, "class": 3}, range(4, 8)),
}


def heading_of(cell: str) -> str:
    """Without case, punctuation or a unit: X min (px) is xmin."""
    return plain(_UNIT.sub("", cell))


def is_header(cells: Sequence[str]) -> bool:
    """Whether a row names at least two columns that a table of boxes has."""
    known = {*itertools.chain(*_HEADINGS.values(), *_FIRST_CORNERS, *_SECOND_CORNERS), *_LISTS}
    return len(known.intersection(map(heading_of, cells))) > 1 or names_a_box(cells)


def names_a_box(cells: Sequence[str]) -> bool:
    return _box_columns([heading_of(cell) for cell in cells]) is not None


def columns_of(header: Sequence[str], split: int | None = None) -> Columns:
    """`split` is the place of a column whose values are splits, whatever its heading."""
    headings = [heading_of(cell) for cell in header]
    if (found := _box_columns(headings)) is None:
        raise ValueError(NO_BOX_COLUMNS)
    box, form = found
    for place in box:
        if headings.count(headings[place]) > 1:
            raise ValueError(
                f"two columns are named {header[place]}; name the box's size w and h, and the "
                "image's image_width and image_height"
            )
    free = {heading: n for n, heading in reversed([*enumerate(headings)]) if n not in box}
    named = {}
    if split is not None and free.keys().isdisjoint(_HEADINGS["split"]):
        free = {heading: n for heading, n in free.items() if n != split}
        named["split"] = split
    for key, options in _HEADINGS.items():
        if places := [free[option] for option in options if option in free]:
            named[key] = places[0]
    if "image" not in named and "name" in free:
        named = {key: n for key, n in named.items() if n != free["name"]} | {"image": free["name"]}
    if "image" not in named:
        raise ValueError("found no column for the image; name it filename")
    marks = [(heading, n) for heading, n in free.items() if heading in MARKS]
    return Columns(named, box, form, marks, header)


def _box_columns(headings: list[str]) -> tuple[list[int], Form | OpenForm] | None:
    def pair(options: Sequence[tuple[str, str]], taken: Sequence[int] = ()) -> list[int]:
        for prefix, (x, y) in itertools.product(_PREFIXES, options):
            if prefix + x in headings and prefix + y in headings:
                places = [headings.index(prefix + x), headings.index(prefix + y)]
                if places != taken:
                    return places
        return []

    for corners in _NAMED_CORNERS:
        pairs = [pair([(f"{c}x", f"{c}y"), (f"x{c}", f"y{c}")]) for c in corners]
        if all(pairs):
            return [*itertools.chain(*pairs)], CORNERS
    numbered = (re.fullmatch(r"(?:b?box)?x(\d{1,3})", heading) for heading in headings)
    numbers = sorted({int(match[1]) for match in numbered if match})
    points = [place for n in numbers for place in pair([(f"x{n}", f"y{n}")])]
    first, size, centre, xy = pair(_FIRST_CORNERS), pair(_SIZES), pair(_CENTRES), pair([("x", "y")])
    second = pair(_SECOND_CORNERS, first)
    if len(points) > 4:  # an outline, unless these are keypoints beside a box
        first, second = ([] if set(corner) <= set(points) else corner for corner in (first, second))
    if first and second:
        return first + second, CORNERS
    if first and size:
        return first + size, CORNER_AND_SIZE
    if centre and size:
        return centre + size, CENTRE_AND_SIZE
    if xy and second:
        return xy + second, CORNERS
    if xy and size:  # makesense.ai's bbox_x is a corner
        return xy + size, _XY if headings[xy[0]] == "x" else CORNER_AND_SIZE
    if len(points) > 4:
        return points, CORNERS
    for place, heading in enumerate(headings):
        for ending, form in _LIST_FORMS.items():
            if heading in (ending, f"bbox{ending}", f"box{ending}"):
                return [place], form
    return next((([headings.index(name)], _LIST) for name in _LISTS if name in headings), None)
