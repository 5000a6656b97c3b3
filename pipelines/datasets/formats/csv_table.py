"""CSV with a row for each box: keras-retinanet's, or any with a header that names the columns."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from kdet.pipelines.datasets.formats import layout
from kdet.pipelines.datasets.problems import NOT_USED, Problems
from kdet.pipelines.datasets.records import (
    Annotations,
    Entry,
    Object,
    Part,
    ids_from_zero,
    number,
    stated_size,
)
from kdet.storage.reading import FileError, read_text, reading

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
# Each column's headings, the likeliest first, in lower case and without punctuation.
_HEADINGS = {
    "image": ("filename", "imagepath", "filepath", "path", "image", "imagename", "file", "imageid"),
    "class": ("class", "classname", "label", "labelname", "category", "name"),
    **{key: (key, short) for key, short in zip(_CORNERS, ("x1", "y1", "x2", "y2"), strict=True)},
    "height": ("height", "imageheight"),
    "width": ("width", "imagewidth"),
}
_WITHOUT_HEADER = {
    6: ("image", *_CORNERS, "class"),
    8: ("image", "width", "height", "class", *_CORNERS),
}


def find(path: Path) -> list[Path]:
    def fits(file: Path) -> bool:
        box_row = rb"(?im)\bx_?min\b|\bx1\b|\.(jpe?g|png|bmp|webp|tiff?)\W+\d+([^\n]*?[,;\t]){4}"
        return bool(re.search(box_row, layout.head(file, 4096)))

    return layout.annotation_files(path, {".csv", ".tsv"}, fits)


def read(path: Path, problems: Problems) -> Annotations:
    files = layout.file_per_split(find(path), path, problems)
    listed = _listed_classes(next(iter(files.values())).parent)
    splits = {}
    for name, file in files.items():
        with problems.collecting():
            splits[name] = _entries(file, name, listed, problems)
    used = {item.name for entries in splits.values() for e in entries for item in e.objects}
    categories = listed or ids_from_zero(sorted(used))
    parts = {name: Part(entries, categories) for name, entries in splits.items()}
    return Annotations(list(categories.values()), parts)


def _rows(file: Path) -> Iterator[tuple[int, list[str], str]]:
    """The line, cells and delimiter of each row that is not blank."""
    text = read_text(file)
    first = re.match(r"\s*(.*)", text)[1]  # type: ignore[index]
    delimiter = max("\t;,", key=lambda mark: min(first.count(mark), 5))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    with reading(file, "CSV", csv.Error):
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and cells[0] != "sep=":
                yield reader.line_num, cells, delimiter


def _listed_classes(folder: Path) -> dict[int | str, str]:
    """The classes in keras-retinanet's file of `name,id` rows, if `folder` has one."""
    for file in sorted(folder.glob("*[Cc]lass*.csv")):
        if file not in find(folder):
            rows = [cells for _, cells, _ in _rows(file) if len(cells) > 1]
            pairs = sorted((int(key), name) for name, key, *_ in rows if key.isdecimal())
            if len(dict(pairs)) < len(pairs) or len({name for _, name in pairs}) < len(pairs):
                raise FileError(file, "lists a class name or an id twice")
            return dict(pairs)
    return {}


def _columns(file: Path, line: int, cells: list[str]) -> tuple[dict[str, int], bool]:
    """Where each column is, and whether `cells` are a header."""
    if len(cells) == 1 and len(re.findall("[,;]", cells[0])) >= 5:
        raise FileError(file, "the row is one quoted cell; split it into columns first", line)
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    columns = {}
    for key, options in _HEADINGS.items():
        if found := [headings.index(option) for option in options if option in headings]:
            columns[key] = found[0]
    if missing := [key for key in _WITHOUT_HEADER[6] if key not in columns]:
        width = max(max(n for n, cell in enumerate(cells, start=1) if cell), 6)
        if len(columns) > 1 or width not in _WITHOUT_HEADER:
            raise FileError(
                file,
                f"found no column for {', '.join(missing)}; expected the header filename,width,"
                "height,class,xmin,ymin,xmax,ymax, or rows of path,x1,y1,x2,y2,class",
                line,
            )
        return {key: n for n, key in enumerate(_WITHOUT_HEADER[width])}, False
    return columns, True


def _entries(
    file: Path, split: str, listed: dict[int | str, str], problems: Problems
) -> list[Entry]:
    objects: dict[str, list[Object]] = defaultdict(list)
    stated: dict[str, tuple[tuple[float, float], int]] = {}
    columns: dict[str, int] = {}
    known = set(listed.values())
    for line, cells, delimiter in _rows(file):
        if not columns:
            first = cells
            columns, is_header = _columns(file, line, cells)
            if is_header:
                for cell in (cell for cell in cells if cell.lower() in ("split", "subset", "set")):
                    message = f"the column {cell} is not used; give each split a file of its own"
                    problems.add(NOT_USED, file, message, line)
                continue
        elif is_header and cells == first:  # joined files repeat the header
            continue
        row = {key: cells[n] if n < len(cells) else "" for key, n in columns.items()}
        try:
            if any(cells[len(first) :]):
                raise ValueError(f"has {len(cells)} values, not {len(first)}; is a comma unquoted?")
            if not row["image"]:
                raise ValueError("names no image")
            size = stated_size(row.get("height"), row.get("width"))
            stated.setdefault(row["image"], (size, line))
            if any(row[key] for key in _CORNERS):
                objects[row["image"]].append(_object(row, line, delimiter, known))
        except ValueError as error:
            problems.refuse(file, str(error), line)
    entries: dict[Path, Entry] = {}  # rows may spell the path of one image in several ways
    for name, path in layout.locate_images(file, split, list(stated)).items():
        entry = entries.get(path, Entry(path, path.stem, file, [], *stated[name]))
        entries[path] = entry._replace(objects=[*entry.objects, *objects[name]])
    return list(entries.values())


def _object(row: dict[str, str], line: int, delimiter: str, known: set[str]) -> Object:
    if not row["class"]:
        raise ValueError("the box has no class")
    if known and row["class"] not in known:
        raise ValueError(f"the class {row['class']!r} is not in the CSV file of classes")
    for key in _CORNERS:
        if delimiter != ";" and re.fullmatch(r"[1-9]\d?,\d{3}", row[key]):
            raise ValueError(f"the comma in {row[key]} may mark thousands or decimals")
    x1, y1, x2, y2 = (number(row[key]) for key in _CORNERS)
    return Object(x1, y1, x2, y2, row["class"], line)
