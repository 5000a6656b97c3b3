"""What the names of files and folders say."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from kdet.pipelines.datasets.problems import NOT_USED, Problems
from kdet.pipelines.datasets.records import UNSPLIT
from kdet.storage.archives import is_archive
from kdet.storage.paths import content_of, visible_files
from kdet.storage.reading import FileError

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "image_2", "data")
LABEL_FOLDERS = (
    *("annotations", "annotation", "annots", "anns"),
    *("labels", "label", "label_2", "xmls", "xml"),
)
# What may follow a split's word in a name without making it the name of a thing.
_FILLERS = {
    *(*IMAGE_FOLDERS, *LABEL_FOLDERS, "set", "dataset", "split", "photos", "pictures", "boxes"),
    *("bbox", "dev", "coco", "json", "csv", "tsv", "txt", "record", "tfrecord", "parquet", "of"),
}
_UPLOAD_ID = re.compile(r"^[0-9a-f]{8}(-|__)")

SAMPLE = 20  # files of a folder that are opened to tell their format


def split_of(place: str | Path) -> str:
    """The last word in `place` that names a split."""
    words = reversed(_words(str(place)))
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), UNSPLIT)


def stated_split(value: object) -> str | None:
    """The split, if `value` is nothing but the name of one."""
    word = str(value).strip().lower()
    return "val" if word == "dev" else SPLIT_WORDS.get(word)


def split_of_dataset(path: Path) -> str:
    """For one split's folder or archive, or for a file or images/ in such a folder."""
    place = Path(os.path.abspath(path))
    if place.is_file() and not is_archive(place):
        place = place.parent
    if place.name.lower() in IMAGE_FOLDERS + LABEL_FOLDERS:
        place = place.parent
    return sure_split(place.name.partition(".")[0])


def sure_split(name: str) -> str:
    """Like `split_of`, but a name that goes on as test_tube does is in no split."""
    split = split_of(name)
    return UNSPLIT if split == UNSPLIT or _may_be_a_thing(name, set()) else split


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall("[a-z]+", name.lower()))


def _may_be_a_thing(name: str, classes: set[tuple[str, ...]]) -> bool:
    """Of a name with a split's word: whether it is a class, or goes on as test_tube does."""
    words = _words(name)
    return words in classes or [w for w in words if w not in _FILLERS][-1] not in SPLIT_WORDS


def sibling_splits(names: Iterable[str], class_names: Iterable[str] = ()) -> dict[str, str]:
    """The split of each of some folders or files that lie side by side.

    test_tube beside beaker is a thing and not a split, and so is the class train beside bus.
    """
    splits = {name: split_of(name) for name in names}
    named = [name for name, split in splits.items() if split != UNSPLIT]
    classes = set(map(_words, class_names)) if named else set()
    for name in named:
        if _words(name) in classes and len(_words(name)) > 1:
            splits[name] = UNSPLIT
    present = set(splits.values())
    if UNSPLIT in present and len(present) == 2:
        splits |= {name: UNSPLIT for name in named if _may_be_a_thing(name, classes)}
    return splits


def path_splits(paths: Iterable[Path], class_names: Sequence[str] = ()) -> dict[Path, str]:
    """The split of each relative path in a dataset: that of its last part that surely has one."""
    paths, classes = set(paths), set(map(_words, class_names))
    children = defaultdict(set)
    for path in paths:
        for depth, name in enumerate(path.parts):
            children[path.parts[:depth]].add(name)
    splits = {parent: sibling_splits(names, class_names) for parent, names in children.items()}

    def split_along(parts: tuple[str, ...]) -> str:
        found = UNSPLIT
        for depth, name in enumerate(parts):
            own = splits[parts[:depth]][name]
            if own != UNSPLIT and (found == UNSPLIT or not _may_be_a_thing(name, classes)):
                found = own
        return found

    return {path: split_along(path.parts) for path in paths}


def subfolders(folder: Path) -> list[Path]:
    return list(content_of(folder).folders)


def subfolder(root: Path, name: str) -> Path | None:
    """The folder that is `name` in lower case."""
    return next((folder for folder in subfolders(root) if folder.name.lower() == name), None)


def annotation_folders(folder: Path, *other_names: str) -> list[Path]:
    """The subfolders that are named for annotations or for a split."""
    named = (*LABEL_FOLDERS, "data", *other_names)
    inner = subfolders(folder)
    splits = sibling_splits(f.name for f in inner)
    return [f for f in inner if f.name.lower() in named or splits[f.name] != UNSPLIT]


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
    """The files that `fit`: `path` itself, or those in it and its split and annotation folders."""
    if path.is_file():
        return [path] if path.suffix.lower() in suffixes and fits(path) else []
    folders = [path]
    for inner in annotation_folders(path):
        folders += [inner, *annotation_folders(inner)]
    return [file for f in folders for file in visible_files(f, suffixes, depth=0) if fits(file)]


def first_label_file(path: Path, suffix: str, fits: Callable[[Path], bool]) -> list[Path]:
    """For a format with a file for each image: one that `fits`, up to three folders down."""
    tried: Counter[Path] = Counter()
    for file in visible_files(path, {suffix}, depth=3):
        if tried[file.parent] < SAMPLE and os.path.isfile(file) and os.path.getsize(file):
            if fits(file):
                return [file]
            tried[file.parent] += 1
    return []


def group_by_split(files: Sequence[Path], root: Path, problems: Problems) -> dict[str, list[Path]]:
    """Each split's files, train first. If there is a train file, one for no split is not used."""
    groups, names = defaultdict(list), Counter(file.name for file in files)
    inside = {file: Path(file.name) if file == root else file.relative_to(root) for file in files}
    splits = path_splits(inside.values())
    for file, inner in inside.items():
        # Roboflow names each split's file for the classes, as in valid/test-tubes.tfrecord.
        by_folder = names[file.name] > 1 and split_of(inner.parent) != UNSPLIT
        groups[split_of(inner.parent) if by_folder else splits[inner]].append(file)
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
                "put train, val or test in their names, or pass one file, or each with --data",
            )
    return {name: first for name, (first, *_) in groups.items()}


def path_parts(name: str) -> list[str]:
    """Split a path from any system. An absolute POSIX path starts with an empty part."""
    first, *rest = name.replace("\\", "/").split("/")
    return [first, *(part for part in rest if part not in ("", "."))]


def loose(name: str) -> str:
    """What stays of a name when a file moves between systems, or through a URL."""
    return unicodedata.normalize("NFC", unquote(name)).casefold()


def without_upload_id(name: str) -> str:
    """Label Studio puts eight hexadecimal digits before the name of a file that it is given."""
    return _UPLOAD_ID.sub("", name)
