"""Where an image is that a file names, perhaps as it lay on another computer."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from kdet.pipelines.datasets.formats.layout import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    SPLIT_WORDS,
    above,
    loose,
    path_parts,
    split_of,
    subfolders,
)
from kdet.pipelines.datasets.records import UNSPLIT
from kdet.pipelines.images.pillow_files import SUFFIXES

SAMPLE = 30  # names that decide which folder holds a file's images


class ImageFinder:
    """Finds images by names from another computer, in another case or with another suffix."""

    def __init__(self) -> None:
        self.names: dict[str, set[str]] = {}
        self.similar: dict[str, dict[str, list[str]]] = {}

    def find(self, name: str, folders: Sequence[Path]) -> Path | None:
        """The longest end of the path `name` that exists in one of `folders`."""
        if name in self.names.get(str(folders[0]), ()):
            return folders[0] / name
        *parents, last = path_parts(name)
        for start in range(len(parents) + 1):
            tail = parents[start:]
            inner = "/" if tail == [""] else "/".join(tail)
            for folder in folders:
                place = os.path.join(folder, inner) if inner else str(folder)
                if found := self._in_folder(place, last):
                    return folder / inner / found if inner else folder / found
        return None

    def find_all(self, names: Iterable[str], folders: Sequence[Path]) -> dict[str, Path]:
        """A path for each name, which need not exist. A guess never gives two names one image."""
        found = {name: self.find(name, folders) for name in names}
        claims = Counter(map(str, found.values()))

        def settled(name: str, path: Path | None) -> Path:
            if path is not None and claims[str(path)] == 1:
                return path
            stated = [folder / "/".join(path_parts(name)) for folder in folders]
            return next(filter(os.path.exists, stated), stated[0])

        return {name: settled(name, path) for name, path in found.items()}

    def _in_folder(self, folder: str, name: str) -> str | None:
        if folder not in self.names:
            readable = os.path.isdir(folder) and os.access(folder, os.R_OK)
            self.names[folder] = set(os.listdir(folder)) if readable else set()
        if name in self.names[folder]:
            return name
        if folder not in self.similar:
            self.similar[folder] = defaultdict(list)
            for other in self.names[folder]:
                stem, suffix = os.path.splitext(loose(other))
                if suffix in SUFFIXES:
                    self.similar[folder][stem].append(other)
                    self.similar[folder][stem + suffix].append(other)
        stem, suffix = os.path.splitext(loose(name))
        keys = (stem + suffix, stem) if suffix in SUFFIXES else (stem + suffix,)
        options = next(filter(None, map(self.similar[folder].get, keys)), [])
        return options[0] if len(options) == 1 else None


def locate_images(file: Path, split: str, names: Sequence[str]) -> dict[str, Path]:
    """Where the images are that `file` lists: in the one folder that fits best."""
    home, up = file.parent, above(file.parent)
    own_name = file.stem.removeprefix("instances_")  # val2017

    def usual(folder: Path) -> bool:
        name, common = folder.name, (*IMAGE_FOLDERS, "default")  # CVAT's images/default
        return name.lower() in common or name == own_name or split_of(name) != UNSPLIT

    # One level up, a folder of any name may be another dataset's.
    is_inner = home.resolve().name.lower() in LABEL_FOLDERS
    plain = (*IMAGE_FOLDERS, *SPLIT_WORDS, own_name.lower())
    near = subfolders(home) + [f for f in subfolders(up) if is_inner or f.name.lower() in plain]
    deeper = [f for folder in near if usual(folder) for f in subfolders(folder) if usual(f)]
    finder, sample = ImageFinder(), names[:: len(names) // SAMPLE + 1]

    def folder_split(folder: Path) -> str:
        return split_of(os.path.relpath(folder, up)) if folder not in (home, up) else UNSPLIT

    def fit(folder: Path) -> tuple[int, ...]:
        found = [(finder.find(name, [folder]), name) for name in sample]
        exact = sum(name.endswith(path.name) for path, name in found if path)
        named = folder.name == own_name or folder_split(folder) == split != UNSPLIT
        inside = folder == home or home in folder.parents
        hits = sum(path is not None for path, _ in found)
        likely = named or (folder == home and split != UNSPLIT)
        return hits > 0, likely, inside, hits, exact, usual(folder)

    own = (UNSPLIT, split, split_of(os.path.relpath(home, up)))
    folders = [f for f in (home, *near, *deeper, up) if split == UNSPLIT or folder_split(f) in own]
    return finder.find_all(names, [max(folders, key=fit)])
