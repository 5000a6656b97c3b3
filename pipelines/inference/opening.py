"""Opening whatever a user names as the model: a `.keras` file, a run or an export."""

import logging
from pathlib import Path

from kdet.backend.gpu import set_up_devices
from kdet.backend.precision import resolved
from kdet.detectors.base import Detector
from kdet.detectors.sizes import check_size
from kdet.errors import InputError
from kdet.factory import load_model
from kdet.pipelines.inference.served import DESCRIPTION, ServedModel, versions
from kdet.storage.reading import StrPath

log = logging.getLogger(__name__)

Model = Detector | ServedModel


def open_model(model: Model | StrPath) -> Model:
    """As `load_model`, and also a version folder, or an export folder for its newest version."""
    set_up_devices()
    if isinstance(model, Model):
        return model
    path = Path(model)  # a remote one is no folder here
    if path.is_dir() and not (path / "best.keras").exists():
        if (path / "saved_model.pb").exists() or (path / DESCRIPTION).exists():
            return ServedModel(path)
        if numbered := versions(path):
            return ServedModel(numbered[-1])
    return load_model(model)


def adjusted(
    model: StrPath, max_detections: int | None, precision: str | None, iou: float | None = None
) -> Detector | StrPath:
    """`model` as it is, or opened and given those settings."""
    if max_detections is None and precision is None and iou is None:
        return model
    check_size("max_detections", max_detections)
    if isinstance(opened := open_model(model), ServedModel):
        raise InputError(
            "an export's cap on detections, its NMS and its precision are part of its graph"
        )
    if max_detections is not None:
        opened.keep_up_to(max_detections)
    if iou is not None:
        opened.nms_threshold = iou
    if precision is not None:
        opened.predict_in(resolved(precision))
        log.info("Computing in %s", opened.inference_precision)
    return opened
