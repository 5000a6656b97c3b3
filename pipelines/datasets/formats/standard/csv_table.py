"""CSV with a row for each box: keras-retinanet's, or any with a header that names the columns."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kdet.pipelines.datasets.cleaning import MAX_FRACTION
from kdet.pipelines.datasets.formats import layout, predicted
from kdet.pipelines.datasets.formats.shared.box_forms import Form, OpenForm
from kdet.pipelines.datasets.formats.shared.listings import Listed, Listing, read_listings
from kdet.pipelines.datasets.formats.shared.objects import (
    SOLE_CLASS,
    Box,
    enclosing,
    is_set,
    marks,
    plain,
    turned,
)
from kdet.pipelines.datasets.formats.standard import csv_columns
from kdet.pipelines.datasets.formats.standard.csv_columns import Columns
from kdet.pipelines.datasets.problems import ASSUMED, NOT_USED, Problems
from kdet.pipelines.datasets.records import UNSPLIT, Annotations, Object, number, stated_size
from kdet.pipelines.images.pillow_files import SUFFIXES
from kdet.storage.reading import FileError, read_text, reading

TITLE_ROWS = 20  # that may stand above the header

_BOX_ROW = rb"(?im)\bx_?min\b|\bx1\b|\.(jpe?g|png|bmp|webp|tiff?)\W+\d+([^\n]*?[,;\t]){4}"
_EMPTY = ("", "[]", "no_box", "na", "null", "none")  # in place of a box
_NULLS = ("null", "NULL", "nan", "NaN", "None", "NA")  # as programs write a missing class


class Row(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str


class ClassTable(NamedTuple):
    """A second file, of classes."""

    listed: dict[int | str, str]  # keras-retinanet's `name,id` rows, which must hold every class
    names: dict[str, str]  # for what a class column may hold in place of a name


def find(path: Path) -> list[Path]:
    def fits(file: Path) -> bool:
        start = layout.head(file, 4096)
        if start.startswith(predicted.TABLE_START):  # it would hide the labels beside it
            return False
        lines = start.decode(errors="replace").splitlines()[:TITLE_ROWS]
        rows = (re.split("[,;\t]", line) for line in lines if re.search("[,;\t]", line))
        has_header = any(csv_columns.names_a_box(cells) for cells in rows if _is_text(cells))
        return has_header or bool(re.search(_BOX_ROW, start))

    return layout.annotation_files(path, {".csv", ".tsv"}, fits)


def read(path: Path, problems: Problems) -> Annotations:
    files = find(path) or [path]
    classes = _class_table(min(files, key=lambda f: layout.split_of(f.name) != "train").parent)
    found = read_listings(files, path, partial(_parse, classes), problems, fractions=None)
    if not classes.listed:
        return found
    parts = {name: part._replace(categories=classes.listed) for name, part in found.splits.items()}
    return Annotations(list(classes.listed.values()), parts)


def _is_text(cells: Sequence[str]) -> bool:
    """Whether a row could be a header. In a table of classes, `3,box` is not one."""
    return not any(re.fullmatch(r"[\d.]+|/m/.*", cell.strip(' "')) for cell in cells[:2])


def _rows(file: Path) -> Iterator[Row]:
    """The rows that are not blank."""
    text = read_text(file)
    lines = [re.sub('"[^"]*"', "", line) for line in text[: 1 << 16].splitlines()[:TITLE_ROWS]]
    # Decimal commas may outnumber the delimiters, but are not in every line, as those are.
    delimiter = max("\t;,", key=lambda mark: sum(min(line.count(mark), 3) for line in lines))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    with reading(file, "CSV", csv.Error):
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and cells[0] != "sep=":
                yield Row(reader.line_num, cells, delimiter)


def _class_table(folder: Path) -> ClassTable:
    """From `name,id` rows, or from `id,name` rows such as Open Images has."""
    tables = find(folder)
    for file in sorted(folder.glob("*[Cc]lass*.csv")):
        if file not in tables:
            rows = [row.cells[:2] for row in _rows(file) if len(row.cells) > 1]
            body = [row for row in rows[1:] or rows if row[1]]
            if not all(second.isdecimal() for _, second in body):
                return ClassTable({}, {key: name for key, name in rows if name})
            pairs = sorted((int(key), name) for name, key in rows if key.isdecimal())
            if len(dict(pairs)) < len(pairs) or len({name for _, name in pairs}) < len(pairs):
                raise FileError(file, "lists a class name or an id twice")
            by_id = {str(key): name for key, name in pairs}
            return ClassTable(dict(pairs), by_id | {name: name for _, name in pairs})
    return ClassTable({}, {})


def _table(file: Path) -> tuple[Columns, int, list[Row]]:
    """The columns, how many there are, and the rows below any title and header."""
    rows = list(_rows(file))
    if not rows:
        return csv_columns.WITHOUT_HEADER[6], 6, rows
    headers = []
    for n, (_, cells, _) in enumerate(rows[:TITLE_ROWS]):
        if Path(cells[0]).suffix.lower() in SUFFIXES:
            if not any(cell for title in rows[:n] for cell in title.cells[1:]):
                del rows[:n]
            break
        if sum(map(bool, cells)) > 1 and _is_text(cells) and csv_columns.is_header(cells):
            headers.append(n)
    if headers:  # a title may have some of a header's words
        n = next((n for n in headers if csv_columns.names_a_box(rows[n].cells)), headers[0])
        (line, cells, _), body = rows[n], rows[n + 1 :]
        try:
            return csv_columns.columns_of(cells, _split_column(cells, body)), len(cells), body
        except ValueError as error:
            raise FileError(file, str(error), line) from error
    line, cells, _ = rows[0]
    if len(cells) == 1 and len(re.findall("[,;]", cells[0])) >= 5:
        raise FileError(file, "the row is one quoted cell; split it into columns first", line)
    width = max(max(n for n, cell in enumerate(cells, start=1) if cell), 6)
    if width not in csv_columns.WITHOUT_HEADER:
        cause = f"{csv_columns.NO_BOX_COLUMNS}. Without a header, rows are path,x1,y1,x2,y2,class"
        raise FileError(file, cause, line)
    return csv_columns.WITHOUT_HEADER[width], len(cells), rows


def _split_column(header: list[str], rows: list[Row]) -> int | None:
    """The place of a column that holds two or three splits and nothing else."""
    for n in range(len(header)):
        values = (cells[n] for _, cells, _ in rows if any(cells[n : n + 1]) and cells != header)
        splits = set()
        for value in values:
            splits.add(layout.stated_split(value))
            if None in splits:
                break
        if None not in splits and len(splits) > 1:
            return n
    return None


def _parse(classes: ClassTable, file: Path, problems: Problems) -> Listing:
    columns, width, rows = _table(file)
    images: dict[tuple[str, str], Listed] = {}
    for line, cells, delimiter in rows:
        if cells == columns.header:  # joined files repeat it
            continue
        padded = cells + [""] * (max(width, 8) - len(cells))
        row = {key: padded[n] for key, n in columns.named.items()}
        try:
            if any(cells[width:]):
                raise ValueError(f"has {len(cells)} values, not {width}; is a comma unquoted?")
            if not row["image"]:
                raise ValueError("names no image")
            if (key := (row["image"], row.get("split", ""))) not in images:
                size = stated_size(row.get("height"), row.get("width"))
                images[key] = Listed(row["image"], [], size, line)
            if boxes := _boxes([padded[n] for n in columns.box], columns.form, delimiter):
                boxes = _turned(boxes, row.get("rotation", ""), columns)
                name = _class(row.get("class", SOLE_CLASS), classes)
                flags = marks({mark: padded[n] for mark, n in columns.marks})
                images[key].objects.extend(Object(*box, name, line, *flags) for box in boxes)
        except ValueError as error:
            problems.refuse(file, str(error), line)
    _note_doubts(columns, rows, file, problems)
    open_form = columns.form if isinstance(columns.form, OpenForm) else None
    return Listing(_with_splits(images, columns, file, problems), open_form=open_form)


def _note_doubts(columns: Columns, rows: list[Row], file: Path, problems: Problems) -> None:
    def values(key: str) -> set[str]:
        n = columns.named.get(key)
        return set() if n is None else {cells[n] for _, cells, _ in rows if len(cells) > n}

    if "class" not in columns.named:
        message = f"no column is named class or label, so every box has the class {SOLE_CLASS!r}"
        problems.add(ASSUMED, file, message)
    for name in sorted(values("class").intersection(_NULLS)):
        place = columns.named["class"]
        named = (row for row in rows if row.cells[place : place + 1] == [name])
        boxed = (row for row in named if not _is_empty(_cells(row.cells, columns.box)))
        if first := next(boxed, None):
            message = f"{name!r} is read as the name of a class, but may mean that it is missing"
            problems.add(ASSUMED, file, message, first.line)
    if len(columns.box) <= 4 and any(value.strip("0.,-") for value in values("angle")):
        heading = columns.header[columns.named["angle"]]
        message = (
            f"the column {heading} is not used; if the boxes turn about their centres, "
            "name it rotation and give degrees"
        )
        problems.add(NOT_USED, file, message)


def _cells(cells: list[str], places: Sequence[int]) -> list[str]:
    """A row may end early."""
    return [cells[n] if n < len(cells) else "" for n in places]


def _is_empty(cells: list[str]) -> bool:
    return all(cell.lower() in _EMPTY for cell in cells)


def _turned(boxes: list[Box], rotation: str, columns: Columns) -> list[Box]:
    """The rotation is in degrees about the centre. An outline is turned already."""
    if len(columns.box) > 4 or not (degrees := number(rotation or "0")):
        return boxes
    if isinstance(columns.form, OpenForm):
        raise ValueError(f"a box with a rotation needs a stated form. {columns.form.remedy}")
    if max(map(max, boxes)) <= MAX_FRACTION:
        raise ValueError("a box with a rotation must be in pixels, or be given as x1,y1 to x4,y4")
    return [turned(box, degrees) for box in boxes]


def _boxes(cells: list[str], form: Form | OpenForm, delimiter: str) -> list[Box]:
    """Corners, or the four numbers as they are if their form is open."""
    if _is_empty(cells):
        return []
    if len(cells) == 1:
        groups = [re.findall(r"[^\s,[(]+", text) for text in re.split(r"[\]);]", cells[0])]
        groups = [group for group in groups if group]
        if all(len(group) == 2 for group in groups):  # a list of points
            groups = [[*itertools.chain(*groups)]]
        if any(len(group) != 4 for group in groups):
            hint = "four corners need the columns x1,y1 to x4,y4"
            raise ValueError(f"expected 4 numbers for each box, not {cells[0]!r:.60}; {hint}")
    else:
        groups = [cells if len(cells) == 4 else [cell for cell in cells if cell]]
        for cell in cells:
            if delimiter != ";" and "," in cell and re.fullmatch(r"[1-9]\d?,\d{3}", cell):
                raise ValueError(f"the comma in {cell} may mark thousands or decimals")
    boxes = []
    for group in groups:
        values = [*map(number, group)]
        if len(cells) > 4:
            boxes.append(enclosing(values))
        else:
            a, b, c, d = values
            boxes.append(form.corners(a, b, c, d) if isinstance(form, Form) else (a, b, c, d))
    return boxes


def _class(text: str, classes: ClassTable) -> str:
    if not text:
        raise ValueError("the box has no class")
    if classes.listed and text not in classes.names:
        raise ValueError(f"the class {text!r} is not in the CSV file of classes")
    return classes.names.get(text, text)


def _with_splits(
    images: dict[tuple[str, str], Listed], columns: Columns, file: Path, problems: Problems
) -> list[Listed]:
    """`images` go by their name and their value in the split column."""
    if "split" not in columns.named:
        return list(images.values())
    heading = columns.header[columns.named["split"]]
    splits = {}
    for _, value in images:
        if answers := csv_columns.SPLIT_FLAGS.get(plain(heading)):
            splits[value] = answers[0] if is_set(value) else answers[1]
        else:
            splits[value] = layout.stated_split(value) or layout.split_of(value)
    if set(splits.values()) <= {UNSPLIT}:
        message = f"the column {heading} is not used; it holds none of train, val and test"
        problems.add(NOT_USED, file, message)
        return list(images.values())
    for (_, value), image in images.items():
        if splits[value] == UNSPLIT and value.lower() not in ("", "unassigned"):
            raise FileError(file, f"the {heading} {value!r} is not train, val or test", image.line)
    return [image._replace(split=splits[value]) for (_, value), image in images.items()]
