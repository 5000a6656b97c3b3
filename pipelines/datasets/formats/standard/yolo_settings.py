"""The classes of a YOLO dataset: from a data.yaml, a Darknet .data file or a file of names."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kdet.errors import listed
from kdet.pipelines.datasets.formats.layout import (
    IMAGE_FOLDERS,
    above,
    head,
    path_parts,
    split_of,
)
from kdet.pipelines.datasets.formats.shared.objects import class_name
from kdet.pipelines.datasets.problems import ASSUMED, NOT_USED, Problems
from kdet.pipelines.datasets.records import UNSPLIT
from kdet.storage.paths import visible_files
from kdet.storage.reading import (
    MAX_YAML_BYTES,
    FileError,
    numbered_lines,
    read_json,
    read_yaml,
    reading,
)

SETTINGS = {".yaml", ".yml", ".data"}
USUAL_SETTINGS = ("data.yaml", "data.yml", "dataset.yaml")
MAX_CLASSES = 100_000  # that have only numbers

_NAMES_SUFFIXES = {".txt", ".names", ".labels"}
_NULLS = ("", "~", "null", "Null", "NULL")


class Classes(NamedTuple):
    names: dict[int, str]  # by the numbers that rows have
    rows: str = ""  # "keypoints" or "outlines", if the settings say what follows a row's class


def settings_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() in SETTINGS else []
    files = [
        file
        for folder in (path, path / "data", path / "cfg")
        for file in visible_files(folder, SETTINGS if folder == path else {".data"}, depth=0)
        if file.name in USUAL_SETTINGS or _describes_a_dataset(head(file))
    ]
    return sorted(files, key=lambda f: (f.name not in USUAL_SETTINGS, f.suffix == ".data"))


def _describes_a_dataset(text: bytes) -> bool:
    keys = set(re.findall(rb"(?m)^[^\w\n]*(names|nc|train)[^\w\n]*[:=]", text))
    return b"names" in keys or keys == {b"nc", b"train"}


def read_settings(file: Path) -> dict[str, Any]:
    if file.suffix.lower() != ".data":
        return read_yaml(file, as_text=True)
    pairs = (text.partition("=") for _, text in numbered_lines(file, MAX_YAML_BYTES))
    return {key.strip(): value.strip() for key, _, value in pairs}


def classes_in(settings: dict[str, Any], file: Path) -> Classes:
    rows = "outlines" if settings.get("task") in ("segment", "obb") else ""
    if "kpt_shape" in settings or settings.get("task") == "pose":
        rows = "keypoints"
    with reading(file, "YOLO settings"):
        return Classes(dict(enumerate(_class_names(settings, file))), rows)


def _class_names(settings: dict[str, Any], file: Path) -> list[str]:
    count = settings.get("nc", settings.get("classes"))
    if settings.get("names", "") in _NULLS and count is not None:
        if not 0 < int(count) <= MAX_CLASSES:
            raise ValueError(f"the number of classes must be from 1 to {MAX_CLASSES:,}")
        nearby = _names_under(file.parent)
        return nearby if len(nearby) == int(count) else [*map(str, range(int(count)))]
    names = settings["names"]
    if isinstance(names, str):
        names_file = locate(names, [file.parent, above(file.parent)])
        if names_file is None:
            raise FileError(file, f"there is no file of class names at {names}")
        names = _read_names(names_file)
    if isinstance(names, dict):
        by_index = {int(index): name for index, name in names.items()}
        if sorted(by_index) != list(range(len(by_index))):
            raise ValueError("names must be numbered from 0 without gaps")
        names = [by_index[index] for index in range(len(by_index))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("names must be a list of class names")
    if file.suffix.lower() != ".data" and any(name in _NULLS for name in names):
        typed = read_yaml(file)["names"]  # in quotes, null is a name like any other
        if None in (typed.values() if isinstance(typed, dict) else list(typed or ())):
            raise ValueError("a class needs a name, not null")
    for key in ("nc", "classes"):
        if int(settings.get(key, len(names))) != len(names):
            raise ValueError(f"{key} is {settings[key]}, but there are {len(names)} names")
    return _distinct(names, file)


def is_names_file(file: Path) -> bool:
    name = file.name.lower()
    return name in ("classes.txt", "labels.txt") or name.endswith((".names", ".labels"))


def _read_names(file: Path) -> list[str]:
    return _distinct([name for _, name in numbered_lines(file, MAX_YAML_BYTES)], file)


def _distinct(names: list[str], file: Path) -> list[str]:
    seen = set()
    for name in names:
        if name in seen:
            raise FileError(file, f"the class names list {name!r} twice")
        seen.add(name)
    return names


def classes_nearby(root: Path, labels: Path, given: Sequence[str], problems: Problems) -> Classes:
    """For a folder without settings. A split's folder takes them from the dataset around it."""
    names = _names_under(root, labels)
    classes, home = Classes(dict(enumerate(names))), root
    for inner, usual in ((root, IMAGE_FOLDERS[:-1]), (above(root), IMAGE_FOLDERS)):
        name = inner.resolve().name.lower()
        if split_of(name) == UNSPLIT and name not in (*usual, "labels"):
            break
        if files := settings_files(above(inner)):
            if not names:
                return classes_in(read_settings(files[0]), files[0])
            if b"kpt_shape" in head(files[0]):
                classes = classes._replace(rows="keypoints")
            break
        files = [f for f in visible_files(above(inner), _NAMES_SUFFIXES, 0) if is_names_file(f)]
        if files and not names:
            classes, home = Classes(dict(enumerate(_read_names(files[0])))), above(inner)
            break
    classes = classes._replace(names=_as_noted(classes.names, home / "notes.json", problems))
    if classes.names:
        return classes
    if not given:
        raise FileError(root, "YOLO labels need class names: add a classes.txt or a data.yaml")
    numbered = listed([f"{n} is {name!r}" for n, name in enumerate(given)])
    message = f"has no class names, so it takes the other data's: {numbered}; or add a classes.txt"
    problems.add(ASSUMED, root, message)
    return Classes(dict(enumerate(given)))


def _names_under(root: Path, *others: Path) -> list[str]:
    """From a classes.txt or the like, if there is one."""
    nearby = visible_files(root, _NAMES_SUFFIXES, 2)
    nearby += [file for folder in others for file in visible_files(folder, _NAMES_SUFFIXES, 0)]
    # LabelImg leaves one in each folder, and numbers each folder's classes by its own.
    lists = {file: _read_names(file) for file in nearby if is_names_file(file)}
    if not lists:
        return []
    longest = max(lists, key=lambda file: len(lists[file]))
    for file, names in lists.items():
        if names != lists[longest][: len(names)]:
            raise FileError(file, f"lists other classes, or in another order, than {longest}")
    return lists[longest]


def noted_names(file: Path) -> dict[int, str]:
    """The classes in Label Studio's notes.json, by the numbers that its rows have."""
    if not re.search(rb'"categories"\s*:\s*\[', head(file)):
        return {}
    with reading(file, "Label Studio notes"):
        categories = read_json(file)["categories"]
        noted = {int(category["id"]): class_name(category["name"]) for category in categories}
        if len(noted) < len(categories):
            raise ValueError("two categories have the same id")
    return dict(sorted(noted.items()))


def note_other_numbers(names: dict[int, str], notes: Path, problems: Problems) -> None:
    if not noted_names(notes).items() <= names.items():
        message = "not used, though it numbers or names the classes otherwise; check them"
        problems.add(NOT_USED, notes, message)


def _as_noted(names: dict[int, str], notes: Path, problems: Problems) -> dict[int, str]:
    """Label Studio's classes.txt is not in the order of its numbers."""
    noted = noted_names(notes)
    if set(noted.values()) >= set(names.values()):
        return noted
    note_other_numbers(names, notes, problems)
    return names


def locate(entry: str, roots: list[Path]) -> Path | None:
    """Where `entry` is. Of a path from another computer, the longest tail that exists here."""
    parts = [part or "/" for part in path_parts(entry)]
    own = roots[-1].joinpath(*parts[1:])
    if parts[0] == ".." and own.exists():
        return own  # Roboflow writes ../train/images for a folder that is beside the data.yaml
    tails = [parts[n:] for n in range(len(parts))]
    if parts[-1] in ("images", "labels") and len(parts) > 1 and split_of(parts[-2]) != UNSPLIT:
        tails.pop()  # a plain images/ must not stand in for valid/images/
    places = (root.joinpath(*tail) for tail in tails for root in roots)
    return next(filter(os.path.exists, places), None)
