"""What the files of one dataset state, through the reader that recognises their format."""

import os
from collections.abc import Sequence
from pathlib import Path

from kdet.pipelines.datasets.formats.layout import path_splits, split_of, sure_split
from kdet.pipelines.datasets.formats.shared.embedded import is_unpacked
from kdet.pipelines.datasets.formats.standard import yolo
from kdet.pipelines.datasets.formats.table import FORMATS, recognise
from kdet.pipelines.datasets.problems import NO_TEST, NOT_USED, UNLABELLED, Problems
from kdet.pipelines.datasets.records import UNSPLIT, Annotations, Part
from kdet.storage.paths import listing_folders_once


@listing_folders_once()
def read_annotations(
    path: Path, problems: Problems, names: Sequence[str] = ()
) -> tuple[str, Annotations]:
    """The format, and what it holds. `names` serve YOLO labels that have none of their own."""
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
            annotations = FORMATS[format].read(path, problems)
    if annotations.splits.keys() == {UNSPLIT}:
        annotations = annotations._replace(splits=_by_image_folders(annotations))
    if annotations.splits.keys() == {UNSPLIT} and format in ("YOLO", "VOC", "KITTI", "LabelMe"):
        stems = {entry.image.stem for entry in annotations.splits[UNSPLIT].entries}
        for file in (*path.glob("*.txt"), *path.glob("ImageSets/Main/*.txt")):
            if split_of(file.name) != UNSPLIT and file.stem not in stems:
                where = "" if format == "YOLO" else "ImageSets/Main/"
                message = f"not used; splits are listed in {where}train.txt and val.txt"
                problems.add(NOT_USED, file, message)
    test = annotations.splits.get("test")
    if test and len(annotations.splits) > 1 and not any(entry.objects for entry in test.entries):
        images = {str(entry.image) for entry in annotations.splits.pop("test").entries}
        problems[:] = [p for p in problems if p.kind != UNLABELLED or p.file not in images]
        if images:
            problems.add(NO_TEST, path, "the test split has no annotations; passed over")
    return format, annotations


def _by_image_folders(annotations: Annotations) -> dict[str, Part]:
    """One file may list train/a.jpg and test/b.jpg. That counts if every image is in a split."""
    whole = annotations.splits[UNSPLIT]
    homes = [os.path.dirname(entry.image) for entry in whole.entries]
    folders = {home: Path(os.path.abspath(home)) for home in set(homes)}
    if len(folders) < 2:
        return annotations.splits
    root = os.path.commonpath(list(folders.values()))
    inner = {home: folder.relative_to(root) for home, folder in folders.items()}
    if any(set(map(sure_split, folder.parts)) <= {UNSPLIT} for folder in inner.values()):
        return annotations.splits
    named = path_splits(inner.values(), annotations.class_names)
    present = set(named.values())
    if UNSPLIT in present or "train" not in present or len(present) < 2:
        return annotations.splits
    splits: dict[str, Part] = {
        name: whole._replace(entries=[]) for name in ("train", "val", "test") if name in present
    }
    for entry, home in zip(whole.entries, homes, strict=True):
        splits[named[inner[home]]].entries.append(entry)
    return splits


def with_distinct_ids(part: Part) -> Part:
    """If two images have one id, as scene1/rgb.jpg and scene2/rgb.jpg do, all ids become paths."""
    entries = part.entries
    count = len({entry.image_id for entry in entries})
    if count == len(entries) or count >= len({entry.image for entry in entries}):
        return part
    if all(is_unpacked(entry.image) for entry in entries):  # into this machine's cache
        paths = [Path(os.path.abspath(e.source), str(e.line), e.image.name) for e in entries]
    else:
        paths = [Path(os.path.abspath(entry.image)) for entry in entries]
    root = os.path.commonpath([path.parent for path in paths])
    ids = [path.relative_to(root).with_suffix("").as_posix() for path in paths]
    if len(set(ids)) < len(set(paths)):
        ids = [path.relative_to(root).as_posix() for path in paths]
    renamed = [entry._replace(image_id=key) for entry, key in zip(entries, ids, strict=True)]
    return part._replace(entries=renamed)
