"""Numbered exports, in any format."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from kdet.detectors.base import Detector
from kdet.errors import InputError, listed
from kdet.pipelines.datasets.loading import Data, load_dataset
from kdet.pipelines.exporting.calibration import training_canvases
from kdet.pipelines.exporting.darknet_files import write_darknet
from kdet.pipelines.exporting.portable_files import write_portable
from kdet.pipelines.exporting.saved_model import write_saved_model
from kdet.pipelines.exporting.tensorflow_process import on_tensorflow
from kdet.pipelines.inference.exports.description import DEFAULT_SCORE, Export, Thresholds, versions
from kdet.pipelines.inference.opening import Model, open_model
from kdet.pipelines.portable.formats import FORMAT_NAMES, PORTABLE
from kdet.storage.atomic import scratch_folder
from kdet.storage.reading import StrPath
from kdet.storage.remote import is_remote, writing_to


def export(
    model: Model | StrPath,
    out: StrPath,
    format: str = "savedmodel",
    score: float | None = None,
    iou: float | None = None,
    int8: bool = False,
    data: Data | None = None,
    inspect: Callable[[Path], Any] | None = None,
) -> Path | str:
    """Write `out/<next version number>/`, as TF Serving expects it, and return that path or URL.

    Args:
        format: "savedmodel", "litert", "onnx" or "darknet".
        score: Where the default outputs cut. Default: the model's `report_threshold`, or without
            one 0.3, as in prediction.
        iou: The overlap above which NMS drops the weaker box. Default: the model's.
        int8: For "litert" and "onnx": quantise, with ranges from the training images of `data`.
        inspect: Called with the version's local folder before it appears. If it raises, none does.
    """
    check_options(format, score, iou, int8, data is not None)
    detector = exportable(model)
    write = _writer(detector, format, _thresholds(detector, score, iou), data if int8 else None)
    with writing_to(out) as folder:
        folder.mkdir(parents=True, exist_ok=True)
        # A server that watches `out` must never see half a version.
        with scratch_folder(folder, folder) as scratch:
            write(detector, staged := scratch / "model")
            if inspect is not None:
                inspect(staged)
            newest = max((int(path.name) for path in versions(folder)), default=0)
            version = staged.rename(folder / str(newest + 1))
    return f"{str(out).rstrip('/')}/{version.name}" if is_remote(out) else version


def exportable(model: Model | StrPath) -> Detector:
    if isinstance(detector := open_model(model), Export):
        raise InputError("the model is an export already. Give a .keras file or a run folder")
    return detector


def check_options(
    format: str, score: float | None, iou: float | None, int8: bool, has_data: bool
) -> None:
    """Refuse what is wrong whatever the model."""
    if format not in FORMAT_NAMES:
        raise InputError(f"unknown format {format!r}; use {listed(FORMAT_NAMES)}")
    for name, value in (("score", score), ("iou", iou)):
        if value is not None and format == "darknet":
            raise InputError(f"Darknet files hold no {name} threshold; Darknet takes it as it runs")
        if value is not None and not 0 <= value <= 1:
            raise InputError(f"{name} must be from 0 to 1, not {value}")
    if int8 and format not in PORTABLE:
        raise InputError(f"int8 is for the formats {' and '.join(PORTABLE)}, not {format}")
    if int8 and not has_data:
        raise InputError("int8 needs --data, whose training images set the ranges")
    if format in PORTABLE:
        PORTABLE[format].for_writing()


def _writer(
    model: Detector, format: str, thresholds: Thresholds, calibration: Data | None
) -> Callable[[Detector, Path], None]:
    if format == "darknet":
        if model.tile:
            raise InputError(
                "this model works on tiles, and Darknet would see whole images and give other "
                "boxes. Use another format, or train with --tile 0"
            )
        return write_darknet
    if format == "savedmodel":
        return on_tensorflow(partial(write_saved_model, thresholds=thresholds))
    if model.search_size:
        raise InputError(
            f"{model.name} needs selective search, which no {format} file can hold. "
            "Export a SavedModel, or train faster-rcnn"
        )
    canvases = None if calibration is None else training_canvases(model, load_dataset(calibration))
    return on_tensorflow(
        partial(
            write_portable, format=PORTABLE[format], thresholds=thresholds, calibration=canvases
        )
    )


def _thresholds(model: Detector, score: float | None, iou: float | None) -> Thresholds:
    low, cut = float(model.score_threshold), model.report_threshold if score is None else score
    iou = float(model.nms_threshold if iou is None else iou)
    if cut is None:
        cut = max(low, DEFAULT_SCORE)
    return Thresholds(min(low, float(cut)), float(cut), iou)
