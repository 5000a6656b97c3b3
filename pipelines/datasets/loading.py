"""From paths to one checked dataset."""

import gc
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kdet.errors import InputError, listed
from kdet.pipelines.datasets.cleaning import check_part
from kdet.pipelines.datasets.dataset import Dataset, with_notes
from kdet.pipelines.datasets.formats.annotations import read_annotations, with_distinct_ids
from kdet.pipelines.datasets.formats.relocating import with_given_images, with_nearby_images
from kdet.pipelines.datasets.joining.classes import (
    OTHERS,
    ClassChoice,
    add_names,
    chosen_classes,
    note_look_alikes,
    with_labels,
)
from kdet.pipelines.datasets.joining.overlap import note_repeats
from kdet.pipelines.datasets.joining.request import Paths, Request
from kdet.pipelines.datasets.joining.splits import Member, held_out_by_name, joined_splits
from kdet.pipelines.datasets.problems import NOT_USED, REFUSED, Problems
from kdet.pipelines.datasets.records import UNSPLIT, Part
from kdet.pipelines.datasets.scan import scan_images
from kdet.storage.archives import is_archive, unpacked
from kdet.storage.reading import FileError, StrPath
from kdet.storage.remote import is_remote, local_file, local_folder

log = logging.getLogger(__name__)

Data = Dataset | Request | StrPath | Sequence[Dataset | StrPath]


def load_dataset(
    data: Data,
    need_images: bool = True,
    val_data: Paths | None = None,
    images: Paths | None = None,
    classes: ClassChoice | None = None,
) -> Dataset:
    """Read and check the dataset at a path, in any format, or join a list of them.

    A `Dataset` passes through, unless the other arguments change it.

    Args:
        need_images: Without it, a COCO file is read even if most of its images are absent.
        val_data: Another dataset, which supplies "val".
        images: The folder that holds the images, if they are not with the labels.
        classes: Those to keep, rename or merge, such as "cat,car=vehicle,bus=vehicle", or a list
            or mapping of the same. "*" keeps the others.
    """
    request = request_for(data).updated(None, val_data, images, classes)
    if isinstance(data, Dataset) and request == request_for(data):
        return data
    dataset = inspect_dataset(request, need_images)
    dataset.problems.report()
    return dataset


def request_for(data: Data) -> Request:
    if isinstance(data, Request):
        return data
    if isinstance(data, Dataset):
        return data.request if data.request.data else data.request.updated(data.path)
    if isinstance(data, str | os.PathLike):
        return Request().updated(data)
    requests = [request_for(item) for item in data]
    if any(request != Request(request.data) for request in requests):
        raise InputError("give val_data, images and classes for the joined dataset, not for a part")
    return Request().updated(path for request in requests for path in request.data)


def local_path(path: str) -> Path:
    """A remote dataset is fetched into the cache."""
    return local_file(path) if is_remote(path) and is_archive(path) else local_folder(path)


def inspect_dataset(data: Data, need_images: bool = True) -> Dataset:
    """Like `load_dataset`, but mistakes in the files are only listed, in `problems`."""
    request = request_for(data)
    if not request.data:
        raise InputError("no dataset was given")
    paths, val_paths = _distinct(request.data), _distinct(request.val_data)
    reader = _Reader(request, need_images, is_alone=len(paths) + len(val_paths) == 1)
    with _without_collection():
        members = [reader.member(path, "train" if val_paths else None) for path in paths]
        members = held_out_by_name(members, paths)
        format = "+".join(dict.fromkeys(reader.formats))
        members += [reader.member(path, "val") for path in val_paths]
        splits = joined_splits(members, len(reader.names), has_val=bool(val_paths))
        dataset = Dataset(
            paths[0],
            format,
            reader.names,
            **splits._asdict(),
            problems=reader.problems,
            val_path=val_paths[0] if val_paths else None,
            request=request,
        )
        if len(paths) > 1:
            note_repeats(members, dataset.used_splits(), dataset.problems)
        if request.classes and REFUSED not in reader.problems.by_kind():
            dataset = _with_classes(dataset, request.classes)
        note_look_alikes(dataset.class_names, dataset.name, dataset.problems)
        dataset = with_notes(dataset)
    records = (record for split in dataset.stated.values() for record in split)
    if REFUSED not in dataset.problems.by_kind() and not any(len(r.truth.labels) for r in records):
        dataset.problems.refuse(dataset.name, f"no boxes were found in this {format} dataset")
    return dataset


def _distinct(texts: Iterable[str]) -> list[Path]:
    """A dataset that is named twice counts once."""
    paths: dict[str, Path] = {}
    for path in map(local_path, texts):
        paths.setdefault(os.path.realpath(path), path)
    return list(paths.values())


class _Reader:
    """Reads the datasets of one request, and gathers their classes and problems."""

    def __init__(self, request: Request, need_images: bool, is_alone: bool) -> None:
        self.request, self.need_images, self.is_alone = request, need_images, is_alone
        self.names: list[str] = []
        self.formats: list[str] = []
        self.problems = Problems()
        self.image_folders = [unpacked(path) for path in _distinct(request.images)]
        for folder in self.image_folders:
            if not folder.is_dir():
                raise FileError(folder, "no such folder of images")

    def member(self, path: Path, role: str | None) -> Member:
        """With a `role`, the dataset gives only its training or its validation images."""
        content, problems = unpacked(path), self.problems
        format, (names, parts) = read_annotations(content, problems, self.names)
        self.formats.append(format)
        labels = add_names(self.names, names)
        if role:
            parts = self._in_role(parts, role, path)
        # Images that are at hand are always scanned, since they decide what a split holds.
        needed = self.need_images or format != "COCO"
        if self.image_folders:
            parts = with_given_images(parts, self.image_folders, not self.is_alone, problems)
        else:
            parts = with_nearby_images(parts, content, needed, problems)
        parts = {name: with_distinct_ids(part) for name, part in parts.items()}
        scanned = [name for name, part in parts.items() if needed or _has_images(part)]
        scans = scan_images((e.image for name in scanned for e in parts[name].entries), path)
        records, left_out = {}, {}
        for name, part in parts.items():
            own_scans = scans if name in scanned else None
            records[name], left_out[name] = check_part(part, labels, own_scans, problems)
            if not records[name] and left_out[name] and name != "test":
                first = left_out[name][0]
                cause = f"none of its images can be read; the first should be {first.image}"
                if not os.path.exists(first.image):
                    cause += ". If they lie elsewhere, give their folder as --images"
                if format in ("COCO", "CSV") and len(parts) > 1:
                    cause += ". To use another split alone, pass its file"
                problems.refuse(first.source, cause)
        if not self.is_alone and not any(records.values()) and REFUSED not in problems.by_kind():
            problems.refuse(path, "has no labelled images")
        return Member(records, left_out)

    def _in_role(self, parts: dict[str, Part], role: str, path: Path) -> dict[str, Part]:
        """The dataset's own split of that name, or else its only set."""
        order = (
            ("train", UNSPLIT, "val", "test")
            if role == "train"
            else ("val", UNSPLIT, "test", "train")
        )
        own = next((name for name in order if name in parts), None)
        if own is None:
            return {}
        chosen = {role: parts[own]}
        if role == "train" and "val" in parts and own != "val":
            message = f"its own val split is not used; {listed(self.request.val_data)} is"
            self.problems.add(NOT_USED, path, message)
        if role == "train" and "test" in parts and own != "test":
            chosen["test"] = parts["test"]
        return chosen


def _has_images(part: Part) -> bool:
    return 2 * sum(os.path.exists(entry.image) for entry in part.entries) > len(part.entries)


def _with_classes(dataset: Dataset, choice: dict[str, str]) -> Dataset:
    """The images and their splits stay as they are."""
    names, table = chosen_classes(dataset.class_names, choice)
    if dropped := [
        repr(old) for old, new in zip(dataset.class_names, table, strict=True) if new < 0
    ]:
        message = "Leaving out the classes %s; a %s among the classes would keep them"
        log.warning(message, listed(dropped), OTHERS)
    splits = {name: with_labels(records, table) for name, records in dataset.splits.items()}
    stated = {name: with_labels(records, table) for name, records in dataset.stated.items()}
    return replace(dataset, class_names=names, splits=splits, stated=stated)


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
