"""Opening whatever a user names as the model: a `.keras` file, a run, an export or "coco"."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from kdet.errors import InputError
from kdet.pipelines.inference.exports.description import DESCRIPTION, Export, versions
from kdet.pipelines.inference.exports.portable import PortableModel, portable_file
from kdet.pipelines.inference.published import is_published_name, open_published
from kdet.sizes import check_size
from kdet.storage.reading import StrPath

if TYPE_CHECKING:
    from kdet.detectors.base import Detector

log = logging.getLogger(__name__)

type Model = Detector | Export


def open_model(model: Model | StrPath) -> Model:
    """Open a `.keras` file, a run folder or an export, to predict with it many times.

    An export is its file, its version folder, or the folder above for the newest version. LiteRT
    and ONNX files open without TensorFlow and Keras.

    "coco" is the RetinaNet that `weights="coco"` fetches, and "coco:ssd300" and
    "coco:faster-rcnn-fpn" are the others. A model at a path of that name wins.
    """
    if isinstance(model, Export):
        return model
    if is_published_name(model) and not means_published(model):
        log.warning("Using the model in ./%s, and not torchvision's COCO detector", model)
    version = _version_in(Path(model)) if isinstance(model, str | os.PathLike) else None
    if version and (file := portable_file(version)):
        return PortableModel(*file)
    from kdet.backend.gpu import set_up_devices
    from kdet.pipelines.inference.exports.served import ServedModel

    set_up_devices()
    if means_published(model):
        return open_published(str(model))
    if version:
        return ServedModel(version)
    return load_model(model) if isinstance(model, str | os.PathLike) else model


def means_published(model: Model | StrPath) -> bool:
    """A folder called coco is more often the dataset than a model, so only a model there wins."""
    if not is_published_name(model):
        return False
    path = Path(str(model))
    if version := _version_in(path):  # which may be no more than coco/2017
        return not _is_export(version)
    return not (path.is_file() or (path / "best.keras").exists())


def needs_tensorflow(model: StrPath) -> bool:
    return not ((version := _version_in(Path(model))) and portable_file(version))


def load_model(model: StrPath) -> "Detector":
    from kdet import factory  # imports Keras

    return factory.load_model(model)


def _version_in(path: Path) -> Path | None:
    """The version of an export that `path` means, if any. A remote path is no folder here."""
    if (path / "best.keras").exists():
        return None
    if _is_export(path):
        return path
    return numbered[-1] if path.is_dir() and (numbered := versions(path)) else None


def _is_export(path: Path) -> bool:
    is_saved_model = (path / "saved_model.pb").exists() or (path / DESCRIPTION).exists()
    return is_saved_model or portable_file(path) is not None


def adjusted(
    model: Model | StrPath,
    max_detections: int | None,
    precision: str | None,
    iou: float | None = None,
) -> Model | StrPath:
    """`model` as it is, or opened and given those settings."""
    if max_detections is None and precision is None and iou is None:
        return model
    check_size("max_detections", max_detections)
    if isinstance(opened := open_model(model), Export):
        raise InputError(
            "an export's cap on detections, its NMS and its precision are part of its graph; "
            "export again to change them"
        )
    if max_detections is not None:
        opened.keep_up_to(max_detections)
    if iou is not None:
        opened.nms_threshold = iou
    if precision is not None:
        from kdet.backend.precision import resolved

        opened.predict_in(resolved(precision))
        log.info("Computing in %s", opened.inference_precision)
    return opened
