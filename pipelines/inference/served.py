"""An export, opened so that prediction and evaluation run what is shipped."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from kdet.detectors.base import Detector
from kdet.detectors.sizes import check_size
from kdet.errors import InputError
from kdet.evaluation.types import Detections
from kdet.pipelines.images.decoding import DAMAGED
from kdet.pipelines.inference.graph_check import check_graph
from kdet.pipelines.inference.postprocess import unpadded
from kdet.storage.reading import FileError, read_text, reading

# Version 1 had `trained_on` and no `report_threshold`, and `serving_default` gave the long list.
FORMAT_VERSION = 2
DESCRIPTION = "assets.extra/kdet.json"

_INCOMPLETE = "the export is incomplete or damaged"
_LOADING_ERRORS = (
    *(OSError, LookupError, ValueError, TypeError, AttributeError),
    *(DecodeError, tf.errors.OpError),
)


class Thresholds(NamedTuple):
    """Those of an export's graph, which may differ from the detector's."""

    score_threshold: float  # of the long list, so nothing below it can be had
    report_threshold: float | None  # where `serving_default` and `pixels` cut that list
    nms_threshold: float


_COPIED = (
    *("name", "class_names", "image_size", "max_detections"),
    *("parents", "search_size", "max_proposals", "bit_depth"),
)


class ServedModel:
    """One version of an export, with its `Thresholds` and the attributes of its detector."""

    name: str
    class_names: list[str]
    image_size: list[int]
    score_threshold: float
    report_threshold: float | None
    nms_threshold: float
    max_detections: int
    parents: Sequence[int]
    search_size: int
    max_proposals: int
    bit_depth: int
    trained_on: str
    training_images: int  # how many there were
    tile = None

    def __init__(self, folder: Path) -> None:
        if not (file := folder / DESCRIPTION).exists():
            raise FileError(folder, "not a SavedModel that kdet exported")
        with reading(file, "JSON"):
            absent = {"trained_on": "", "training_images": 0, "report_threshold": None}
            absent["bit_depth"] = 16
            description = absent | json.loads(read_text(file))
            if (version := description["format_version"]) > FORMAT_VERSION:
                raise FileError(folder, f"has format version {version}; upgrade kdet to open it")
            for key in (*_COPIED, *Thresholds._fields, "trained_on", "training_images"):
                check_size(key, description[key])
                setattr(self, key, description[key])
        if not (folder / "saved_model.pb").exists():
            raise FileError(folder, _INCOMPLETE)
        try:
            check_graph(folder)
            self._loaded = tf.saved_model.load(str(folder))  # owns the variables
            self._serve = self._loaded.signatures["serving_default"]
            self._long_list = self._loaded.long_list if version > 1 else None
        except InputError:
            raise
        except _LOADING_ERRORS as error:
            raise FileError(folder, _INCOMPLETE) from error

    def detect(
        self, encoded: Sequence[bytes], proposals: np.ndarray | None = None
    ) -> list[Detections]:
        """All above `score_threshold`, whatever the export's cut.

        From image files' bytes, and if needed `proposals` [B, P, 4] in their own pixels.
        """
        inputs = {"image_bytes": tf.constant(list(encoded), tf.string)}
        if proposals is not None:
            inputs["proposals"] = tf.constant(np.asarray(proposals, "float32"))
        try:
            found = self._long_list(*inputs.values()) if self._long_list else self._serve(**inputs)
        except tf.errors.InvalidArgumentError as error:
            raise InputError(_reason(error.message)) from error
        for file, refusal in zip(encoded, found.get("error", ()), strict=False):
            if reason := refusal.numpy().decode(errors="replace"):
                raise InputError(_damage(file) if reason == DAMAGED else reason)
        return unpadded(found)


def _reason(message: str) -> str:
    """What one of the graph's checks says, or else a decoder, without the trace around it."""
    if ours := re.search(r"assertion failed: \[(?:kdet: )?(.*?)\]", message):
        return ours[1]
    cause = re.search(r"(.*)\n\s*\[\[", message)
    return f"{DAMAGED} ({(cause[1] if cause else message).strip()})"


def _damage(file: bytes) -> str:
    """With the decoder's own words, which the graph loses as it catches the error."""
    try:
        with tf.device("CPU"):
            tf.io.decode_image(file, expand_animations=False)
    except tf.errors.OpError as error:
        return _reason(re.sub(r"\{\{.*?\}\}|\[Op:.*", "", error.message))
    return DAMAGED


def describe(model: Detector, thresholds: Thresholds) -> dict[str, Any]:
    """The content of `DESCRIPTION`."""
    attributes = {key: getattr(model, key) for key in _COPIED} | thresholds._asdict()
    attributes["training_images"] = len(model.trained_on.split())
    attributes |= {"parents": [*map(int, model.parents)], "needs_proposals": model.search_size > 0}
    return {"format_version": FORMAT_VERSION, **attributes}


def versions(folder: Path) -> list[Path]:
    """An export folder's numbered entries, oldest first."""
    numbered = (path for path in folder.iterdir() if path.name.isdecimal())
    return sorted(numbered, key=lambda path: int(path.name))
