"""Changing and running the graph in a LiteRT file."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from kdet.pipelines.portable.formats import INPUT, OUTPUTS, thread_count

ABSENT = -1  # in place of an optional input
_ALIGNMENT = 16  # of constants, which kernels read in place
_TYPES = {
    "float32": schema.TensorType.FLOAT32,
    "int32": schema.TensorType.INT32,
    "int8": schema.TensorType.INT8,
}


class Runner:
    def __init__(self, content: bytes) -> None:
        self._interpreter = Interpreter(model_content=content, num_threads=thread_count())
        self._interpreter.allocate_tensors()
        self._input = self._interpreter.get_input_details()[0]["index"]
        self._outputs = [output["index"] for output in self._interpreter.get_output_details()]

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        self._interpreter.set_tensor(self._input, images)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index) for index in self._outputs]


class Graph:
    """A file's content as objects. Tensors go by their indices."""

    def __init__(self, content: bytes) -> None:
        self.model = schema.ModelT.InitFromPackedBuf(content, 0)
        self.main = self.model.subgraphs[0]

    def code_of(self, operator: Any) -> int:
        return self.model.operatorCodes[operator.opcodeIndex].builtinCode

    def code_index(self, code: int, version: int) -> int:
        codes = self.model.operatorCodes
        for index, entry in enumerate(codes):
            if (entry.builtinCode, entry.version) == (code, version):
                return index
        codes.append(schema.OperatorCodeT(min(code, 127), version=version, builtinCode=code))
        return len(codes) - 1

    def is_computed(self, index: int) -> bool:
        return index != ABSENT and self._data(index) is None

    def floats(self, index: int) -> np.ndarray:
        return np.frombuffer(self._data(index), "float32").reshape(self.main.tensors[index].shape)

    def buffer(self, content: bytes) -> int:
        self.model.buffers.append(_AlignedBuffer(np.frombuffer(content, "uint8")))
        return len(self.model.buffers) - 1

    def tensor(self, shape: Sequence[int], dtype: str, quantization: Any = None) -> int:
        tensor = schema.TensorT(list(shape), _TYPES[dtype], quantization=quantization, hasRank=True)
        self.main.tensors.append(tensor)
        return len(self.main.tensors) - 1

    def constant(self, value: np.ndarray, quantization: Any) -> int:
        index = self.tensor(value.shape, value.dtype.name, quantization)
        self.main.tensors[index].buffer = self.buffer(value.tobytes())
        return index

    def finished(self) -> bytes:
        """The file, with a signature, and without what is unused or named after a process."""
        self._drop_unused()
        for index, tensor in enumerate(self.main.tensors):
            tensor.name = str(index)
        inputs = [schema.TensorMapT(INPUT, self.main.inputs[0])]
        outputs = list(map(schema.TensorMapT, OUTPUTS, self.main.outputs))
        for entry in inputs + outputs:
            self.main.tensors[entry.tensorIndex].name = entry.name
        self.model.signatureDefs = [schema.SignatureDefT(inputs, outputs, "serving_default")]
        return self.packed()

    def packed(self) -> bytes:
        self.model.buffers = [_AlignedBuffer(buffer.data) for buffer in self.model.buffers]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _data(self, index: int) -> Any:
        return self.model.buffers[self.main.tensors[index].buffer].data

    def _drop_unused(self) -> None:
        users = [self.main, *self.main.operators]
        used = sorted({int(n) for user in users for n in (*user.inputs, *user.outputs)} - {ABSENT})
        places = {old: new for new, old in enumerate(used)} | {ABSENT: ABSENT}
        self.main.tensors = [self.main.tensors[old] for old in used]
        for user in users:
            user.inputs = [places[old] for old in user.inputs]
            user.outputs = [places[old] for old in user.outputs]
        tensors = (tensor for graph in self.model.subgraphs for tensor in graph.tensors)
        held = {holder.buffer for holder in (*tensors, *self.model.metadata)}
        for index, buffer in enumerate(self.model.buffers):
            if index not in held:
                buffer.data = None


class _AlignedBuffer(schema.BufferT):
    """The generated code ignores the alignment that the schema asks for."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.data is not None:
            builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)
