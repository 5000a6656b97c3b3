"""For formats with a label file for each image: pairing the two, and finding their splits."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kdet.pipelines.datasets.formats.layout import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    loose,
    path_parts,
    path_splits,
    split_of,
    subfolder,
)
from kdet.pipelines.datasets.problems import NOT_USED, UNLABELLED, Problems
from kdet.pipelines.datasets.records import (
    MAX_BOXES,
    UNSPLIT,
    Annotations,
    Entry,
    Object,
    Part,
    ids_from_zero,
)
from kdet.pipelines.images.pillow_files import SUFFIXES, find_images
from kdet.storage.paths import visible_files
from kdet.storage.reading import numbered_lines


class Document(NamedTuple):
    """One label file."""

    filename: str = ""  # of the image, if stated
    objects: Sequence[Object] = ()
    size: tuple[float, float] = (0, 0)  # height and width, if stated
    size_line: int | None = None


Parser = Callable[[Path, Problems], Document]


def annotations_of(
    splits: dict[str, list[Entry]], kind: str, problems: Problems, order: Sequence[str] = ()
) -> Annotations:
    """`kind` is what the label files are. Classes are sorted, unless `order` has them all."""
    if "train" in splits:
        for entry in splits.pop(UNSPLIT, []):
            problems.add(NOT_USED, entry.source, "not used; it is in no split, as other images are")
    for entry in (entry for split in splits.values() for entry in split):
        if entry.source == entry.image:
            problems.add(UNLABELLED, entry.image, f"has no {kind} file; taken as background")
    names = sorted({item.name for split in splits.values() for e in split for item in e.objects})
    if set(order) >= set(names):
        names = list(dict.fromkeys(order))
    return Annotations(names, {name: Part(e, ids_from_zero(names)) for name, e in splits.items()})


def with_ignored_regions(splits: dict[str, list[Entry]], label: str) -> dict[str, list[Entry]]:
    """Each box of the class `label`, in any case, becomes a crowd of every other class."""
    used = {item.name for entries in splits.values() for e in entries for item in e.objects}
    names = sorted(name for name in used if name.lower() != label)

    def changed(entry: Entry) -> Entry:
        objects = [item for item in entry.objects if item.name.lower() != label]
        for region in entry.objects:
            if region.name.lower() == label and len(objects) <= MAX_BOXES:  # more are refused
                objects += [region._replace(name=name, crowd=True) for name in names]
        return entry._replace(objects=objects)

    return {name: [*map(changed, entries)] for name, entries in splits.items()}


def _key(path: Path, root: Path) -> str:
    """The same for train/images/a.JPG, images/train/a.png and annotations/train/a.xml."""
    *folders, name = path.parts[len(root.parts) :]
    kept = [folder for folder in folders if folder.lower() not in IMAGE_FOLDERS + LABEL_FOLDERS]
    return "/".join([*kept, os.path.splitext(name)[0]])


def read_set(
    root: Path, files: Sequence[Path], parse: Parser, problems: Problems
) -> dict[str, list[Entry]]:
    """Each split's entries, from the label `files` under `root`."""
    images = find_images(subfolder(root, "jpegimages") or root)
    documents = {}
    for file in files:
        documents[file] = Document()
        with problems.collecting():
            documents[file] = parse(file, problems)

    entries: dict[Path, Entry] = {}
    for file, image in _pairs(documents, images, root, problems).items():
        _, objects, size, line = documents[file]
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
    """Each label file's image: that of the same name, or else the one that the file names."""
    by_key, by_stem = defaultdict(list), defaultdict(list)
    for image in images:
        by_key[loose(_key(image, root))].append(image)
        by_stem[loose(image.stem)].append(image)
    taken = {loose(_key(file, root)) for file in documents}
    own_stems = {loose(file.stem) for file in documents}
    home = subfolder(root, "jpegimages") or subfolder(root, "images")

    def unclaimed(stem: str, file: Path) -> list[Path]:
        free = [i for i in by_stem.get(loose(stem), []) if loose(_key(i, root)) not in taken]
        split = split_of(file.parent.relative_to(root))
        return [i for i in free if split_of(i.parent.relative_to(root)) == split] or free

    def image_of(file: Path, stated: Path) -> Path:
        options = by_key.get(loose(_key(file, root))) or unclaimed(file.stem, file)
        if not options and loose(stated.stem) not in own_stems:
            options = unclaimed(stated.stem, file)
        if not options:
            named = file.parent.joinpath(*path_parts(documents[file].filename))
            if loose(named.stem) == loose(file.stem) and os.path.isfile(named):
                return named  # outside the dataset's folder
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
    lists = _lists(root, {entry.image.stem for entry in entries})
    if not lists:
        return _by_folder(entries, root)

    splits = defaultdict(list)
    stems = Counter(loose(entry.source.stem) for entry in entries)
    by_id = {key: entry for entry in entries if stems[key := loose(entry.source.stem)] == 1}
    by_id |= {loose(str(entry.image_id)): entry for entry in entries}
    by_id |= {str(entry.image_id): entry for entry in entries}
    if subfolder(root, "training") and subfolder(root, "testing"):
        lists.pop("test", None)  # KITTI numbers its unlabelled testing/ from 0 again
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


def _by_folder(entries: list[Entry], root: Path) -> dict[str, list[Entry]]:
    """The label file's folder decides, or else the image's."""
    names = list({item.name for entry in entries for item in entry.objects})

    def splits_of(files: list[Path]) -> list[str]:
        inner = [Path(*file.parts[len(root.parts) : -1]) for file in files]
        return [*map(path_splits(inner, names).__getitem__, inner)]

    by_label = splits_of([entry.source for entry in entries])
    by_image = splits_of([entry.image for entry in entries])
    splits = defaultdict(list)
    for entry, first, second in zip(entries, by_label, by_image, strict=True):
        splits[second if first == UNSPLIT else first].append(entry)
    return splits


def _lists(root: Path, stems: set[str]) -> dict[str, list[tuple[Path, int, str]]]:
    """For each split: a list file, a line, and the image that it names."""

    def stem(text: str) -> str:
        name = "/".join(path_parts(text))
        base, suffix = os.path.splitext(name)
        return base if suffix.lower() in {*SUFFIXES, ".xml"} and name not in stems else name

    sets = subfolder(root, "imagesets")
    files = visible_files(subfolder(sets, "main") or sets, {".txt"}, depth=0) if sets else []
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
