"""One file for LiteRT or ONNX, which is run against the model before it is kept."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.pipelines.exporting.calibration import quantize
from kdet.pipelines.exporting.portable_graph import portable_function
from kdet.pipelines.exporting.trial import Trial
from kdet.pipelines.inference.exports.description import Thresholds, describe
from kdet.pipelines.inference.exports.portable import PortableModel
from kdet.pipelines.portable.formats import Format


def write_portable(
    model: Detector,
    folder: Path,
    format: Format,
    thresholds: Thresholds,
    calibration: np.ndarray | None,
) -> None:
    """With `calibration` pictures [N, H, W, 3], the file is in int8."""
    module, file = format.for_writing(), folder / format.file_name
    description = json.dumps(describe(model, thresholds))
    with _in_float32(model):
        trial = Trial(model, thresholds, calibration)
        with _blaming_layers(format):
            content = module.converted(portable_function(model, thresholds, module), description)
    folder.mkdir()
    file.write_bytes(content)
    trial.check_float(PortableModel(file, format))
    if calibration is not None:
        quantize(file, format, calibration)
        trial.check_int8(PortableModel(file, format))


@contextmanager
def _in_float32(model: Detector) -> Iterator[None]:
    if (precision := model.inference_precision) == "float32":
        yield
        return
    model.predict_in("float32")
    try:
        yield
    finally:
        model.predict_in(precision)


@contextmanager
def _blaming_layers(format: Format) -> Iterator[None]:
    """A converter fails on an operation of a user's own layers, with pages of trace."""
    try:
        yield
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:  # the converters' errors share no base class
        lacking = re.search(r"TF Select ops: (.*)|No Op registered for (\w+)", str(error))
        if lacking:
            cause = f"it lacks the operation {lacking[1] or lacking[2]}"
        else:
            cause = f"{type(error).__name__}: {str(error).strip()[:300].partition(chr(10))[0]}"
        raise InputError(f"this model cannot be converted to {format.name}: {cause}") from error
