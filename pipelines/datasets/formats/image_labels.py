"""Images that have only a class: one folder for each class, as for a classifier."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kdet.errors import InputError
from kdet.evaluation.names import pair_names
from kdet.pipelines.datasets.cleaning import check_part
from kdet.pipelines.datasets.problems import Problems
from kdet.pipelines.datasets.records import Entry, Part, Record
from kdet.pipelines.datasets.scan import scan_images
from kdet.pipelines.images.pillow_files import find_images
from kdet.storage.reading import StrPath
from kdet.storage.remote import local_folder


def labelled_images(root: StrPath) -> dict[Path, str]:
    """Each image under `root`, with the name of its class's folder."""
    root = local_folder(root)
    images = find_images(root)
    if not images:
        raise InputError(f"{root}: expected a folder of images for each class")
    for image in images:
        if image.parent == root:
            raise InputError(f"{image}: is not in the folder of a class")
    return {image: image.relative_to(root).parts[0] for image in images}


def image_label_records(root: StrPath, class_names: Sequence[str]) -> list[Record]:
    root = local_folder(root)
    images = labelled_images(root)
    folders = list(dict.fromkeys(images.values()))
    labels = dict(zip(folders, pair_names(folders, class_names), strict=True))
    for name, label in labels.items():
        if label < 0:
            raise InputError(f"{root / name}: the model has no class {name!r}")
    part, problems = Part([Entry(image, image.stem, image) for image in images], {}), Problems()
    records, _ = check_part(part, {}, scan_images(images, root), problems)
    problems.report()
    return [replace(record, image_label=labels[images[record.path]]) for record in records]
