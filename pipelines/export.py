"""Numbered exports: a SavedModel from encoded images to final boxes, or Darknet's files."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import tensorflow as tf

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.factory import load_model
from kdet.pipelines.images import Letterboxed, decode_in_graph, letterbox, per_corner
from kdet.pipelines.postprocess import final_detections
from kdet.reading import StrPath
from kdet.weights.darknet import write_darknet

FORMAT_VERSION = 1


def export(model: Detector | StrPath, out: StrPath, format: str = "savedmodel") -> Path:
    """Write `out/<next version number>/`, as TF Serving expects it, and return that path."""
    if format not in ("savedmodel", "darknet"):
        raise InputError(f"unknown format {format!r}; use savedmodel or darknet")
    detector = load_model(model)
    out = Path(out)
    out.mkdir(parents=True, exist_ok=True)
    # A server that watches `out` must never see half a version.
    with tempfile.TemporaryDirectory(dir=out, prefix=".export-") as scratch:
        staged = Path(scratch, "model")
        if format == "darknet":
            write_darknet(detector, staged)
        elif keras.backend.backend() == "tensorflow":
            _write(detector, staged)
        else:
            _write_in_tensorflow_process(detector, staged)
        versions = [int(path.name) for path in out.iterdir() if path.name.isdecimal()]
        return staged.rename(out / str(max(versions, default=0) + 1))


def _write(model: Detector, folder: Path) -> None:
    names = [*model.class_names, ""]  # the last is for padding

    signature = [tf.TensorSpec([None], tf.string, "image_bytes")]
    if model.needs_proposals:
        signature.append(tf.TensorSpec([None, None, 4], tf.float32, "proposals"))

    @tf.function(input_signature=signature, autograph=False)
    def serve(image_bytes: tf.Tensor, *proposals: tf.Tensor) -> dict[str, tf.Tensor]:
        images = tf.map_fn(
            lambda encoded: letterbox(decode_in_graph(encoded), model.image_size, model.resize),
            image_bytes,
            fn_output_signature=Letterboxed(tf.uint8, tf.float32, tf.float32),
        )
        inputs = _with_proposals(model, images, *proposals) if proposals else images.pixels
        shortlist = model.shortlist(inputs)
        found = final_detections(
            model, shortlist, images.extent, images.size, model.score_threshold
        )
        return {**found, "class_names": tf.gather(names, found["labels"] % len(names))}

    module = tf.Module()
    module.weights = [variable.value for variable in model.network.variables]
    tf.saved_model.save(module, str(folder), signatures={"serving_default": serve})

    description = {
        "format_version": FORMAT_VERSION,
        "class_names": list(model.class_names),
        "image_size": list(model.image_size),
    }
    (folder / "assets.extra").mkdir()
    (folder / "assets.extra" / "kdet.json").write_text(json.dumps(description, indent=2))


def _with_proposals(model: Detector, images: Letterboxed, boxes: tf.Tensor) -> dict[str, tf.Tensor]:
    most, count = model.max_proposals, tf.shape(boxes)[1]
    tf.debugging.assert_less_equal(count, most, f"this model takes at most {most} proposals")
    boxes = tf.pad(
        boxes * per_corner(images.extent / images.size), [[0, 0], [0, most - count], [0, 0]]
    )
    return {"images": images.pixels, "proposals": tf.ensure_shape(boxes, [None, most, 4])}


def _write_in_tensorflow_process(model: Detector, folder: Path) -> None:
    """A process has one Keras backend, and only TensorFlow's gives stock TensorFlow operations."""
    file = folder.with_suffix(".keras")
    model.save(file)
    command = [sys.executable, "-m", __name__, str(file), str(folder)]
    environment = {**os.environ, "KERAS_BACKEND": "tensorflow"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"exporting on the TensorFlow backend failed:\n{done.stderr}")


if __name__ == "__main__":
    _write(load_model(sys.argv[1]), Path(sys.argv[2]))
