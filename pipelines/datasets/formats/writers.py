"""Annotation writers. Each takes a folder, the class names, and each split's records by stem."""

import io
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml
from PIL import Image

from kdet.errors import InputError
from kdet.pipelines.datasets.formats.layout import loose
from kdet.pipelines.datasets.formats.standard.voc_xml import CORNERS
from kdet.pipelines.datasets.outliers import bit_depth_of
from kdet.pipelines.datasets.records import UNSPLIT, Record
from kdet.pipelines.images.pillow_files import (
    FULL_DEPTH,
    SUFFIXES,
    open_image,
    orientation,
    with_end_marker,
)
from kdet.storage.reading import MB

FORMAT_VERSION = 1
SHARD_BYTES = 128 * MB
ONLY_SET = "default"  # what CVAT calls a set without splits. Its importers need some name

Splits = dict[str, dict[str, Record]]


def write_voc(root: Path, names: list[str], splits: Splits) -> None:
    check_voc_names(names)
    _write(root / "labels.txt", "".join(f"{name}\n" for name in names))
    for split, records in splits.items():
        if split != UNSPLIT or len(splits) > 1:
            lines = "".join(f"{stem}\n" for stem in records)
            _write(root / f"ImageSets/Main/{'train' if split == UNSPLIT else split}.txt", lines)
        for stem, record in records.items():
            tree = ElementTree.Element("annotation", kdet_format_version=str(FORMAT_VERSION))
            _add(tree, folder="JPEGImages", filename=_copy(record, root / "JPEGImages", stem))
            _add(tree, size={"width": record.size[1], "height": record.size[0], "depth": 3})
            for (x1, y1, x2, y2), label, crowd, difficult, _ in _rows(record):
                corners = (f"{v:.3f}".rstrip("0").rstrip(".") for v in (x1 + 1, y1 + 1, x2, y2))
                flags = dict(pose="Unspecified", truncated=0, difficult=int(crowd or difficult))
                box = dict(zip(CORNERS, corners, strict=True))
                _add(tree, object={"name": names[label], **flags, "bndbox": box})
            ElementTree.indent(tree)
            _write(root / f"Annotations/{stem}.xml", ElementTree.tostring(tree, "unicode") + "\n")


def check_voc_names(names: list[str]) -> None:
    if odd := [name for name in names if not name.isprintable() or name != name.strip()]:
        raise InputError(f"VOC cannot hold the class name {odd[0]!r}")


def write_coco(root: Path, names: list[str], splits: Splits) -> None:
    for split, records in splits.items():
        ids = _category_ids(records, names)
        own = [record.image_id for record in records.values()]
        keep = all(isinstance(key, int) for key in own) and len(set(own)) == len(own)
        image_ids = own if keep else range(1, len(own) + 1)
        folder = root / ("images" if split in (UNSPLIT, ONLY_SET) else split)
        images, items = [], []
        for key, (stem, record) in zip(image_ids, records.items(), strict=True):
            name = _copy(record, folder, stem)
            height, width = record.size
            images.append({"id": key, "file_name": name, "width": width, "height": height})
            for (x1, y1, x2, y2), label, crowd, difficult, area in _rows(record):
                box = [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]
                item = {"image_id": key, "category_id": ids[label], "bbox": box, "segmentation": []}
                item |= {"area": round(area, 3), "iscrowd": int(crowd)}
                if difficult:
                    item["difficult"] = 1
                items.append(item)
        document = {
            "info": {"kdet_format_version": FORMAT_VERSION},
            "licenses": [],  # CVAT needs this key, and "segmentation"
            "categories": [{"id": i, "name": name} for i, name in zip(ids, names, strict=True)],
            "images": images,
            "annotations": [{"id": n, **item} for n, item in enumerate(items, start=1)],
        }
        file = "instances.json" if split == UNSPLIT else f"instances_{split}.json"
        _write(root / "annotations" / file, json.dumps(document) + "\n")


def write_yolo(root: Path, names: list[str], splits: Splits) -> None:
    folders = {}
    for split, records in splits.items():
        folders["train" if split == UNSPLIT else split] = f"images/{split}"
        for stem, record in records.items():
            _copy(record, root / "images" / split, stem)
            write_yolo_labels(root / "labels" / split / f"{stem}.txt", record)
    write_yolo_settings(root / "data.yaml", names, folders)


def write_yolo_labels(file: Path, record: Record) -> None:
    low, high = np.hsplit(_fractions(record), 2)
    rows = zip(record.truth.labels, np.hstack([(low + high) / 2, high - low]), strict=True)
    _write(file, "".join(f"{label} {' '.join(f'{v:.8f}' for v in box)}\n" for label, box in rows))


def write_yolo_settings(file: Path, names: list[str], folders: dict[str, str]) -> None:
    """`folders` has each split's folder of images."""
    settings: dict[str, Any] = {"kdet_format_version": FORMAT_VERSION}
    settings |= {"train": None, "val": None} | folders  # Ultralytics needs both keys
    settings |= {"nc": len(names), "names": dict(enumerate(names))}
    _write(file, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))


def write_tfrecords(root: Path, names: list[str], splits: Splits) -> None:
    import tensorflow as tf
    from google.protobuf.text_encoding import CEscape

    items = (
        f'item {{\n  id: {n}\n  name: "{CEscape(name, as_utf8=True)}"\n}}\n'
        for n, name in enumerate(names, start=1)
    )
    _write(root / "label_map.pbtxt", f"# kdet_format_version: {FORMAT_VERSION}\n{''.join(items)}")
    depth = bit_depth_of(r for records in splits.values() for r in records.values()) or FULL_DEPTH
    for split, records in splits.items():
        pairs = list(records.items())
        size = sum(record.path.stat().st_size for _, record in pairs)
        count = min(math.ceil(size / SHARD_BYTES), len(pairs))
        for shard in range(count):
            file = root / f"{split}.tfrecord-{shard:05}-of-{count:05}"
            start, end = shard * len(pairs) // count, (shard + 1) * len(pairs) // count
            with tf.io.TFRecordWriter(os.fsencode(file)) as writer:
                for stem, record in pairs[start:end]:
                    features = {"feature": _features(stem, record, names, depth)}
                    writer.write(tf.train.Example(features=features).SerializeToString())


WRITERS: dict[str, Callable[[Path, list[str], Splits], None]] = {
    "voc": write_voc,
    "coco": write_coco,
    "yolo": write_yolo,
    "tfrecord": write_tfrecords,
}


def image_suffix(path: Path) -> str:
    """For a copy of an image, which readers would pass over without a picture's suffix."""
    return path.suffix if path.suffix.lower() in SUFFIXES else ".jpg"


def free_stem(stem: str, taken: set[str]) -> str:
    """`stem`, numbered if it clashes with one in `taken` on any file system. It joins those."""
    free, number = stem, 1
    while loose(free) in taken:
        number += 1
        free = f"{stem}-{number}"
    taken.add(loose(free))
    return free


def _features(stem: str, record: Record, names: list[str], bit_depth: int) -> dict[str, Any]:
    from kdet.pipelines.images.decoding import decode

    encoded, truth = with_end_marker(record.path.read_bytes()), record.truth
    with open_image(record.path, encoded) as image:
        kind = {"JPEG": "jpeg", "MPO": "jpeg", "PNG": "png"}.get(image.format or "")
        if kind is None or orientation(image) > 1:  # the API reads only these, and ignores EXIF
            kind, file = "png", io.BytesIO()
            Image.fromarray(np.asarray(decode(encoded, bit_depth))).save(file, kind)
            encoded = file.getvalue()
    filename = f"{stem}.{'png' if kind == 'png' else 'jpg'}"
    texts = {"filename": [filename], "source_id": [str(record.image_id)], "format": [kind]}
    texts["object/class/text"] = [names[label] for label in truth.labels]
    strings = {"encoded": [encoded]}
    for key, values in texts.items():
        strings[key] = [text.encode(errors="replace") for text in values]
    integers = {
        "height": record.size[:1],
        "width": record.size[1:],
        "object/class/label": (truth.labels + 1).tolist(),
        "object/is_crowd": truth.crowd.astype(int).tolist(),
        "object/difficult": truth.difficult.astype(int).tolist(),
    }
    floats = {"object/area": truth.areas.tolist()}
    for key, column in zip(CORNERS, _fractions(record).T, strict=True):
        floats[f"object/bbox/{key}"] = column.tolist()
    lists: dict[str, Any] = {"bytes_list": strings, "int64_list": integers, "float_list": floats}
    return {
        f"image/{key}": {field: {"value": values}}
        for field, group in lists.items()
        for key, values in group.items()
    }


def _category_ids(records: dict[str, Record], names: list[str]) -> list[int | str]:
    """The source's ids if every class has a positive integer, as COCO's tools need, or 1, 2, ..."""
    own = {label: key for key, label in next(iter(records.values())).category_ids.items()}
    ids = [own.get(label, 0) for label in range(len(names))]
    return ids if all(isinstance(i, int) and i > 0 for i in ids) else [*range(1, len(names) + 1)]


def _rows(record: Record) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.tolist() for column in record.truth), strict=True)


def _fractions(record: Record) -> np.ndarray:
    return record.truth.boxes / np.tile(record.size[::-1], 2)


def _add(parent: ElementTree.Element, **children: Any) -> None:
    for tag, value in children.items():
        child = ElementTree.SubElement(parent, tag)
        if isinstance(value, dict):
            _add(child, **value)
        else:
            child.text = str(value)


def _copy(record: Record, folder: Path, stem: str) -> str:
    """The image's name in `folder`. If the record says that it is there, it is left alone."""
    name = stem + image_suffix(record.path)
    if record.path != folder / name:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(record.path, folder / name)
    return name


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
