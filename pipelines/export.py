"""Numbered exports: a SavedModel from encoded images to final boxes, or Darknet's files."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.factory import load_model
from kdet.ops.types import FILL
from kdet.pipelines.served import DESCRIPTION, describe, versions
from kdet.pipelines.signatures import signatures
from kdet.reading import StrPath
from kdet.weights.darknet import write_darknet

WARMUP = "assets.extra/tf_serving_warmup_requests"


def export(model: Detector | StrPath, out: StrPath, format: str = "savedmodel") -> Path:
    """Write `out/<next version number>/`, as TF Serving expects it, and return that path."""
    if format not in ("savedmodel", "darknet"):
        raise InputError(f"unknown format {format!r}; use savedmodel or darknet")
    detector = load_model(model)
    if detector.tile:
        raise InputError(
            "this model works on tiles, and an export would see whole images and give other "
            "boxes. Use the model itself with kdet predict, or train with --tile 0"
        )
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
        newest = max((int(path.name) for path in versions(out)), default=0)
        return staged.rename(out / str(newest + 1))


def _write(model: Detector, folder: Path) -> None:
    functions = signatures(model)
    module = tf.Module()
    module.weights = [variable.value for variable in model.network.variables]
    module.__call__ = functions["object_detection"]  # as that API's Python clients call it
    tf.saved_model.save(module, str(folder), signatures=functions)
    (folder / DESCRIPTION).parent.mkdir()
    (folder / DESCRIPTION).write_text(json.dumps(describe(model), indent=2))
    _write_warmup(functions, folder / WARMUP)


def _write_warmup(functions: dict[str, Any], file: Path) -> None:
    """A request for each signature, since the server optimises each on its first use."""
    grey = np.full((1, 48, 64, 3), FILL, "uint8")
    samples = {
        tf.string: [tf.io.encode_jpeg(grey[0]).numpy()],
        tf.uint8: grey,
        tf.float32: [[[0, 0, 32, 32]]],  # proposals
    }
    with tf.io.TFRecordWriter(str(file)) as writer:
        for name, function in functions.items():
            log = PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = name
            for spec in function.input_signature:
                sample = tf.make_tensor_proto(samples[spec.dtype], spec.dtype)
                request.inputs[spec.name].CopyFrom(sample)
            writer.write(log.SerializeToString())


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
