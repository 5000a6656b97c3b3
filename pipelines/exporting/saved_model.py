"""A SavedModel for TF Serving, from encoded images to final boxes."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue

from kdet.backend import cpu
from kdet.detectors.base import Detector
from kdet.factory import load_model
from kdet.ops.types import FILL
from kdet.pipelines.exporting.signatures import SIGNATURES, served_functions
from kdet.pipelines.inference.served import DESCRIPTION, Thresholds, describe
from kdet.storage.atomic import NO_ROOM

WARMUP = "assets.extra/tf_serving_warmup_requests"


def write_saved_model(model: Detector, folder: Path, thresholds: Thresholds) -> None:
    if keras.backend.backend() != "tensorflow":
        return _write_in_tensorflow_process(model, folder, thresholds)
    functions = served_functions(model, thresholds)
    signatures = {name: functions[name] for name in SIGNATURES}
    module = tf.Module()
    module.weights = [variable.value for variable in model.network.variables]
    module.__call__ = functions["object_detection"]  # as that API's Python clients call it
    module.long_list = functions["long_list"]
    try:
        with cpu.for_any_machine():
            tf.saved_model.save(module, str(folder), signatures=signatures)
        (folder / DESCRIPTION).parent.mkdir()
        (folder / DESCRIPTION).write_text(json.dumps(describe(model, thresholds), indent=2))
        _write_warmup(signatures, folder / WARMUP)
    except tf.errors.OpError as error:
        _raise_if_full(error.message)
        raise


def _raise_if_full(message: str) -> None:
    """TensorFlow gives the system's error only as text."""
    for code in NO_ROOM:
        if os.strerror(code) in message:
            raise OSError(code, os.strerror(code))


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
            # A PredictionLog of TF Serving's API, by its field numbers.
            request = _field(1, _field(3, name.encode()))  # model_spec.signature_name
            for spec in function.input_signature:
                sample = tf.make_tensor_proto(samples[spec.dtype], spec.dtype).SerializeToString()
                request += _field(2, _field(1, spec.name.encode()) + _field(2, sample))  # inputs
            writer.write(_field(6, _field(1, request)))  # predict_log.request


def _field(number: int, content: bytes) -> bytes:
    """A protobuf field of bytes. The first byte is its tag, which holds the number."""
    return bytes([number << 3 | 2]) + BytesValue(value=content).SerializeToString()[1:]


def _write_in_tensorflow_process(model: Detector, folder: Path, thresholds: Thresholds) -> None:
    """A process has one Keras backend, and only TensorFlow's gives stock TensorFlow operations."""
    file = folder.with_suffix(".keras")
    model.save(file)
    command = [sys.executable, "-m", __name__, str(file), str(folder), json.dumps(thresholds)]
    environment = {**os.environ, "KERAS_BACKEND": "tensorflow"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        _raise_if_full(done.stderr)
        raise RuntimeError(f"exporting on the TensorFlow backend failed:\n{done.stderr}")


if __name__ == "__main__":
    write_saved_model(
        load_model(sys.argv[1]), Path(sys.argv[2]), Thresholds(*json.loads(sys.argv[3]))
    )
