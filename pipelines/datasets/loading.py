"""From a path to a dataset, through the reader that recognises its format."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kdet.evaluation.names import pair_names
from kdet.pipelines.datasets.cleaning import check_part
from kdet.pipelines.datasets.dataset import Dataset, with_train_and_val
from kdet.pipelines.datasets.formats import coco, csv_table, tfrecord, voc, yolo
from kdet.pipelines.datasets.formats.layout import IMAGE_FOLDERS, split_of, subfolders
from kdet.pipelines.datasets.problems import NO_TEST, NOT_USED, REFUSED, UNLABELLED, Problems
from kdet.pipelines.datasets.records import UNSPLIT, Annotations, Part
from kdet.pipelines.datasets.scan import scan_images
from kdet.storage.paths import is_visible
from kdet.storage.reading import FileError, StrPath
from kdet.storage.remote import local_folder

READERS = {"YOLO": yolo, "VOC": voc, "COCO": coco, "CSV": csv_table, "TFRecord": tfrecord}


def load_dataset(
    data: Dataset | StrPath, need_images: bool = True, val_data: StrPath | None = None
) -> Dataset:
    """Read and check the dataset at a path, in any format. A `Dataset` passes through.

    Without `need_images`, a COCO file is read even if most of its images are absent. `val_data` is
    a second dataset, which supplies "val".
    """
    if isinstance(data, Dataset) and (val_data is None or Path(val_data) == data.val_path):
        return data
    path = data.path if isinstance(data, Dataset) else data
    dataset = inspect_dataset(path, need_images, val_data)
    dataset.problems.report()
    return dataset


def inspect_dataset(
    data: StrPath, need_images: bool = True, val_data: StrPath | None = None
) -> Dataset:
    """Like `load_dataset`, but mistakes in the files are only listed, in `problems`."""
    path, problems = local_folder(data), Problems()
    val_path = None if val_data is None else local_folder(val_data)
    with _without_collection():
        format, (names, parts) = _read(path, problems)
        labels = {name: label for label, name in enumerate(names)}
        if val_path is not None:
            _, (val_names, val_parts) = _read(val_path, problems, names)
            parts = _with_validation(parts, val_parts, path, val_path, problems)
            for name, label in zip(val_names, pair_names(val_names, names), strict=True):
                labels[name] = label if label >= 0 else len(names)
                if label < 0:
                    names.append(name)

        # Images that are at hand are always scanned, since they decide what a split holds.
        optional = format == "COCO" and not need_images
        scanned = [name for name, part in parts.items() if not optional or _has_images(part)]
        scans = scan_images((e.image for name in scanned for e in parts[name].entries), path)
        splits, left_out = {}, {}
        for name, part in parts.items():
            own_scans = scans if name in scanned else None
            splits[name], left_out[name] = check_part(part, labels, own_scans, problems)
            if not splits[name] and left_out[name] and name != "test":
                first = left_out[name][0]
                cause = f"none of its images can be read; the first should be {first.image}"
                if format in ("COCO", "CSV") and len(parts) > 1:
                    cause += ". To use another split alone, pass its file"
                problems.refuse(first.source, cause)
        dataset = Dataset(
            path, format, names, splits, left_out=left_out, problems=problems, val_path=val_path
        )
        dataset = with_train_and_val(dataset)
    boxed = any(len(record.truth.labels) for records in splits.values() for record in records)
    if REFUSED not in problems.by_kind() and not boxed:
        problems.refuse(path, f"no boxes were found in this {format} dataset")
    return dataset


def recognise(path: Path) -> tuple[Path, dict[str, Path]]:
    """The dataset's own folder or file, and a file of each format there, the preferred first."""
    if not os.path.exists(path):
        raise FileError(path, "no such file or folder")
    found = _formats(path)
    inside = [path / name for name in os.listdir(path) if is_visible(name)] if path.is_dir() else []
    if len(inside) == 1 and inside[0].is_dir() and split_of(inside[0].name) == UNSPLIT:
        with suppress(FileError):  # an archive unpacks into a folder of its own
            return recognise(inside[0])
    if not found:
        raise FileError(
            path,
            "not a dataset that kdet knows. Expected YOLO labels with a data.yaml or classes.txt, "
            "VOC XML files, COCO JSON, a CSV file of boxes, or TFRecords",
        )
    # Also list other formats in subfolders, so that the user learns that they are not used.
    for folder in subfolders(path):
        if split_of(folder.name) == UNSPLIT and folder.name.lower() not in IMAGE_FOLDERS:
            found |= {name: file for name, file in _formats(folder).items() if name not in found}
    return path, found


def _formats(path: Path) -> dict[str, Path]:
    found = {name: files[0] for name, reader in READERS.items() if (files := reader.find(path))}
    if "YOLO" in found and found["YOLO"].suffix.lower() == ".txt":
        # YOLO labels without a settings file say the least, so every other format goes first.
        found["YOLO"] = found.pop("YOLO")
    return found


def _read(path: Path, problems: Problems, names: Sequence[str] = ()) -> tuple[str, Annotations]:
    path, found = recognise(path)
    format, *others = found
    for other in others:
        used = f"the {format} labels are, as in {found[format]}"
        problems.add(NOT_USED, found[other], f"these {other} labels are not used; {used}")
    annotations = Annotations([], {})
    with problems.collecting():
        if format == "YOLO":
            annotations = yolo.read(path, problems, names)
        else:
            annotations = READERS[format].read(path, problems)
    if annotations.splits.keys() == {UNSPLIT} and format in ("YOLO", "VOC"):
        stems = {entry.image.stem for entry in annotations.splits[UNSPLIT].entries}
        for file in (*path.glob("*.txt"), *path.glob("ImageSets/Main/*.txt")):
            if split_of(file.name) != UNSPLIT and file.stem not in stems:
                where = "ImageSets/Main/" if format == "VOC" else ""
                message = f"not used; splits are listed in {where}train.txt and val.txt"
                problems.add(NOT_USED, file, message)
    test = annotations.splits.get("test")
    if test and len(annotations.splits) > 1 and not any(entry.objects for entry in test.entries):
        images = {str(entry.image) for entry in annotations.splits.pop("test").entries}
        problems[:] = [p for p in problems if p.kind != UNLABELLED or p.file not in images]
        if images:
            problems.add(NO_TEST, path, "the test split has no annotations; passed over")
    for name, part in annotations.splits.items():
        annotations.splits[name] = _with_distinct_ids(part, format)
    return format, annotations


def _with_distinct_ids(part: Part, format: str) -> Part:
    """If two images have one id, as scene1/rgb.jpg and scene2/rgb.jpg do, all ids become paths."""
    entries = part.entries
    if len({entry.image_id for entry in entries}) >= len({entry.image for entry in entries}):
        return part
    if format == "TFRecord":  # its images lie in this machine's cache
        paths = [Path(os.path.abspath(e.source), str(e.line), e.image.name) for e in entries]
    else:
        paths = [Path(os.path.abspath(entry.image)) for entry in entries]
    root = os.path.commonpath([path.parent for path in paths])
    ids = [path.relative_to(root).with_suffix("").as_posix() for path in paths]
    if len(set(ids)) < len(set(paths)):
        ids = [path.relative_to(root).as_posix() for path in paths]
    renamed = [entry._replace(image_id=key) for entry, key in zip(entries, ids, strict=True)]
    return part._replace(entries=renamed)


def _has_images(part: Part) -> bool:
    return 2 * sum(os.path.exists(entry.image) for entry in part.entries) > len(part.entries)


def _with_validation(
    own: dict[str, Part], other: dict[str, Part], path: Path, val_path: Path, problems: Problems
) -> dict[str, Part]:
    """The training set of `own`, and the validation set of `other` or else its only set."""
    train = next((name for name in ("train", UNSPLIT, "val", "test") if name in own), None)
    val = next((name for name in ("val", UNSPLIT, "test", "train") if name in other), None)
    if train is None or val is None:
        problems.refuse(val_path if train else path, "has no labelled images")
        return {}
    if "val" in own and train != "val":
        problems.add(NOT_USED, path, f"its own val split is not used; {val_path} is")
    parts = {"train": own[train], "val": other[val]}
    if "test" in own and train != "test":
        parts["test"] = own["test"]
    return parts


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the cycle collector, which would go over a million new objects again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
