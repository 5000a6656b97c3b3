"""A SavedModel, whose graph decodes, resizes and cuts tiles itself."""

import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from PIL import Image

from kdet.errors import InputError
from kdet.evaluation.types import Detections
from kdet.pipelines.images.decoding import DAMAGED
from kdet.pipelines.images.pillow_files import upright_size
from kdet.pipelines.images.selective_search import proposals_of
from kdet.pipelines.images.tiles import Size
from kdet.pipelines.inference.exports.description import DESCRIPTION, INCOMPLETE, Export, unpadded
from kdet.pipelines.inference.exports.graph_check import check_graph
from kdet.storage.reading import FileError, read_bytes, read_text

_LOADING_ERRORS = (
    *(OSError, LookupError, ValueError, TypeError, AttributeError),
    *(DecodeError, tf.errors.OpError),
)


class ServedModel(Export):
    def __init__(self, folder: Path) -> None:
        if not (file := folder / DESCRIPTION).exists():
            raise FileError(folder, "not a SavedModel that kdet exported")
        super().__init__(read_text(file), file)
        if not (folder / "saved_model.pb").exists():
            raise FileError(folder, INCOMPLETE)
        try:
            check_graph(folder)
            self._loaded = tf.saved_model.load(str(folder))  # owns the variables
            self._serve = self._loaded.signatures["serving_default"]
            self._long_list = self._loaded.long_list if self.format_version > 1 else None
        except InputError:
            raise
        except _LOADING_ERRORS as error:
            raise FileError(folder, INCOMPLETE) from error

    def detect_in(self, source: Path | np.ndarray) -> tuple[Size, Detections]:
        """One picture in each call, since the graph's refusal of one would fail its whole batch."""
        if isinstance(source, Path):
            size, encoded = upright_size(source), read_bytes(source)
        else:
            size, encoded = source.shape[:2], _as_file(source)
        proposals = proposals_of(self, source)
        try:
            (found,) = self.detect([encoded], None if proposals is None else proposals[None])
        except InputError as error:
            raise FileError(source if isinstance(source, Path) else "image", str(error)) from error
        return size, found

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


def _as_file(pixels: np.ndarray) -> bytes:
    """A BMP, since a PNG takes about as long to write as a small network takes to run."""
    if pixels.dtype == np.uint16:  # which no BMP holds
        return tf.io.encode_png(pixels, compression=0).numpy()
    Image.fromarray(pixels).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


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
