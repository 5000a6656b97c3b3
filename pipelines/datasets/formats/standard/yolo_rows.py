"""The rows of YOLO label files: boxes, polygons, and boxes with keypoints or a track id."""

import math
import re
from pathlib import Path

from kdet.pipelines.datasets.cleaning import MAX_FRACTION
from kdet.pipelines.datasets.formats.shared.objects import Box, enclosing, from_centre
from kdet.pipelines.datasets.formats.standard.yolo_settings import Classes
from kdet.pipelines.datasets.problems import ASSUMED, Problems
from kdet.pipelines.datasets.records import (
    MAX_BOXES,
    MAX_LABEL_BYTES,
    TOO_MANY_BOXES,
    Object,
    number,
)
from kdet.storage.reading import FileError, numbered_lines

SLACK = 0.05  # of the image, by which a keypoint may lie outside its box


class RowReader:
    """Reads one dataset's files, since only all of its rows can tell keypoints from polygons."""

    def __init__(self, classes: Classes, problems: Problems) -> None:
        self.classes, self.problems = classes, problems
        self.polygon_lengths: set[int] = set()
        self.may_be_keypoints = not classes.rows
        # Rows that are read as polygons, but are boxes if the dataset has only such long rows.
        self.doubtful: list[tuple[list[Object], int, Box]] = []
        self.has_plain_rows = bool(classes.rows)

    def objects(self, path: Path) -> list[Object]:
        lines = numbered_lines(path, MAX_LABEL_BYTES)
        if len(lines) > MAX_BOXES:
            raise FileError(path, TOO_MANY_BOXES)
        objects = []
        for line, text in lines:
            fields = text.split()
            if "," in text or ";" in text:  # from a spreadsheet, where a comma may also be decimal
                separator = r",?[\s;]+" if len(fields) > 1 or ";" in text else ","
                fields = [field for field in re.split(separator, text.rstrip(",")) if field]
            if not fields or text.startswith("#"):
                continue
            try:
                label, *values = map(number, fields)
                outline = self._outline(values)
                objects.append(self._object(label, outline, line))
                if len(outline) > 4 and _ends_like_a_box(values):
                    self.doubtful.append((objects, len(objects) - 1, from_centre(*values[:4])))
                elif len(outline) > 4 or len(values) == 4:
                    self.has_plain_rows = True
            except ValueError as error:
                self.problems.refuse(path, str(error), line)
        return objects

    def settle(self, dataset: Path) -> None:
        """After the last file: correct the lists that `objects` gave, or warn if in doubt."""
        if not self.has_plain_rows:
            for objects, n, box in self.doubtful:
                objects[n] = Object(*box, objects[n].name, objects[n].line)
        elif self.may_be_keypoints and len(self.polygon_lengths) == 1:
            message = (
                "the long rows are read as polygons, but all could be a box and its keypoints; "
                "set kpt_shape in a data.yaml for keypoints, or `task: segment` for polygons"
            )
            self.problems.add(ASSUMED, dataset, message)

    def _outline(self, values: list[float]) -> list[float]:
        """The four values of a box or those of a polygon, without keypoints or a track id."""
        if len(values) == 4:
            return values
        if len(values) > 4 and (self.classes.rows == "keypoints" or _has_visibilities(values)):
            return values[:4]
        if len(values) == 5 and _is_id(values[0]) and (values[0] > 1 or not _is_id(values[4])):
            return values[1:]  # trackers' training sets have the id first
        if len(values) == 6 and 0 <= values[4] <= 1 and values[5] > 1 and _is_id(values[5]):
            return values[:4]  # a tracker's score and id
        if len(values) % 2 and len(values) > 4 and _is_id(values[-1]):
            values = values[:-1]
        if len(values) < 4 or len(values) % 2:
            hint = "; is the last a score?" if len(values) == 5 else ""
            count = len(values) + 1
            raise ValueError(f"expected `class cx cy w h` or a polygon, not {count} values{hint}")
        if len(values) > 4:
            self.polygon_lengths.add(len(values))
            self.may_be_keypoints = self.may_be_keypoints and _fits_keypoints(values)
        return values

    def _object(self, label: float, values: list[float], line: int) -> Object:
        names = self.classes.names
        if label not in names:
            one_over = label == len(names)
            hint = "do the labels count from 1" if one_over else "are the names another set's"
            raise ValueError(
                f"class {label:g} is not one of the {len(names)} names, counted from 0; "
                f"{hint}, or is a name missing?"
            )
        for value in values:
            if not math.isfinite(value):
                raise ValueError(f"{value} is not finite; was it divided by an image size of 0?")
            if abs(value) > MAX_FRACTION:
                raise ValueError(f"{value:g} is not a fraction of the image; are these pixels?")
        box = from_centre(*values) if len(values) == 4 else enclosing(values)
        return Object(*box, names[int(label)], line)


def _is_id(value: float) -> bool:
    return value.is_integer() and value >= -1  # -1 is a box on no track


def _has_visibilities(values: list[float]) -> bool:
    """Whether triples of x, y and 0, 1 or 2 follow a box, in a row that no polygon could have."""
    flags = values[6::3]
    if len(values) % 3 != 1 or not set(flags) <= {0, 1, 2}:
        return False
    return len(values) % 2 == 1 or 2 in flags


def _ends_like_a_box(values: list[float]) -> bool:
    """Whether a polygon's values could be a box with flagged keypoints, or a score and track 1."""
    if len(values) == 6:
        return values[5] == 1
    return len(values) % 3 == 1 and set(values[6::3]) <= {0, 1}


def _fits_keypoints(values: list[float]) -> bool:
    """Whether the row is also a box in the image with points in it. Absent ones are at 0, 0."""
    x1, y1, x2, y2 = from_centre(*values[:4])
    if min(x1, y1) < -SLACK or max(x2, y2) > 1 + SLACK:
        return False
    step = 3 if len(values) % 3 == 1 and set(values[6::3]) <= {0, 1} else 2
    points = zip(values[4::step], values[5::step], strict=True)
    return all(
        (x, y) == (0, 0) or (x1 - SLACK <= x <= x2 + SLACK and y1 - SLACK <= y <= y2 + SLACK)
        for x, y in points
    )
