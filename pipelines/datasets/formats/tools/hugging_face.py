"""Hugging Face datasets: images with a metadata.jsonl, or Parquet files that hold them."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kdet.pipelines.datasets.formats import layout
from kdet.pipelines.datasets.formats.shared import embedded
from kdet.pipelines.datasets.formats.shared.box_forms import (
    CENTRE_AND_SIZE,
    CORNER_AND_SIZE,
    CORNERS,
    OpenForm,
)
from kdet.pipelines.datasets.formats.shared.listings import Listed, Listing, read_listings
from kdet.pipelines.datasets.formats.shared.objects import (
    SOLE_CLASS,
    class_name,
    marks,
    numbered_names,
)
from kdet.pipelines.datasets.problems import ASSUMED, Problems
from kdet.pipelines.datasets.records import Annotations, Object, stated_size
from kdet.storage.reading import (
    MAX_YAML_BYTES,
    MB,
    FileError,
    numbered_lines,
    parse_yaml,
    read_text,
    reading,
)

MAX_GROUP_BYTES = 4096 * MB  # of a group of Parquet rows, unpacked
ROWS_AT_ONCE = 32

_BOX_KEYS = ("bbox", "bboxes", "boxes")
_CLASS_KEYS = (
    *("category", "categories", "label", "labels", "category_id", "class", "name", "classes"),
    *("category_name", "class_name", "class_labels", "category_ids", "class_id"),
)
_BBOX = OpenForm(
    "bbox",
    (CORNER_AND_SIZE, CORNERS, CENTRE_AND_SIZE),
    CORNER_AND_SIZE,
    "Hugging Face's own form is [xmin, ymin, width, height]",
)

Row = dict[str, Any]


def find(path: Path) -> list[Path]:
    def fits(file: Path) -> bool:
        if file.suffix.lower() == ".parquet":
            return True
        is_metadata = file == path or file.name == "metadata.jsonl"
        return is_metadata and b'file_name"' in layout.head(file)

    return layout.annotation_files(path, {".jsonl", ".parquet"}, fits)


def read(path: Path, problems: Problems) -> Annotations:
    files = find(path) or [path]
    return read_listings(files, path, _parse, problems, fractions=None, shards=True)


def _parse(file: Path, problems: Problems) -> Listing:
    names: list[str] = []
    if file.suffix.lower() == ".parquet":
        names, rows = _parquet(file)
    else:
        rows = _json_lines(file, problems)
    names = names or _card_names(file.parent)
    images = []
    for line, row in rows:
        with problems.collecting(), reading(file, "Hugging Face metadata", line=line):
            images.append(_listed(row, names, file, line))
    used = {item.name for image in images for item in image.objects}
    if used == {SOLE_CLASS} and not names:
        message = f"every box has the class {SOLE_CLASS!r}; classes are read from category or label"
        problems.add(ASSUMED, file, message)
    return Listing(images, names or numbered_names(used), _BBOX)


def _json_lines(file: Path, problems: Problems) -> Iterator[tuple[int, Row]]:
    for line, text in numbered_lines(file):
        with problems.collecting():
            with reading(file, "JSON", line=line):
                row = json.loads(text)
            yield line, row


def _parquet(file: Path) -> tuple[list[str], Iterator[tuple[int, Row]]]:
    """The class names that the file has, and its rows with their numbers."""
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise FileError(file, "reading Parquet needs pyarrow; run `pip install pyarrow`") from None

    with reading(file, "Parquet", ArrowException):
        table = parquet.ParquetFile(file)
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            if group.total_byte_size > MAX_GROUP_BYTES:
                limit = f"the limit of {MAX_GROUP_BYTES // MB:,} MB"
                raise FileError(file, f"a group of its rows unpacks to more than {limit}")
        names = _declared_names(
            json.loads((table.metadata.metadata or {}).get(b"huggingface", "{}"))
        )

    def rows() -> Iterator[Row]:
        with table, reading(file, "Parquet", ArrowException):
            for batch in table.iter_batches(ROWS_AT_ONCE):
                yield from batch.to_pylist()

    return names, enumerate(rows(), start=1)


def _card_names(folder: Path) -> list[str]:
    """From the YAML at the top of the dataset's README.md."""
    for card in (folder / "README.md", layout.above(folder) / "README.md"):
        if b"class_label" in layout.head(card):
            top = re.match(r"(?s)---\s(.*?)\n---", read_text(card, MAX_YAML_BYTES))
            with reading(card, "dataset card"):
                return _declared_names(parse_yaml(top[1].encode(), card, True)) if top else []
    return []


def _declared_names(features: Any, key: object = None) -> list[str]:
    """The names of the first class label under one of `_CLASS_KEYS`, in a tree of features."""
    children: Iterable[tuple[object, Any]] = ()
    if isinstance(features, list):
        children = ((key, child) for child in features)
    elif isinstance(features, dict):
        key = features["name"] if isinstance(features.get("name"), str) else key
        if key in _CLASS_KEYS and isinstance(names := features.get("names"), list | dict):
            if isinstance(names, dict):
                names = [names[index] for index in sorted(names, key=int)]
            return [class_name(name) for name in names]
        children = ((k if k in _CLASS_KEYS else key, child) for k, child in features.items())
    return next(filter(None, (_declared_names(child, k) for k, child in children)), [])


def _listed(row: Row, names: Sequence[str], file: Path, line: int) -> Listed:
    if not isinstance(row, dict):
        raise ValueError("expected an object with a file_name")
    objects = [_object(item, names, line) for item in _items(row)]
    size = stated_size(row.get("height"), row.get("width"))
    image = row["image"] if isinstance(row.get("image"), dict) else {}
    name = str(row.get("file_name") or row.get("image_file_name") or image.get("path") or "")
    split = layout.stated_split(row.get("split"))
    if not image.get("bytes"):
        if not name:
            raise ValueError("the row has neither a file_name nor an image")
        return Listed(name, objects, size, line, split)
    place = embedded.place_for(file, line, name or f"{file.stem}-{line}.jpg")
    embedded.unpack(image["bytes"], place)
    return Listed(name, objects, size, line, split, place)


def _items(row: Row) -> list[Row]:
    """A mapping for each object. The file has a list of those, or a list for each key."""
    objects = row.get("objects", row.get("annotations", row))
    if not objects or isinstance(objects, list):
        return objects or []
    key = next((key for key in _BOX_KEYS if key in objects), None)
    if key is None:
        raise ValueError('there is no "bbox", so this is not a dataset of boxes')
    count = len(objects[key] or ())
    lists = {k: values for k, values in objects.items() if isinstance(values, list)}
    for other in _CLASS_KEYS:
        if other in lists and len(lists[other]) != count:
            raise ValueError(f"{count} boxes have {len(lists[other])} values of {other}")
    columns = {k: values for k, values in lists.items() if len(values) == count}
    return [objects | {k: values[n] for k, values in columns.items()} for n in range(count)]


def _object(item: Row, names: Sequence[str], line: int) -> Object:
    box = next((item[key] for key in _BOX_KEYS if key in item), None)
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError(f"expected a bbox of 4 numbers, not {box!r:.60}")
    label = next((item[key] for key in _CLASS_KEYS if key in item), SOLE_CLASS)
    if names and isinstance(label, int):
        if not 0 <= label < len(names):
            raise ValueError(f"class {label} is not one of the {len(names)} names, counted from 0")
        label = names[label]
    a, b, c, d = map(float, box)
    scalars = {key: value for key, value in item.items() if isinstance(value, int | float | str)}
    return Object(a, b, c, d, class_name(label), line, *marks(scalars))
