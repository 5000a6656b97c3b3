"""Changing the graph in an ONNX file."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import kdet
from kdet.pipelines.portable.formats import INPUT, OUTPUTS


class Graph:
    """A file's content as objects. Tensors go by their names, and `nodes` can run in order."""

    def __init__(self, content: bytes) -> None:
        self.model = onnx.load_from_string(content)
        self.nodes = list(self.model.graph.node)
        self._constants = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self._numbers = count()

    def is_computed(self, name: str) -> bool:
        return bool(name) and name not in self._constants

    def value(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self._constants[name])

    def new_name(self) -> str:
        return f"kdet/{next(self._numbers)}"

    def constant(self, value: Any) -> str:
        name = self.new_name()
        self._constants[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def sole_readers(self) -> dict[str, onnx.NodeProto]:
        """For each tensor that only one node reads, that node."""
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                readers[name].append(node)
        return {name: nodes[0] for name, nodes in readers.items() if len(nodes) == 1}

    def shapes(self, batch_size: int) -> dict[str, list[int]]:
        """The tensors' shapes at this batch size, where known. Later changes are not seen."""
        model = copy.deepcopy(self.model)
        del model.graph.value_info[:]
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = batch_size
        tensors = onnx.shape_inference.infer_shapes(model).graph.value_info
        lengths = {x.name: [d.dim_value for d in x.type.tensor_type.shape.dim] for x in tensors}
        return {name: shape for name, shape in lengths.items() if all(shape)}

    def declare(self, function: Any) -> None:
        """Give the input and outputs the shapes that they have in that TensorFlow function."""
        ports = (*self.model.graph.input, *self.model.graph.output)
        for port, tensor in zip(ports, (*function.inputs, *function.outputs), strict=True):
            shape = ["batch", *tensor.shape[1:]]
            port.type.CopyFrom(
                helper.make_tensor_type_proto(port.type.tensor_type.elem_type, shape)
            )

    def finished(self) -> bytes:
        """The file, without what is unused or named after a process."""
        graph = self.model.graph
        ports = (*graph.input, *graph.output)
        names = {port.name: new for port, new in zip(ports, (INPUT, *OUTPUTS), strict=True)}
        names[""] = ""  # an absent input
        nodes = list(self._needed())
        for node in nodes:
            node.name = ""
            for tensors in (node.input, node.output):
                tensors[:] = [names.setdefault(name, str(len(names))) for name in tensors]
        constants = [self._constants[name] for name in names if name in self._constants]
        for holder in (*ports, *constants):
            holder.name = names[holder.name]
        model = helper.make_model(
            helper.make_graph(nodes, "detector", graph.input, graph.output, constants),
            ir_version=self.model.ir_version,
            opset_imports=[entry for entry in self.model.opset_import if not entry.domain],
            producer_name="kdet",
            producer_version=kdet.__version__,
        )
        model.metadata_props.extend(self.model.metadata_props)
        return model.SerializeToString()

    def _needed(self) -> Iterator[onnx.NodeProto]:
        """The nodes that the outputs need, in an order that only the graph's shape decides."""
        makers = {name: node for node in self.nodes for name in node.output}
        waiting = [port.name for port in self.model.graph.output]
        while waiting:
            node = makers.get(waiting[-1])
            if node is None:
                waiting.pop()
            elif missing := [name for name in node.input if name in makers]:
                waiting += missing
            else:
                for name in node.output:
                    del makers[name]
                yield node
