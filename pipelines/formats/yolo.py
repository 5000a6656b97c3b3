"""YOLO text labels with a data.yaml."""

from pathlib import Path, PurePosixPath
from typing import Any

from kdet.errors import InputError
from kdet.pipelines.files import read_yaml
from kdet.pipelines.formats.records import (
    Annotations,
    Notes,
    Object,
    Record,
    ids_from_zero,
    make_truth,
)
from kdet.pipelines.image_files import find_images, upright_size
from kdet.reading import numbered_lines, reading

_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "test": "test"}
_NO_VALUE: tuple[object, ...] = ("", "null", "~", [])
_MAX_FRACTION = 1.5  # a little over 1 is a box that overhangs; far over is a pixel value


def recognises(path: Path) -> bool:
    return _yaml_file(path) is not None


def read(path: Path, notes: Notes, need_images: bool) -> Annotations:
    file = _yaml_file(path) or path
    settings = read_yaml(file, as_text=True)
    with reading(file, "YOLO data.yaml"):
        class_names = _class_names(settings)
        entries = {
            name: [value] if isinstance(value, str) else list(value)
            for key, name in _SPLIT_KEYS.items()
            if (value := settings.get(key, "")) not in _NO_VALUE
        }
        if not entries:
            raise KeyError("train")
        roots = [file.parent / settings.get("path", ""), file.parent]
        sources = {name: [_locate(e, roots) for e in split] for name, split in entries.items()}
    category_ids = ids_from_zero(class_names)

    def record(image: Path) -> Record:
        size = upright_size(image)
        labels = _label_file(image)
        if not (labelled := labels.is_file()):
            notes.add("Images with no label file, taken as background", image)
        objects = (
            _parse(labels, size, len(class_names), "kpt_shape" in settings) if labelled else []
        )
        return Record(
            image, size, make_truth(objects, size, labels, notes), image.stem, category_ids
        )

    splits = {}
    for name, places in sources.items():
        images = [image for place in places if place for image in _images(place, roots)]
        if images and None not in places:
            splits[name] = [record(image) for image in images]
        elif name != "test":  # exports often name a test split that they do not include
            missing = entries[name][places.index(None) if None in places else 0]
            raise InputError(f"{file}: there are no {name} images at {missing}")
    return Annotations(class_names, splits)


def _yaml_file(path: Path) -> Path | None:
    if path.is_file():
        return path if path.suffix.lower() in (".yaml", ".yml") else None
    names = ("data.yaml", "data.yml", "dataset.yaml")
    return next((path / name for name in names if (path / name).is_file()), None)


def _class_names(settings: dict[str, Any]) -> list[str]:
    names = settings["names"]
    if isinstance(names, dict):
        by_index = {int(index): name for index, name in names.items()}
        if sorted(by_index) != list(range(len(by_index))):
            raise ValueError("names must be numbered from 0 without gaps")
        names = [by_index[index] for index in range(len(by_index))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("names must be a list of class names")
    if len(set(names)) < len(names):
        raise ValueError(f"names lists {max(names, key=names.count)!r} twice")
    if int(settings.get("nc", len(names))) != len(names):
        raise ValueError(f"nc is {settings['nc']}, but there are {len(names)} names")
    return names


def _locate(entry: str, roots: list[Path]) -> Path | None:
    """Where `entry` is. Of a path from another computer, the longest tail that exists here."""
    parts = PurePosixPath(entry.replace("\\", "/")).parts
    if parts[:1] == ("..",) and (own := roots[-1].joinpath(*parts[1:])).exists():
        return own  # Roboflow writes ../train/images for a folder that is beside the data.yaml
    tails = [parts] + [parts[n:] for n in range(1, len(parts)) if parts[n:] != ("images",)]
    return next(
        (p for tail in tails for root in roots if (p := root.joinpath(*tail)).exists()), None
    )


def _images(place: Path, roots: list[Path]) -> list[Path]:
    if place.is_dir():
        return find_images(place)
    images = []
    for number, line in numbered_lines(place):
        if (image := _locate(line, [place.parent, *roots])) is None:
            raise InputError(f"{place}, line {number}: there is no image {line}")
        images.append(image)
    return images


def _label_file(image: Path) -> Path:
    beside = image.with_suffix(".txt")
    for folder in image.absolute().parents:
        if folder.name in ("images", "JPEGImages"):
            labels = folder.with_name("labels") / beside.absolute().relative_to(folder)
            return labels if labels.is_file() else beside
    return beside


def _parse(path: Path, size: tuple[int, int], class_count: int, keypoints: bool) -> list[Object]:
    objects = []
    for number, line in numbered_lines(path):
        try:
            row = [*map(float, line.split())]
            objects.append(_parse_row(row[:5] if keypoints else row, size, class_count))
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}") from error
    return objects


def _parse_row(row: list[float], size: tuple[int, int], class_count: int) -> Object:
    label, *values = row
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"expected `class cx cy w h` or a polygon, not {len(row)} values")
    if not (label.is_integer() and 0 <= label < class_count):
        raise ValueError(f"class {label:g} is not one of the {class_count} names, counted from 0")
    for value in values:
        if not abs(value) <= _MAX_FRACTION:
            raise ValueError(f"{value:g} is not a fraction of the image; are these pixels?")
    xs, ys = values[0::2], values[1::2]
    if len(values) == 4:
        xs, ys = ([centre - side / 2, centre + side / 2] for centre, side in (xs, ys))
    else:
        xs, ys = [min(xs), max(xs)], [min(ys), max(ys)]
    height, width = size
    return Object((xs[0] * width, ys[0] * height, xs[1] * width, ys[1] * height), int(label))
