"""Rewrites an ONNX graph to follow a quantisation plan.

The operators stay float ones, between QuantizeLinear and DequantizeLinear. Runtimes fuse those.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from kdet.pipelines.portable.onnx_graph import Graph
from kdet.pipelines.portable.quantization import (
    LEAST_PACKED,
    Kind,
    Plan,
    Planner,
    Step,
    bias_codes,
    kernel_codes,
)

_KINDS = {
    **dict.fromkeys(("Conv", "Gemm", "MatMul"), Kind.WEIGHTED),
    **dict.fromkeys(("MaxPool", "Resize"), Kind.MOVING),
    **dict.fromkeys(("Add", "LeakyRelu"), Kind.ELEMENTWISE),
    **dict.fromkeys(("TopK", "NonMaxSuppression"), Kind.CHOOSING),
}
# Without VNNI, x86 kernels add two products of codes in 16 bits. Larger codes would overflow.
GREATEST_KERNEL_CODE = 64


def quantizer(
    content: bytes, run: Callable[[bytes], Iterable[list[np.ndarray]]]
) -> Callable[[float], bytes]:
    """`run` gives a file's outputs for each calibration image."""

    def observe(names: list[str]) -> Iterable[list[np.ndarray]]:
        del probe.model.graph.output[:]
        probe.model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        return run(probe.model.SerializeToString())

    def quantized(float_share: float) -> bytes:
        graph = Graph(content)
        _Rewriter(graph, planner.plan(float_share)).rewrite(steps)
        return graph.finished()

    probe = Graph(content)
    readers = probe.sole_readers()
    steps = [_step(probe, node, readers) for node in probe.nodes]
    planner = Planner(steps, observe)
    return quantized


def _step(graph: Graph, node: NodeProto, sole_readers: dict[str, NodeProto]) -> Step:
    """A ReLU counts as part of the step before it, whose negative values then need no codes."""
    inputs = [name for name in node.input if graph.is_computed(name)]
    kind = _KINDS.get(node.op_type, Kind.OTHER)
    if kind is not Kind.CHOOSING and inputs != node.input[: 2 if node.op_type == "Add" else 1]:
        kind = Kind.OTHER
    if node.op_type == "MatMul" and kind is Kind.WEIGHTED and graph.value(node.input[1]).ndim != 2:
        kind = Kind.OTHER
    reader = sole_readers.get(node.output[0])
    if kind in (Kind.WEIGHTED, Kind.ELEMENTWISE) and reader and reader.op_type == "Relu":
        return Step(kind, inputs, reader.output[:])
    return Step(kind, inputs, node.output[:])


def _output_axis(node: NodeProto) -> int:
    """Of a layer's kernel."""
    is_transposed = any(setting.name == "transB" and setting.i for setting in node.attribute)
    return 0 if node.op_type == "Conv" or is_transposed else 1


class _Rewriter:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan = graph, plan
        self.nodes: list[NodeProto] = []
        self.codes: dict[str, list[str]] = {}  # a tensor's codes, step and zero
        self.kernels: dict[tuple[str, int], tuple[str, np.ndarray]] = {}  # codes and steps
        self.only_int8: set[str] = set()

    def rewrite(self, steps: list[Step]) -> None:
        for place, (node, step) in enumerate(zip(self.graph.nodes, steps, strict=True)):
            is_int8 = place in self.plan.steps
            for n, name in enumerate(node.input):
                if name in step.inputs and (is_int8 or name in self.only_int8):
                    node.input[n] = self._rounded(name)
            if step.kind is Kind.WEIGHTED and is_int8:
                self._quantize_weights(node, self.plan.scales[step.inputs[0]].step)
            elif (
                step.kind is Kind.WEIGHTED and self.graph.value(node.input[1]).size >= LEAST_PACKED
            ):
                self._pack_kernel(node)
            if is_int8:
                self.only_int8.update(step.outputs)
            self.nodes.append(node)
        self.graph.nodes = self.nodes

    def _rounded(self, name: str) -> str:
        if name not in self.codes:
            step, zero = self.plan.scales[name]
            scale = [self.graph.constant(np.float32(step)), self.graph.constant(np.uint8(zero))]
            self.codes[name] = [self._add("QuantizeLinear", name, *scale), *scale]
        return self._add("DequantizeLinear", *self.codes[name])

    def _quantize_weights(self, node: NodeProto, input_step: float) -> None:
        codes, steps = self._kernel(node, GREATEST_KERNEL_CODE)
        node.input[1] = self._dequantized(codes, steps, "int8", _output_axis(node))
        if len(node.input) > 2:
            steps = steps * np.float32(input_step)
            bias = self.graph.constant(bias_codes(self.graph.value(node.input[2]), steps))
            node.input[2] = self._dequantized(bias, steps, "int32", 0)

    def _pack_kernel(self, node: NodeProto) -> None:
        """A runtime multiplies this out as it loads. It would dequantise in every call."""
        codes, steps = self._kernel(node, 127)
        axes = range(self.graph.value(codes).ndim)
        steps = steps.reshape([-1 if axis == _output_axis(node) else 1 for axis in axes])
        floats = self._add("Cast", codes, to=TensorProto.FLOAT)
        node.input[1] = self._add("Mul", floats, self.graph.constant(steps))

    def _kernel(self, node: NodeProto, most: int) -> tuple[str, np.ndarray]:
        """Layers that share a kernel share its codes too."""
        if (key := (node.input[1], most)) not in self.kernels:
            kernel = self.graph.value(node.input[1])
            codes, steps = kernel_codes(kernel, _output_axis(node), most, window=(2, 3))
            self.kernels[key] = self.graph.constant(codes), steps
        return self.kernels[key]

    def _dequantized(self, codes: str, steps: np.ndarray, dtype: str, axis: int) -> str:
        scale = map(self.graph.constant, (steps, np.zeros(len(steps), dtype)))
        return self._add("DequantizeLinear", codes, *scale, axis=axis)

    def _add(self, operator: str, *inputs: str, **settings: Any) -> str:
        output = self.graph.new_name()
        self.nodes.append(helper.make_node(operator, inputs, [output], **settings))
        return output
