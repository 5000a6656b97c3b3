"""The TensorFlow Object Detection API's TFRecords, with its label map.

The images are unpacked into the cache, so that everything else can treat them as files.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kdet.pipelines.datasets.formats import layout
from kdet.pipelines.datasets.formats.shared import embedded
from kdet.pipelines.datasets.formats.shared.objects import MARKS, class_name, marks, plain
from kdet.pipelines.datasets.problems import NOT_USED, Problems
from kdet.pipelines.datasets.records import Annotations, Entry, Object, Part, stated_size
from kdet.pipelines.images.pillow_files import SUFFIXES
from kdet.storage.paths import content_of, visible_files
from kdet.storage.reading import MAX_YAML_BYTES, FileError, read_text, reading

_NAME = re.compile(r"\.(tf)?rec(ord)?s?(-\d+(-of-\d+)?)?(\.gz)?$", re.IGNORECASE)
_FRAME_BYTES = 16  # the length and checksums around a record
_DAMAGED = "truncated, damaged or not a TFRecord file"
_SHARD = re.compile(r"-(\d+)-of-(\d+)")
_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[{}]|[\w.-]+""")


def find(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if _NAME.search(path.name) else []
    inner = layout.annotation_folders(path, "records", "tfrecords")
    files = []
    for folder in (path, *inner):
        kinds = content_of(folder).files.items()
        names = (name for suffix, own in kinds if suffix not in SUFFIXES for name in own)
        files += [folder / name for name in sorted(filter(_NAME.search, names))]
    return [file for file in files if file.is_file()]


def read(path: Path, problems: Problems) -> Annotations:
    splits = {}
    for split, files in layout.group_by_split(find(path), path, problems).items():
        if path.is_dir():
            _check_shards(files, problems)
        categories = _label_map(files[0].parent)
        mapped = bool(categories)
        entries = []
        for file in files:
            with problems.collecting():
                entries += _entries(file, categories, mapped, problems)
        categories = dict(sorted(categories.items()))
        splits[split] = Part(entries, categories, fractions=True, ignores_exif=True)
    return Annotations.from_categories(splits)


def _check_shards(files: list[Path], problems: Problems) -> None:
    sets: dict[Path, list[int]] = {}
    for file in files:
        if match := _SHARD.search(file.name):
            sets.setdefault(file.with_name(_SHARD.sub("-*", file.name)), []).append(int(match[2]))
    for pattern, totals in sets.items():
        if len(totals) < totals[0]:
            message = f"only {len(totals)} of its {totals[0]} shards are here"
            problems.add("Sets of shards that are not complete", pattern, message)


def _label_map(folder: Path) -> dict[Any, str]:
    """Ids and class names from the .pbtxt file in `folder` or one level up, if there is one."""
    for place in (folder, layout.above(folder)):
        texts = visible_files(place, {".pbtxt"}, depth=0)
        files = [file for file in texts if re.search(rb"\bitem\W*{", layout.head(file))]
        maps = [_parse_label_map(file) for file in files]
        if any(other != maps[0] for other in maps):
            raise FileError(place, f"{', '.join(f.name for f in files)} differ; keep one label map")
        if maps:
            return maps[0]
    return {}


def _parse_label_map(file: Path) -> dict[Any, str]:
    from google.protobuf.text_encoding import CUnescape

    tokens = [t for t in _TOKEN.findall(read_text(file, MAX_YAML_BYTES)) if not t.startswith("#")]
    names, item, depth = {}, {}, 0
    with reading(file, "label map"):
        for key, value in zip(tokens, [*tokens[1:], ""], strict=True):
            depth += {"{": 1, "}": -1}.get(key, 0)
            if depth == 1 and key in ("id", "name", "display_name"):  # keypoints have ids too
                item[key] = value if key == "id" else CUnescape(value[1:-1]).decode()
            elif depth == 0 and key == "}":
                if int(item["id"]) in names:
                    raise ValueError(f"two items have the id {item['id']}")
                names[int(item["id"])] = class_name(item.get("display_name") or item["name"])
                item = {}
    if names.get(0) == "background":
        del names[0]
    return names


def _examples(file: Path) -> Iterator[dict[str, Any]]:
    """Each example's features, as lists."""
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    compression = "GZIP" if layout.head(file, 3) == b"\x1f\x8b\x08" else ""
    count = size = 0
    try:
        for record in tf.data.TFRecordDataset(os.fsencode(file), compression).as_numpy_iterator():
            features = tf.train.Example.FromString(record).features.feature
            kinds = {key: feature.WhichOneof("kind") for key, feature in features.items()}
            yield {key: getattr(features[key], kind).value for key, kind in kinds.items() if kind}
            count, size = count + 1, size + len(record) + _FRAME_BYTES
    except (tf.errors.OpError, DecodeError) as error:
        raise FileError(file, _DAMAGED, count + 1) from error
    # TensorFlow can take a record that is cut short for the end of the file.
    expected = file.stat().st_size
    if compression:
        with file.open("rb") as raw:
            raw.seek(-4, os.SEEK_END)
            expected = int.from_bytes(raw.read(), "little")
    if (size - expected) % 2**32:  # gzip keeps the size in 32 bits
        raise FileError(file, _DAMAGED, count + 1)


def _entries(
    file: Path, categories: dict[Any, str], mapped: bool, problems: Problems
) -> list[Entry]:
    """Without a label map, `categories` grows with the names in the records."""
    entries = []
    renamed: dict[tuple[str, str], int] = {}
    for line, example in enumerate(_examples(file), start=1):
        with problems.collecting(), reading(file, "detection example", IndexError, line=line):
            stated, source_id = (
                example.get(f"image/{key}", [b""])[0].decode(errors="replace")
                for key in ("filename", "source_id")
            )
            image = embedded.place_for(file, line, stated)
            if not any(example.get("image/encoded", ())):
                cause = "has no image in image/encoded; export it again with its images"
                raise FileError(file, cause, line)
            embedded.unpack(example["image/encoded"][0], image)
            image_id: int | str = image.stem if source_id in ("", stated) else source_id
            with suppress(ValueError):
                if str(int(source_id)) == source_id:
                    image_id = int(source_id)
            height, width = (example.get(f"image/{side}", [0])[0] for side in ("height", "width"))
            objects = _objects(example, categories, mapped, line)
            entries.append(Entry(image, image_id, file, objects, stated_size(height, width), line))
            texts = example.get("image/object/class/text", ())
            for text, item in zip(texts, objects, strict=False):
                if text and text.decode() != item.name:
                    renamed.setdefault((text.decode(), item.name), line)
    for (text, name), line in renamed.items():
        message = f"the class {text!r} is not in the label map; taken as {name!r}, by its id"
        problems.add("Classes that the label map names otherwise", file, message, line)
    if not file.stat().st_size:
        problems.add(NOT_USED, file, "not used; the file is empty")
    return entries


def _objects(
    example: dict[str, Any], categories: dict[Any, str], mapped: bool, line: int
) -> list[Object]:
    count = len(example.get("image/object/bbox/xmin", ()))

    def column(key: str, default: Any = None) -> list[Any]:
        values = list(example.get(f"image/object/{key}", ()))
        if len(values) != count and (values or default is None):
            raise ValueError(f"{count} boxes have {len(values)} values of image/object/{key}")
        return values or [default] * count

    names = []
    for label, text in zip(column("class/label", -1), column("class/text", b""), strict=True):
        text = text.decode()
        if mapped and text not in categories.values():  # as in the API, a known name wins
            if label not in categories:
                raise ValueError(
                    f"class {text or label} is not in the label map; "
                    "do the labels count from 0, or is the map another set's?"
                )
            text = categories[label]
        elif not text:
            raise ValueError("the classes have no names; put the label map's .pbtxt beside it")
        elif text not in categories.values():
            free = label not in categories and label >= 0
            categories[label if free else max(categories, default=0) + 1] = text
        names.append(text)
    corners = (map(float, column(f"bbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax"))
    keys = (key.removeprefix("image/object/") for key in example)
    marked = {key: column(key, 0) for key in keys if plain(key) in MARKS}
    objects = []
    rows = zip(*corners, names, column("area", 0), strict=True)
    for n, (x1, y1, x2, y2, name, area) in enumerate(rows):
        flags = marks({key: values[n] for key, values in marked.items()})
        objects.append(Object(x1, y1, x2, y2, name, line, *flags, float(area)))
    return objects
