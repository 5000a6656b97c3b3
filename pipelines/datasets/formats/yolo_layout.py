"""The classes and images of a YOLO dataset: from a data.yaml, a Darknet .data file or folders."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kdet.pipelines.datasets.formats.layout import (
    IMAGE_FOLDERS,
    SPLIT_WORDS,
    ImageFinder,
    above,
    head,
    path_parts,
    split_of,
    subfolders,
)
from kdet.pipelines.datasets.problems import NOT_USED, Problems
from kdet.pipelines.datasets.records import UNSPLIT
from kdet.pipelines.images.pillow_files import SUFFIXES, find_images
from kdet.storage.paths import visible_files
from kdet.storage.reading import MAX_YAML_BYTES, FileError, numbered_lines, read_yaml, reading

_SETTINGS = {".yaml", ".yml", ".data"}
_USUAL_SETTINGS = ("data.yaml", "data.yml", "dataset.yaml")
_SPLIT_KEYS = ("train", "training", "val", "valid", "validation", "test", "testing")
_NO_VALUE: tuple[object, ...] = ("", "null", "~", [])


class Layout(NamedTuple):
    class_names: list[str]
    splits: dict[str, list[Path]]
    listed_folders: set[Path]  # folders from which a list file picks the images
    keypoints: bool


def find(path: Path) -> list[Path]:
    """The settings files, or else a label file that lies by an image."""
    if settings := _settings_files(path):
        return settings
    root = path.parent if _is_names_file(path) else path
    for folder in _near(root):
        images = {image.stem for image in _sample_images(folder)}
        if not images:
            continue
        for place in label_folders(folder):
            for file in visible_files(place, {".txt"}, depth=0):
                if file.stem in images and is_label_file(file):
                    return [file]
    return []


def read(path: Path, problems: Problems, class_names: Sequence[str]) -> Layout:
    file, *others = _settings_files(path) or [path]
    if others and file.name not in _USUAL_SETTINGS and others[0].suffix == file.suffix:
        raise FileError(path, f"both {file.name} and {others[0].name} describe it; pass one")
    for other in others:
        problems.add(NOT_USED, other, f"not used; {file.name} is")
    root = file if file.is_dir() else file.parent
    settings = _read_settings(file) if file.suffix.lower() in _SETTINGS and file != root else {}
    with reading(file, "YOLO settings"):
        names = _class_names(settings, file) if settings else _names_nearby(root, class_names)
        roots = [root / settings.get("path", ""), root]
        entries = {}
        for key in _SPLIT_KEYS:
            value = settings.get(key, settings.get(key.title(), ""))
            if value not in _NO_VALUE:
                entries[SPLIT_WORDS[key]] = [value] if isinstance(value, str) else list(value)
        from_roboflow = "roboflow" in settings and (root / "train").is_dir()
        if from_roboflow:
            # Roboflow writes ../valid/images, which must not find another export one level up.
            entries = {name: [e.removeprefix("../") for e in es] for name, es in entries.items()}
        if not entries:
            stems = SPLIT_WORDS.keys() - {f.stem.lower() for f in visible_files(root, SUFFIXES, 0)}
            lists = (f for f in visible_files(root, {".txt"}, 0) if f.stem.lower() in stems)
            entries = {split_of(f.stem): [f.name] for f in lists if "trainval" not in f.name}
        sources = {name: [_locate(e, roots) for e in split] for name, split in entries.items()}

    layout = Layout(names, defaultdict(list), set(), "kpt_shape" in settings)
    # Exports often name a test split that they lack; Darknet's and Roboflow's also a valid one.
    optional = ("test", "val") if from_roboflow or file.suffix == ".data" else ("test",)
    for name, places in sources.items():
        for entry, place in zip(entries[name], places, strict=True):
            if place and not place.is_dir():
                images = _listed(place, roots)
                layout.listed_folders.update(image.parent for image in images)
            else:
                images = find_images(place) if place else []
            if not images and name not in optional:
                raise FileError(file, f"there are no {name} images at {entry}")
            layout.splits[name] += images
    if not entries:
        layout.splits.update(_by_folder(root, problems))
    return layout


def label_folders(images: Path) -> list[Path]:
    """Where the labels of the images in a folder may be, the likeliest first."""
    whole = images.absolute()
    for folder in (whole, *whole.parents):
        if folder.name.lower() in IMAGE_FOLDERS[:-1]:
            inner = whole.relative_to(folder)
            siblings = subfolders(folder.parent)
            twins = [f for f in siblings if f.name.lower() in ("labels", "annotations")]
            return [*(twin / inner for twin in reversed(twins)), images / "labels", images]
    return [images / "labels", images]


def is_label_file(file: Path) -> bool:
    return bool(re.match(rb"\W*\d[\d.]*([ \t,;]+(-?[\d.][\d.e-]*|nan)){4}", head(file, 256)))


def _near(root: Path) -> list[Path]:
    """`root`, and folders up to two down, unless they are in a dataset of its own."""
    if not root.is_dir():
        return []
    inner = [folder for folder in subfolders(root) if not _settings_files(folder)]
    return [root, *inner, *(f for folder in inner for f in subfolders(folder))]


def _sample_images(folder: Path) -> list[Path]:
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    return [Path(n) for n in sorted(names)[:2000] if os.path.splitext(n)[1].lower() in SUFFIXES]


def _settings_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() in _SETTINGS else []
    files = [
        file
        for folder in (path, path / "data", path / "cfg")
        for file in visible_files(folder, _SETTINGS if folder == path else {".data"}, depth=0)
        if file.name in _USUAL_SETTINGS or re.search(rb"(?m)^\W*names\W*[:=]", head(file))
    ]
    return sorted(files, key=lambda f: (f.name not in _USUAL_SETTINGS, f.suffix == ".data"))


def _read_settings(file: Path) -> dict[str, Any]:
    if file.suffix.lower() != ".data":
        return read_yaml(file, as_text=True)
    pairs = (text.partition("=") for _, text in numbered_lines(file, MAX_YAML_BYTES))
    return {key.strip(): value.strip() for key, _, value in pairs}


def _class_names(settings: dict[str, Any], file: Path) -> list[str]:
    names = settings["names"]
    if isinstance(names, str):
        names_file = _locate(names, [file.parent, above(file.parent)])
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
    for key in ("nc", "classes"):
        if int(settings.get(key, len(names))) != len(names):
            raise ValueError(f"{key} is {settings[key]}, but there are {len(names)} names")
    return _distinct(names, file)


def _is_names_file(file: Path) -> bool:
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


def _names_nearby(root: Path, given: Sequence[str]) -> list[str]:
    """From a classes.txt or the like. A split's folder takes them from the dataset around it."""
    suffixes = {".txt", ".names", ".labels"}
    nearby = visible_files(root, suffixes, 2) + visible_files(label_folders(root)[0], suffixes, 0)
    if files := [file for file in nearby if _is_names_file(file)]:
        # LabelImg leaves one in each folder, and numbers each folder's classes by its own.
        lists = {file: _read_names(file) for file in files}
        longest = max(lists, key=lambda file: len(lists[file]))
        for file, names in lists.items():
            if names != lists[longest][: len(names)]:
                raise FileError(file, f"lists other classes, or in another order, than {longest}")
        return lists[longest]
    for inner, usual in ((root, IMAGE_FOLDERS[:-1]), (above(root), IMAGE_FOLDERS)):
        name = inner.resolve().name
        if split_of(name) == UNSPLIT and name.lower() not in usual:
            break
        if files := _settings_files(above(inner)):
            return _class_names(_read_settings(files[0]), files[0])
        if files := [f for f in visible_files(above(inner), suffixes, 0) if _is_names_file(f)]:
            return _read_names(files[0])
    if not given:
        raise FileError(root, "YOLO labels need class names: add a classes.txt or a data.yaml")
    return list(given)


def _locate(entry: str, roots: list[Path]) -> Path | None:
    """Where `entry` is. Of a path from another computer, the longest tail that exists here."""
    parts = [part or "/" for part in path_parts(entry)]
    own = roots[-1].joinpath(*parts[1:])
    if parts[0] == ".." and own.exists():
        return own  # Roboflow writes ../train/images for a folder that is beside the data.yaml
    tails = [parts[n:] for n in range(len(parts))]
    if parts[-1] == "images" and len(parts) > 1 and split_of(parts[-2]) != UNSPLIT:
        tails.pop()  # a plain images/ must not stand in for valid/images/
    places = (root.joinpath(*tail) for tail in tails for root in roots)
    return next(filter(os.path.exists, places), None)


def _listed(file: Path, roots: list[Path]) -> list[Path]:
    names = [name for _, name in numbered_lines(file)]
    folders = list(dict.fromkeys([file.parent, *roots, roots[-1] / "images"]))
    paths = ImageFinder().find_all(names, folders)
    return [paths[name] for name in names]


def _by_folder(root: Path, problems: Problems) -> dict[str, list[Path]]:
    """The images of each folder that has labels or a usual name, in the split of that name."""
    folders = defaultdict(list)
    splits: dict[str, list[Path]] = defaultdict(list)
    for image in find_images(root):
        folders[image.parent].append(image)
    for folder, images in folders.items():
        inner = folder.relative_to(root)
        usual = all(top.lower() in (*SPLIT_WORDS, *IMAGE_FOLDERS) for top in inner.parts[:1])
        labelled = any(visible_files(place, {".txt"}, depth=0) for place in label_folders(folder))
        if labelled or (usual and inner.parts):  # others hold masks or drawn copies
            splits[split_of(inner)] += images
    if "train" in splits:
        for image in splits.pop(UNSPLIT, []):
            problems.add(NOT_USED, image, "not used; the split folders are")
    return splits
