"""A SavedModel for TF Serving, from encoded images to final boxes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue

from kdet.backend import cpu
from kdet.detectors.base import Detector
from kdet.ops.types import FILL
from kdet.pipelines.exporting.signatures import SIGNATURES, served_functions
from kdet.pipelines.inference.exports.description import DESCRIPTION, Thresholds, describe

WARMUP = "assets.extra/tf_serving_warmup_requests"


def write_saved_model(model: Detector, folder: Path, thresholds: Thresholds) -> None:
    functions = served_functions(model, thresholds)
    signatures = {name: functions[name] for name in SIGNATURES}
    module = tf.Module()
    module.weights = [variable.value for variable in model.network.variables]
    module.__call__ = functions["object_detection"]  # as that API's Python clients call it
    module.long_list = functions["long_list"]
    with cpu.for_any_machine():
        tf.saved_model.save(module, str(folder), signatures=signatures)
    (folder / DESCRIPTION).parent.mkdir()
    (folder / DESCRIPTION).write_text(json.dumps(describe(model, thresholds), indent=2))
    _write_warmup(signatures, folder / WARMUP)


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
