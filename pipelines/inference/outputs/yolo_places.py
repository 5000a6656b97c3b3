"""Where predicted YOLO labels go, so that a reader pairs them with clean images and no others."""

import os
from collections.abc import Sequence
from pathlib import Path

from kdet.pipelines.datasets.formats.layout import IMAGE_FOLDERS
from kdet.pipelines.images import video
from kdet.pipelines.images.pillow_files import SUFFIXES, find_images
from kdet.pipelines.inference.results import Prediction
from kdet.storage.paths import unused_path, visible_files


def yolo_places(folder: Path, inputs: Sequence[Path]) -> tuple[Path, bool]:
    """The folder that gets `labels/`, and whether the inputs already are its images.

    Other pictures in `folder` may have boxes drawn on them, so the labels then get a new folder.
    """
    stems = [
        _stem_within(folder, path) for path in inputs if path.suffix.lower() not in video.SUFFIXES
    ]
    others = {*map(_located, visible_files(folder, SUFFIXES, 0))} - {*map(_located, inputs)}
    if stems and None not in stems and not others:
        return folder, True
    is_used = any((folder / name).exists() for name in ("images", "labels", "data.yaml"))
    if is_used or any(not path.is_relative_to(folder / "drawn") for path in find_images(folder)):
        return unused_path(folder / "yolo"), False
    return folder, False


def label_stem(found: Prediction, root: Path, has_images: bool) -> str:
    """The label file's path in `labels/`, without its suffix."""
    if has_images and found.frame is None and (stem := _stem_within(root, Path(str(found.image)))):
        return stem
    # A reader looks for labels beside the innermost folder that is named like a folder of images.
    *folders, name = found.stem_with_folders.split("/")
    return "/".join([*(f"{f}_" if f.lower() in IMAGE_FOLDERS[:-1] else f for f in folders), name])


def _stem_within(root: Path, path: Path) -> str | None:
    """The stem of an image that lies in `root` itself or under its `images/`."""
    if (file := _located(path)).parent == root.resolve():
        return file.stem
    if file.is_relative_to(images := (root / "images").resolve()):
        return file.relative_to(images).with_suffix("").as_posix()
    return None


def _located(path: Path) -> Path:
    """An absolute path. The file itself may be a link to anywhere."""
    return Path(os.path.realpath(path.parent), path.name)
