"""PASCAL VOC: an XML file for each image, beside it or in a folder of its own."""

import os
import re
from collections import defaultdict
from pathlib import Path

from kdet.pipelines.datasets.formats.layout import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    SPLIT_WORDS,
    above,
    head,
    loose,
    path_parts,
    split_of,
    subfolders,
)
from kdet.pipelines.datasets.formats.voc_xml import Document, parse
from kdet.pipelines.datasets.problems import NO_TEST, NOT_USED, UNLABELLED, Problems
from kdet.pipelines.datasets.records import UNSPLIT, Annotations, Entry, Part, ids_from_zero
from kdet.pipelines.images.pillow_files import SUFFIXES, find_images
from kdet.storage.paths import visible_files
from kdet.storage.reading import numbered_lines


def find(path: Path) -> list[Path]:
    """The first XML file of each set."""
    firsts = (next(filter(_is_voc, _xml_files(root, 2)), None) for root in _roots(path))
    return [file for file in firsts if file]


def read(path: Path, problems: Problems) -> Annotations:
    splits: dict[str, list[Entry]] = defaultdict(list)
    roots = _roots(path)
    for root in roots:
        own = _read_set(root, problems)
        is_one_split = len(own) == 1 and (UNSPLIT in own or root.name.lower() in SPLIT_WORDS)
        if len(roots) > 1 and is_one_split:  # each split was exported to a folder of its own
            own = {split_of(root.name): own.popitem()[1]}
        for name, entries in own.items():
            if name == "test" and len(roots) > 1 and not any(e.objects for e in entries):
                problems.add(NO_TEST, root, "the test split has no annotations; passed over")
            else:
                splits[name] += entries
    if "train" in splits:
        for entry in splits.pop(UNSPLIT, []):
            problems.add(NOT_USED, entry.source, "not used; it is in no split, as other images are")
    for entry in (entry for split in splits.values() for entry in split):
        if entry.source == entry.image:
            problems.add(UNLABELLED, entry.image, "has no XML file; taken as background")
    names = sorted({item.name for split in splits.values() for e in split for item in e.objects})
    if (order := path / "labels.txt").is_file():
        listed = dict.fromkeys(name for _, name in numbered_lines(order))
        if listed.keys() >= set(names):
            names = list(listed)
    return Annotations(names, {name: Part(e, ids_from_zero(names)) for name, e in splits.items()})


def _roots(path: Path) -> list[Path]:
    """The years of a VOCdevkit, or else the one set."""
    if not path.is_dir():
        return []
    if path.resolve().name.lower() in LABEL_FOLDERS and not find_images(path):
        return [above(path)]
    patterns = ("VOC*/Annotations", "VOCdevkit/*/Annotations", "*/ImageSets")
    years = sorted({folder.parent for pattern in patterns for folder in path.glob(pattern)})
    return [path] if _subfolder(path, "annotations") or not years else years


def _subfolder(root: Path, name: str) -> Path | None:
    return next((folder for folder in subfolders(root) if folder.name.lower() == name), None)


def _xml_files(root: Path, depth: int | None = None) -> list[Path]:
    own = _subfolder(root, "annotations")
    files = visible_files(own, {".xml"}, depth) if own else []
    return files or visible_files(root, {".xml"}, depth)


def _is_voc(file: Path) -> bool:
    return bool(re.search(rb"<annotation[\s>/]|<!DOCTYPE annotation", head(file, 4096)))


def _key(path: Path, root: Path) -> str:
    """The same for train/images/a.JPG, images/train/a.png and annotations/train/a.xml."""
    *folders, name = path.parts[len(root.parts) :]
    kept = [folder for folder in folders if folder.lower() not in IMAGE_FOLDERS + LABEL_FOLDERS]
    return "/".join([*kept, os.path.splitext(name)[0]])


def _read_set(root: Path, problems: Problems) -> dict[str, list[Entry]]:
    images = find_images(_subfolder(root, "jpegimages") or root)
    files = _xml_files(root)
    label_folders = {file.parent for file in files if _is_voc(file)}
    documents = {}
    for file in (file for file in files if file.parent in label_folders):
        documents[file] = Document("", (0, 0), None, [])
        with problems.collecting():
            documents[file] = parse(file, problems)

    entries: dict[Path, Entry] = {}
    for file, image in _pairs(documents, images, root, problems).items():
        _, size, line, objects = documents[file]
        entry = Entry(image, _key(file, root), file, objects, size, line)
        first = entries.setdefault(image, entry)
        if first is not entry:
            problems.add(NOT_USED, file, f"not used; {first.source} labels the same image")
    # Other folders hold masks, drawn copies or images that are still to be labelled.
    image_folders = {image.parent for image in entries}
    for image in images:
        if image not in entries and image.parent in image_folders:
            entries[image] = Entry(image, _key(image, root), image)

    return _divide(sorted(entries.values(), key=lambda e: str(e.image_id)), root, problems)


def _pairs(
    documents: dict[Path, Document], images: list[Path], root: Path, problems: Problems
) -> dict[Path, Path]:
    """Each XML file's image: that of the same name, or else the one that its <filename> gives."""
    by_key, by_stem = defaultdict(list), defaultdict(list)
    for image in images:
        by_key[loose(_key(image, root))].append(image)
        by_stem[loose(image.stem)].append(image)
    taken = {loose(_key(file, root)) for file in documents}
    own_stems = {loose(file.stem) for file in documents}
    home = _subfolder(root, "jpegimages") or _subfolder(root, "images")

    def unclaimed(stem: str, file: Path) -> list[Path]:
        free = [i for i in by_stem.get(loose(stem), []) if loose(_key(i, root)) not in taken]
        split = split_of(file.parent.relative_to(root))
        return [i for i in free if split_of(i.parent.relative_to(root)) == split] or free

    def image_of(file: Path, stated: Path) -> Path:
        options = by_key.get(loose(_key(file, root))) or unclaimed(file.stem, file)
        if not options and loose(stated.stem) not in own_stems:
            options = unclaimed(stated.stem, file)
        if not options:
            suffix = stated.suffix if stated.suffix.lower() in SUFFIXES else ".jpg"
            return (home or file.parent) / (file.stem + suffix)
        fits = [
            (i.stem == file.stem, i.parent == file.parent, i.name == stated.name) for i in options
        ]
        best, *tied = (i for i, fit in zip(options, fits, strict=True) if fit == max(fits))
        if tied:
            problems.refuse(file, f"fits both {best} and {tied[0]}, which have the same stem")
        return best

    return {f: image_of(f, Path(path_parts(d.filename)[-1])) for f, d in documents.items()}


def _divide(entries: list[Entry], root: Path, problems: Problems) -> dict[str, list[Entry]]:
    """Assign entries to splits by the lists in ImageSets, or else by their folders."""
    splits = defaultdict(list)
    lists = _lists(root, {entry.image.stem for entry in entries})
    if not lists:
        for entry in entries:
            folders = (path.parent.relative_to(root) for path in (entry.image, entry.source))
            splits[split_of("/".join(map(str, folders)))].append(entry)
        return splits

    by_id = {loose(str(entry.image_id)): entry for entry in entries}
    by_id |= {str(entry.image_id): entry for entry in entries}
    for name, rows in lists.items():
        for file, line, stem in rows:
            missing = Entry(root / "JPEGImages" / f"{stem}.jpg", stem, file, line=line)
            last = loose(stem.rpartition("/")[2])
            found = by_id.get(stem) or by_id.get(loose(stem)) or by_id.get(last)
            splits[name].append(found or missing)
    listed = {entry.image for split in splits.values() for entry in split}
    for entry in entries:
        if entry.image not in listed and entry.source != entry.image:
            kind = "Annotated images left out because no split lists them"
            problems.add(kind, entry.source, "no list in ImageSets names it; left out")
    return splits


def _lists(root: Path, stems: set[str]) -> dict[str, list[tuple[Path, int, str]]]:
    """For each split: a list file, a line, and the image that it names."""

    def stem(text: str) -> str:
        name = "/".join(path_parts(text))
        base, suffix = os.path.splitext(name)
        return base if suffix.lower() in {*SUFFIXES, ".xml"} and name not in stems else name

    sets = _subfolder(root, "imagesets")
    files = visible_files(_subfolder(sets, "main") or sets, {".txt"}, depth=0) if sets else []
    lists = {}
    for file in files:
        split = "trainval" if file.stem.lower() == "trainval" else split_of(file.stem)
        if file.stem.isalpha() and split != UNSPLIT:  # a list like cat_train.txt is for one class
            lists[split] = [(file, line, stem(text)) for line, text in numbered_lines(file)]
    trainval = lists.pop("trainval", [])
    for name, other in (("train", "val"), ("val", "train")):
        if not lists.get(name):
            taken = {row[2] for row in lists.get(other, [])}
            lists[name] = [row for row in trainval if row[2] not in taken]
    return {name: lists[name] for name in ("train", "val", "test") if lists.get(name)}
