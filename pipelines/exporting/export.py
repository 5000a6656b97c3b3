"""Numbered exports, in either format."""

from pathlib import Path

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.factory import load_model
from kdet.pipelines.exporting.darknet_files import write_darknet
from kdet.pipelines.exporting.saved_model import write_saved_model
from kdet.pipelines.inference.served import Thresholds, versions
from kdet.storage.atomic import scratch_folder
from kdet.storage.reading import StrPath
from kdet.storage.remote import is_remote, writing_to

FORMATS = ("savedmodel", "darknet")


def export(
    model: Detector | StrPath,
    out: StrPath,
    format: str = "savedmodel",
    score: float | None = None,
    iou: float | None = None,
) -> Path | str:
    """Write `out/<next version number>/`, as TF Serving expects it, and return that path or URL.

    Args:
        score: Where `serving_default` and `pixels` cut. Default: the model's `report_threshold`,
            or without one its `score_threshold`.
        iou: The overlap above which NMS drops the weaker box. Default: the model's.
    """
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}; use {' or '.join(FORMATS)}")
    for name, value in (("score", score), ("iou", iou)):
        if value is not None and format == "darknet":
            raise InputError(f"Darknet files hold no {name} threshold; Darknet takes it as it runs")
        if value is not None and not 0 <= value <= 1:
            raise InputError(f"{name} must be from 0 to 1, not {value}")
    detector = load_model(model)
    if detector.tile:
        raise InputError(
            "this model works on tiles, and an export would see whole images and give other "
            "boxes. Use the model itself with kdet predict, or train with --tile 0"
        )
    with writing_to(out) as folder:
        folder.mkdir(parents=True, exist_ok=True)
        # A server that watches `out` must never see half a version.
        with scratch_folder(folder, folder) as scratch:
            staged = scratch / "model"
            if format == "darknet":
                write_darknet(detector, staged)
            else:
                write_saved_model(detector, staged, _thresholds(detector, score, iou))
            newest = max((int(path.name) for path in versions(folder)), default=0)
            version = staged.rename(folder / str(newest + 1))
    return f"{str(out).rstrip('/')}/{version.name}" if is_remote(out) else version


def _thresholds(model: Detector, score: float | None, iou: float | None) -> Thresholds:
    low, cut = float(model.score_threshold), model.report_threshold if score is None else score
    iou = float(model.nms_threshold if iou is None else iou)
    if cut is None:
        return Thresholds(low, None, iou)
    return Thresholds(min(low, float(cut)), float(cut), iou)
