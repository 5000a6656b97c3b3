"""The images of a YOLO dataset: from a data.yaml, a Darknet .data file or folders."""

import heapq
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kdet.pipelines.datasets.formats.layout import (
    IMAGE_FOLDERS,
    SPLIT_WORDS,
    above,
    first_label_file,
    head,
    path_parts,
    path_splits,
    split_of,
    subfolders,
)
from kdet.pipelines.datasets.formats.shared.image_finder import ImageFinder
from kdet.pipelines.datasets.formats.standard.yolo_settings import (
    SETTINGS,
    USUAL_SETTINGS,
    Classes,
    classes_in,
    classes_nearby,
    is_names_file,
    locate,
    note_other_numbers,
    read_settings,
    settings_files,
)
from kdet.pipelines.datasets.problems import NOT_USED, Problems
from kdet.pipelines.datasets.records import UNSPLIT
from kdet.pipelines.images.pillow_files import SUFFIXES, find_images
from kdet.storage.paths import content_of, visible_files
from kdet.storage.reading import FileError, numbered_lines, reading

_SPLIT_KEYS = ("train", "training", "val", "valid", "validation", "test", "testing")
_NO_VALUE: tuple[object, ...] = ("", "null", "~", [])


class Layout(NamedTuple):
    classes: Classes
    splits: dict[str, list[Path]]
    listed_folders: set[Path]  # folders from which a list file picks the images


def find(path: Path) -> list[Path]:
    """The settings files, or else a label file that lies by an image."""
    if settings := settings_files(path):
        return settings
    root = path.parent if is_names_file(path) else path
    for folder in _near(root):
        images = {image.stem for image in _sample_images(folder)}
        if not images:
            continue
        for place in label_folders(folder):
            for file in visible_files(place, {".txt"}, depth=0):
                if file.stem in images and is_label_file(file):
                    return [file]
    # Labels whose images lie elsewhere are known by a file of names beside them.
    homes = [root, root / "labels", *([above(root)] if root.name.lower() == "labels" else [])]
    if any(is_names_file(f) for home in homes for f in visible_files(home, {".txt", ".names"}, 0)):
        return first_label_file(root, ".txt", is_label_file)
    return []


def read(path: Path, problems: Problems, class_names: Sequence[str]) -> Layout:
    file, *others = settings_files(path) or [path]
    if others and file.name not in USUAL_SETTINGS and others[0].suffix == file.suffix:
        raise FileError(path, f"both {file.name} and {others[0].name} describe it; pass one")
    for other in others:
        problems.add(NOT_USED, other, f"not used; {file.name} is")
    root = file if file.is_dir() else file.parent
    settings = read_settings(file) if file.suffix.lower() in SETTINGS and file != root else {}
    if settings:
        classes = classes_in(settings, file)
        note_other_numbers(classes.names, root / "notes.json", problems)
    else:
        classes = classes_nearby(root, label_folders(root)[0], class_names, problems)
    with reading(file, "YOLO settings"):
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
        sources = {name: [locate(e, roots) for e in split] for name, split in entries.items()}

    layout = Layout(classes, defaultdict(list), set())
    # Exports often name a test split that they lack; Darknet's and Roboflow's also a valid one.
    optional = ("test", "val") if from_roboflow or file.suffix == ".data" else ("test",)
    every_place = [place for places in sources.values() for place in places if place]
    for name, places in sources.items():
        for entry, place in zip(entries[name], places, strict=True):
            if place and not place.is_dir():
                images = _listed(place, roots)
                layout.listed_folders.update(image.parent for image in images)
            else:
                images = visible_files(place, SUFFIXES, apart_from=every_place) if place else []
                images = images or _stand_ins(_labels_for(entry, roots))
            if not images and name not in optional:
                raise FileError(file, f"there are no {name} images at {entry}")
            layout.splits[name] += images
    if not entries:
        layout.splits.update(_by_folder(root, list(classes.names.values()), problems))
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
    inner = [folder for folder in subfolders(root) if not settings_files(folder)]
    return [root, *inner, *(f for folder in inner for f in subfolders(folder))]


def _sample_images(folder: Path) -> list[Path]:
    kinds = content_of(folder).files.items()
    names = (name for suffix, own in kinds if suffix in SUFFIXES for name in own)
    return [Path(name) for name in heapq.nsmallest(2000, names)]


def _listed(file: Path, roots: list[Path]) -> list[Path]:
    names = [name for _, name in numbered_lines(file)]
    folders = list(dict.fromkeys([file.parent, *roots, roots[-1] / "images"]))
    paths = ImageFinder().find_all(names, folders)
    if not any(map(os.path.exists, paths.values())):  # as CVAT exports labels without images
        labels = {name: os.path.splitext(_in_labels(name))[0] + ".txt" for name in names}
        found = ImageFinder().find_all(labels.values(), folders)
        for name, label in labels.items():
            if found[label].suffix == ".txt" and os.path.exists(found[label]):
                paths[name] = found[label].with_name(paths[name].name)
    return [paths[name] for name in names]


def _labels_for(entry: str, roots: list[Path]) -> Path | None:
    """The folder with the labels of a split whose folder of images is absent or empty."""
    return locate(_in_labels(entry), roots)


def _in_labels(path: str) -> str:
    return "/".join("labels" if part == "images" else part for part in path_parts(path))


def _stand_ins(labels: Path | None) -> list[Path]:
    """For labels without images: a path beside each, by whose name the image is looked for."""
    files = visible_files(labels, {".txt"}) if labels else []
    kept = (file for file in files if is_label_file(file) or not head(file, 256).strip())
    return [file.with_suffix(".jpg") for file in kept]


def _by_folder(root: Path, class_names: Sequence[str], problems: Problems) -> dict[str, list[Path]]:
    """The images of each folder that has labels or a usual name, in the split of that name."""
    used = _usable_folders(root, find_images(root))
    if not any(_has_labels(root / inner) for inner in used):
        used = _usable_folders(root, _stand_ins(root)) or used
    splits: dict[str, list[Path]] = defaultdict(list)
    named = path_splits(used, class_names)
    for inner, images in used.items():
        splits[named[inner]] += images
    if "train" in splits:
        for image in splits.pop(UNSPLIT, []):
            problems.add(NOT_USED, image, "not used; the split folders are")
    return splits


def _usable_folders(root: Path, images: list[Path]) -> dict[Path, list[Path]]:
    """By their paths within `root`. The others hold masks or drawn copies."""
    folders = defaultdict(list)
    for image in images:
        folders[image.parent].append(image)
    used = {}
    for folder, own in folders.items():
        inner = folder.relative_to(root)
        is_usual = bool(inner.parts) and inner.parts[0].lower() in (*SPLIT_WORDS, *IMAGE_FOLDERS)
        if is_usual or _has_labels(folder):
            used[inner] = own
    return used


def _has_labels(images: Path) -> bool:
    return any(visible_files(place, {".txt"}, depth=0) for place in label_folders(images))
