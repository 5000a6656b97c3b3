"""An export, opened so that prediction and evaluation run what is shipped."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.evaluation.types import Detections
from kdet.pipelines.inference.postprocess import unpadded
from kdet.storage.reading import FileError, read_text, reading

FORMAT_VERSION = 1
DESCRIPTION = "assets.extra/kdet.json"


class ServedModel:
    """One version of an export. Its attributes are those of the detector that it came from."""

    name: str
    class_names: list[str]
    image_size: list[int]
    score_threshold: float  # part of the graph, so nothing below it can be had
    nms_threshold: float
    max_detections: int
    parents: Sequence[int]
    search_size: int
    max_proposals: int
    trained_on: str
    tile = None
    report_threshold = None

    def __init__(self, folder: Path) -> None:
        if not (file := folder / DESCRIPTION).exists():
            raise FileError(folder, "not a SavedModel that kdet exported")
        with reading(file, "JSON"):
            description = json.loads(read_text(file))
            if (version := description["format_version"]) > FORMAT_VERSION:
                raise FileError(folder, f"has format version {version}; upgrade kdet to open it")
            vars(self).update({key: description[key] for key in ServedModel.__annotations__})
        try:
            self._loaded = tf.saved_model.load(str(folder))  # owns the variables
            self._serve = self._loaded.signatures["serving_default"]
        except (OSError, KeyError, IndexError, ValueError, DecodeError, tf.errors.OpError) as error:
            raise FileError(folder, "the export is incomplete or damaged") from error

    def detect(
        self, encoded: Sequence[bytes], proposals: np.ndarray | None = None
    ) -> list[Detections]:
        """From image files' bytes, and if needed `proposals` [B, P, 4] in their own pixels."""
        inputs = {"image_bytes": tf.constant(list(encoded), tf.string)}
        if proposals is not None:
            inputs["proposals"] = tf.constant(np.asarray(proposals, "float32"))
        try:
            found = self._serve(**inputs)
        except tf.errors.InvalidArgumentError as error:
            raise InputError(_reason(error.message)) from error
        return unpadded(found)


def _reason(message: str) -> str:
    """What one of the graph's checks says, or else a decoder, without the trace around it."""
    if ours := re.search(r"assertion failed: \[(?:kdet: )?(.*?)\]", message):
        return ours[1]
    cause = re.search(r"(.*)\n\s*\[\[", message)
    return f"the image is truncated or damaged ({(cause[1] if cause else message).strip()})"


def describe(model: Detector) -> dict[str, Any]:
    """The content of `DESCRIPTION`."""
    attributes = {key: getattr(model, key) for key in ServedModel.__annotations__}
    attributes |= {"parents": [*map(int, model.parents)], "needs_proposals": model.search_size > 0}
    return {"format_version": FORMAT_VERSION, **attributes}


def versions(folder: Path) -> list[Path]:
    """An export folder's numbered entries, oldest first."""
    numbered = (path for path in folder.iterdir() if path.name.isdecimal())
    return sorted(numbered, key=lambda path: int(path.name))
