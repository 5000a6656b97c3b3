"""ONNX: any batch size, with standard operators only and no loops."""

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from kdet.padding import PADDING
from kdet.pipelines.portable.formats import INPUT, METADATA_KEY, thread_count

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this as it starts

import onnxruntime

BATCH_SIZE = None
OPSET = 17
_FATAL = 4  # the log level. Errors are raised as well as logged


def suppress(boxes: Any, ranks: Any, iou: float, count: int) -> Any:
    import tensorflow as tf

    _, kept, _, _ = tf.image.combined_non_max_suppression(
        boxes[:, :, None], ranks[..., None], count, count, iou, 0.5, clip_boxes=False
    )
    return tf.where(kept > 0, boxes.shape[1] - tf.cast(kept, tf.int32), PADDING)


def converted(function: Any, description: str) -> bytes:
    # Otherwise tf2onnx copies all weights before each of its passes, which takes most of its time.
    os.environ.setdefault("TF2ONNX_CATCH_ERRORS", "FALSE")
    import tf2onnx

    from kdet.pipelines.portable.onnx_fusion import fuse_hard_activations, simplify_reshapes
    from kdet.pipelines.portable.onnx_graph import Graph

    model, _ = tf2onnx.convert.from_function(
        function, function.input_signature, OPSET, custom_op_handlers={"Erfc": (_from_erf, [])}
    )
    graph = Graph(_simplified(model.SerializeToString()))
    simplify_reshapes(graph)
    fuse_hard_activations(graph)
    graph.model.metadata_props.add(key=METADATA_KEY, value=description)
    graph.declare(function.get_concrete_function())
    return graph.finished()


def _from_erf(graph: Any, node: Any, *_: Any) -> None:
    """TensorFlow's GELU has erfc(x), which ONNX lacks. It is 1 - erf(x)."""
    one = graph.make_const(f"{node.name}/one", np.array(1, "float32"))
    erf = graph.make_node("Erf", node.input)
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def quantizer(content: bytes, images: Iterable[np.ndarray]) -> Callable[[float], bytes]:
    from kdet.pipelines.portable import onnx_int8

    return onnx_int8.quantizer(content, lambda probe: map(_Session(probe), images))


class _Session:
    def __init__(self, content: bytes) -> None:
        self._session = _started(content, _options())
        self.description = self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {INPUT: images})


def session(content: bytes) -> _Session:
    return _Session(content)


def _options() -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count(), _FATAL
    # A file may name other files as its weights. An export has none, so none may be found.
    folder_key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder_key, os.devnull)
    return options


def _started(content: bytes, options: Any) -> Any:
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)


def _simplified(content: bytes) -> bytes:
    """Folds constants, biases and padding. At this level nothing depends on the processor."""
    options = _options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        options.optimized_model_filepath = str(file)
        _started(content, options)
        return file.read_bytes()
