"""Opening whatever a user names as the model: a `.keras` file, a run or an export."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from kdet.errors import InputError
from kdet.pipelines.inference.exports.description import DESCRIPTION, Export, versions
from kdet.pipelines.inference.exports.portable import PortableModel, portable_file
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
    """
    if isinstance(model, Export):
        return model
    version = _version_in(Path(model)) if isinstance(model, str | os.PathLike) else None
    if version and (file := portable_file(version)):
        return PortableModel(*file)
    from kdet.backend.gpu import set_up_devices
    from kdet.pipelines.inference.exports.served import ServedModel

    set_up_devices()
    if version:
        return ServedModel(version)
    return load_model(model) if isinstance(model, str | os.PathLike) else model


def needs_tensorflow(model: StrPath) -> bool:
    return not ((version := _version_in(Path(model))) and portable_file(version))


def load_model(model: StrPath) -> "Detector":
    from kdet import factory  # imports Keras

    return factory.load_model(model)


def _version_in(path: Path) -> Path | None:
    """The version of an export that `path` means, if any. A remote path is no folder here."""
    if (path / "best.keras").exists():
        return None
    if portable_file(path) or (path / "saved_model.pb").exists() or (path / DESCRIPTION).exists():
        return path
    return numbered[-1] if path.is_dir() and (numbered := versions(path)) else None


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
