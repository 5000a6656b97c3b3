"""PASCAL VOC: an XML file for each image, beside it or in a folder of its own."""

import re
from collections import defaultdict
from pathlib import Path

from kdet.pipelines.datasets.formats.layout import (
    LABEL_FOLDERS,
    SPLIT_WORDS,
    above,
    head,
    sibling_splits,
    subfolder,
)
from kdet.pipelines.datasets.formats.shared import per_image
from kdet.pipelines.datasets.formats.standard.voc_xml import parse
from kdet.pipelines.datasets.problems import NO_TEST, Problems
from kdet.pipelines.datasets.records import UNSPLIT, Annotations, Entry
from kdet.pipelines.images.pillow_files import find_images
from kdet.storage.paths import visible_files
from kdet.storage.reading import numbered_lines


def find(path: Path) -> list[Path]:
    """The first XML file of each set."""
    firsts = (next(filter(_is_voc, _xml_files(root, 2)), None) for root in _roots(path))
    return [file for file in firsts if file]


def read(path: Path, problems: Problems) -> Annotations:
    splits: dict[str, list[Entry]] = defaultdict(list)
    roots = _roots(path)
    root_splits = sibling_splits(root.name for root in roots)
    for root in roots:
        own = _read_set(root, problems)
        is_one_split = len(own) == 1 and (UNSPLIT in own or root.name.lower() in SPLIT_WORDS)
        if len(roots) > 1 and is_one_split:  # each split was exported to a folder of its own
            own = {root_splits[root.name]: own.popitem()[1]}
        for name, entries in own.items():
            if name == "test" and len(roots) > 1 and not any(e.objects for e in entries):
                problems.add(NO_TEST, root, "the test split has no annotations; passed over")
            else:
                splits[name] += entries
    return per_image.annotations_of(splits, "XML", problems, _listed_names(path))


def _listed_names(path: Path) -> list[str]:
    file = path / "labels.txt"
    return [name for _, name in numbered_lines(file)] if file.is_file() else []


def _roots(path: Path) -> list[Path]:
    """The years of a VOCdevkit, or else the one set."""
    if not path.is_dir():
        return []
    if path.resolve().name.lower() in LABEL_FOLDERS and not find_images(path):
        return [above(path)]
    patterns = ("VOC*/Annotations", "VOCdevkit/*/Annotations", "*/ImageSets")
    years = sorted({folder.parent for pattern in patterns for folder in path.glob(pattern)})
    return [path] if subfolder(path, "annotations") or not years else years


def _xml_files(root: Path, depth: int | None = None) -> list[Path]:
    own = subfolder(root, "annotations")
    files = visible_files(own, {".xml"}, depth) if own else []
    return files or visible_files(root, {".xml"}, depth)


def _is_voc(file: Path) -> bool:
    return bool(re.search(rb"<annotation[\s>/]|<!DOCTYPE annotation", head(file, 4096)))


def _read_set(root: Path, problems: Problems) -> dict[str, list[Entry]]:
    files = _xml_files(root)
    label_folders = {file.parent for file in files if _is_voc(file)}
    files = [file for file in files if file.parent in label_folders]
    return per_image.read_set(root, files, parse, problems)
