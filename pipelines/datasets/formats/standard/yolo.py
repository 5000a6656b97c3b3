"""YOLO: a text file for each image, with a row for each object."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kdet.pipelines.datasets.formats.layout import loose, without_upload_id
from kdet.pipelines.datasets.formats.standard import yolo_layout
from kdet.pipelines.datasets.formats.standard.yolo_layout import is_label_file, label_folders
from kdet.pipelines.datasets.formats.standard.yolo_rows import RowReader
from kdet.pipelines.datasets.problems import NOT_USED, UNLABELLED, Problems
from kdet.pipelines.datasets.records import Annotations, Entry, Part
from kdet.storage.paths import visible_files

find = yolo_layout.find


def read(path: Path, problems: Problems, class_names: Sequence[str] = ()) -> Annotations:
    """`class_names` serve a folder that has none of its own."""
    layout = yolo_layout.read(path, problems, class_names)
    folders = {image.parent for images in layout.splits.values() for image in images}
    places = {folder: label_folders(folder) for folder in folders}
    image_stems = {loose(image.stem) for images in layout.splits.values() for image in images}
    files: dict[Path, dict[str, Path]] = {}
    for place in sorted({place for options in places.values() for place in options}):
        found = visible_files(place, {".txt"}, depth=0)
        files[place] = _by_stem(found, image_stems)
    owners: dict[Path, Path] = {}
    rows = RowReader(layout.classes, problems)

    def entry(image: Path) -> Entry:
        in_places = (files[place] for place in places[image.parent])
        options = (stems.get(image.stem) or stems.get(loose(image.stem)) for stems in in_places)
        labels, *others = [file for file in options if file] or [image]
        if labels == image:
            if image.exists():
                problems.add(UNLABELLED, image, "has no label file; taken as background")
            return Entry(image, image.stem, image)
        first = owners.setdefault(labels, image)
        if first != image:
            problems.refuse(labels, f"fits both {first} and {image}, which have the same stem")
        for other in others:
            owners[other] = image
            problems.add(NOT_USED, other, f"not used; {labels} labels the same image")
        objects = []
        with problems.collecting():
            objects = rows.objects(labels)
        return Entry(image, image.stem, labels, objects)

    categories: dict[int | str, str] = {key: name for key, name in layout.classes.names.items()}
    splits = {}
    for name, images in layout.splits.items():
        splits[name] = Part([*map(entry, images)], categories, fractions=True)
    # Unless a list picks the images, a label file without an image means that one is missing.
    for name, images in layout.splits.items():
        for folder in sorted({image.parent for image in images} - layout.listed_folders):
            label_files = {file for place in places[folder] for file in files[place].values()}
            for file in sorted(label_files - owners.keys()):
                if is_label_file(file):
                    owners[file] = folder / f"{file.stem}.jpg"
                    splits[name].entries.append(Entry(owners[file], file.stem, file))
    rows.settle(path)
    return Annotations(list(categories.values()), splits)


def _by_stem(labels: list[Path], image_stems: set[str]) -> dict[str, Path]:
    """Each label file under the stems that its image may have."""
    by_stem = {loose(file.stem): file for file in labels}
    originals = defaultdict(list)
    for stem in by_stem.keys() - image_stems:
        originals[without_upload_id(stem)].append(by_stem[stem])
    uploads = {stem: files[0] for stem, files in originals.items() if len(files) == 1}
    return uploads | by_stem | {file.stem: file for file in labels}
