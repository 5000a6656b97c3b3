"""What the names of files and folders say, and where an image is that a file names wrongly."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from kdet.pipelines.datasets.problems import NOT_USED, Problems
from kdet.pipelines.datasets.records import UNSPLIT
from kdet.pipelines.images.pillow_files import SUFFIXES
from kdet.storage.paths import is_visible, visible_files
from kdet.storage.reading import FileError

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "data")
LABEL_FOLDERS = ("annotations", "annotation", "annots", "anns", "labels", "label", "xmls", "xml")

SAMPLE = 30  # names that decide which folder holds a file's images


def split_of(place: str | Path) -> str:
    """The last word in `place` that names a split."""
    words = re.findall("[a-z]+", str(place).lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), UNSPLIT)


def subfolders(folder: Path) -> list[Path]:
    if not os.access(folder, os.R_OK) or not folder.is_dir():
        return []
    return sorted(Path(e.path) for e in os.scandir(folder) if e.is_dir() and is_visible(e.name))


def annotation_folders(folder: Path, *other_names: str) -> list[Path]:
    """The subfolders that are named for annotations or for a split."""
    named = (*LABEL_FOLDERS, "data", *other_names)
    return [f for f in subfolders(folder) if f.name.lower() in named or split_of(f.name) != UNSPLIT]


def above(folder: Path) -> Path:
    """The parent folder. Unlike `Path.parent`, this is also right for `.` and `..`."""
    return folder.parent if folder.name not in ("", "..") else folder.resolve().parent


def head(path: Path, size: int = 1 << 16) -> bytes:
    """The start of a file, to tell its kind. Without NULs, so that UTF-16 can be told too."""
    if not os.access(path, os.R_OK) or not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size).replace(b"\0", b"")


def annotation_files(path: Path, suffixes: set[str], fits: Callable[[Path], bool]) -> list[Path]:
    """`path` itself, or the files that `fit` in it and in its split and annotation folders."""
    if path.is_file():
        return [path] if path.suffix.lower() in suffixes else []
    folders = [path]
    for inner in annotation_folders(path):
        folders += [inner, *annotation_folders(inner)]
    return [file for f in folders for file in visible_files(f, suffixes, depth=0) if fits(file)]


def group_by_split(files: Sequence[Path], root: Path, problems: Problems) -> dict[str, list[Path]]:
    """Each split's files, train first. If there is a train file, one for no split is not used."""
    groups, names = defaultdict(list), Counter(file.name for file in files)
    for file in files:
        inner = Path(file.name) if file == root else file.relative_to(root)
        # Roboflow names each split's file for the classes, as in valid/test-tubes.tfrecord.
        by_folder = names[file.name] > 1 and split_of(inner.parent) != UNSPLIT
        groups[split_of(inner.parent if by_folder else inner)].append(file)
    spare = groups.pop(UNSPLIT, []) if "train" in groups else []
    if "val" in groups and len(groups.get("train", [])) > 1:
        spare += [file for file in groups["train"] if "trainval" in file.name.lower()]
        groups["train"] = [file for file in groups["train"] if file not in spare]
    for file in spare:
        problems.add(NOT_USED, file, "not used; the files named for train, val and test are")
    return dict(sorted(groups.items(), key=lambda group: group[0] != "train"))


def file_per_split(files: Sequence[Path], root: Path, problems: Problems) -> dict[str, Path]:
    groups = group_by_split(files, root, problems)
    for first, *others in groups.values():
        if others:
            raise FileError(
                root,
                f"cannot tell which splits {first} and {others[0]} are; "
                "put train, val or test in their names, or pass one file",
            )
    return {name: first for name, (first, *_) in groups.items()}


def path_parts(name: str) -> list[str]:
    """Split a path from any system. An absolute POSIX path starts with an empty part."""
    first, *rest = name.replace("\\", "/").split("/")
    return [first, *(part for part in rest if part not in ("", "."))]


def loose(name: str) -> str:
    """What stays of a name when a file moves between systems."""
    return unicodedata.normalize("NFC", name).casefold()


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
        claims = Counter(found.values())

        def settled(name: str, path: Path | None) -> Path:
            if path is not None and claims[path] == 1:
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
    """Where the images are that a JSON or CSV `file` names: in the one folder that fits best."""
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
