"""Each runtime's own way to run a portable file, without kdet's code."""

import os
import sys
from unittest import mock

import numpy as np

import kdet
from kdet.evaluation.types import Detections
from tests.helpers.support import reference

FORMATS = ("litert", "onnx")
OUTPUTS = ("boxes", "scores", "labels", "count")


def in_litert(file, images):
    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(str(file)).get_signature_runner()
    rows = [run(images=image[None]) for image in images]
    return {key: np.concatenate([row[key] for row in rows]) for key in OUTPUTS}


def in_onnxruntime(file, images):
    import onnxruntime

    values = onnxruntime.InferenceSession(file).run(OUTPUTS, {"images": images})
    return dict(zip(OUTPUTS, values, strict=True))


def in_openvino(file, images):
    # Its converter reports usage as it is imported, unless CI is set. It is not needed either.
    sys.modules.setdefault("openvino.tools.ovc", None)
    with mock.patch.dict(os.environ, CI="true"):
        core = reference("openvino").Core()
        found = core.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(images)
    return {key: found[key] for key in OUTPUTS}


RUNTIMES = {"litert": in_litert, "onnx": in_onnxruntime}


def file_in(version):
    (file,) = version.iterdir()
    return file


def exported(model, folder):
    """The file of each format."""
    return {format: file_in(kdet.export(model, folder, format)) for format in FORMATS}


def whole_lists(outputs):
    """Each image's detections, with the weaker ones that follow "count"."""
    rows = zip(*(outputs[key] for key in Detections._fields), strict=True)
    return [Detections(*row).select(row[2] >= 0) for row in rows]


def operations(file):
    """The name of each operation in a file."""
    if file.suffix == ".onnx":
        import onnx

        return [node.domain + node.op_type for node in onnx.load(file).graph.node]
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(file.read_bytes(), 0)
    names = {code: name for name, code in vars(schema.BuiltinOperator).items()}
    operators = (operator for graph in model.subgraphs for operator in graph.operators)
    return [names[model.operatorCodes[op.opcodeIndex].builtinCode] for op in operators]
