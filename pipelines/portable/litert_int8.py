"""Rewrites a LiteRT graph to follow a quantisation plan."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kdet.pipelines.portable.litert_graph import ABSENT, Graph, Runner
from kdet.pipelines.portable.quantization import (
    LEAST_PACKED,
    Kind,
    Plan,
    Planner,
    Step,
    bias_codes,
    kernel_codes,
)

Op = schema.BuiltinOperator

# Each operation's kind, and the version of it that takes int8.
_IN_INT8 = {
    Op.CONV_2D: (Kind.WEIGHTED, 3),
    Op.DEPTHWISE_CONV_2D: (Kind.WEIGHTED, 3),
    Op.FULLY_CONNECTED: (Kind.WEIGHTED, 12),
    Op.MAX_POOL_2D: (Kind.MOVING, 2),
    Op.PAD: (Kind.MOVING, 2),
    Op.RESIZE_NEAREST_NEIGHBOR: (Kind.MOVING, 3),
    Op.ADD: (Kind.ELEMENTWISE, 2),
    Op.HARD_SWISH: (Kind.ELEMENTWISE, 1),
    Op.LEAKY_RELU: (Kind.ELEMENTWISE, 2),
}
_QUANTIZE, _DEQUANTIZE, _DEQUANTIZE_CHANNELS = (
    (Op.QUANTIZE, 2),
    (Op.DEQUANTIZE, 2),
    (Op.DEQUANTIZE, 5),
)


def quantizer(content: bytes, images: Iterable[np.ndarray]) -> Callable[[float], bytes]:
    def observe(tensors: list[int]) -> Iterator[list[np.ndarray]]:
        probe.main.outputs, probe.model.signatureDefs = tensors, None
        return map(Runner(probe.packed()), images)

    def quantized(float_share: float) -> bytes:
        graph = Graph(content)
        _Rewriter(graph, planner.plan(float_share)).rewrite(steps)
        return graph.finished()

    probe = Graph(content)
    steps = [_step(probe, operator) for operator in probe.main.operators]
    planner = Planner(steps, observe)
    return quantized


def _step(graph: Graph, operator: Any) -> Step:
    code = graph.code_of(operator)
    inputs = [int(index) for index in operator.inputs if graph.is_computed(index)]
    kind = _IN_INT8[code][0] if code in _IN_INT8 else Kind.OTHER
    if code in (Op.TOPK_V2, Op.NON_MAX_SUPPRESSION_V4):
        kind = Kind.CHOOSING
    elif inputs != list(operator.inputs[: 2 if code == Op.ADD else 1]):
        kind = Kind.OTHER
    return Step(kind, inputs, [int(index) for index in operator.outputs])


def _parameters(steps: Any, zero: int = 0, axis: int = 0) -> Any:
    return schema.QuantizationParametersT(
        scale=list(steps), zeroPoint=[zero] * len(steps), quantizedDimension=axis
    )


class _Rewriter:
    """A float tensor gets an int8 twin where one is needed, and each is made from the other."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan = graph, plan
        self.operators: list[Any] = []
        self.twins: dict[int, int] = {}
        self.only_int8: set[int] = set()  # float tensors that nothing computes so far

    def rewrite(self, steps: list[Step]) -> None:
        for place, operator in enumerate(self.graph.main.operators):
            operator.inputs = [int(index) for index in operator.inputs]
            if place in self.plan.steps:
                self._to_int8(operator, steps[place])
            else:
                self._keep_float(operator, steps[place])
            self.operators.append(operator)
        self.graph.main.operators = self.operators

    def _to_int8(self, operator: Any, step: Step) -> None:
        for place, index in enumerate(step.inputs):
            if index not in self.twins:
                self._convert(_QUANTIZE, index, self._new_twin(index))
            operator.inputs[place] = self.twins[index]
        if step.kind is Kind.WEIGHTED:
            kernel = operator.inputs[1] = self._kernel(operator)
            steps = self.graph.main.tensors[kernel].quantization.scale
            steps = np.array(steps, "float32") * np.float32(self.plan.scales[step.inputs[0]].step)
            if len(operator.inputs) > 2 and operator.inputs[2] != ABSENT:
                bias = bias_codes(self.graph.floats(operator.inputs[2]), steps)
                operator.inputs[2] = self.graph.constant(bias, _parameters(steps))
        operator.outputs = [self._new_twin(index) for index in step.outputs]
        self.only_int8.update(step.outputs)
        code = self.graph.code_of(operator)
        operator.opcodeIndex = self.graph.code_index(code, _IN_INT8[code][1])

    def _keep_float(self, operator: Any, step: Step) -> None:
        for index in step.inputs:
            if index in self.only_int8:
                self.only_int8.remove(index)
                self._convert(_DEQUANTIZE, self.twins[index], index)
        if step.kind is not Kind.WEIGHTED:
            return
        if (kernel := self.graph.floats(operator.inputs[1])).size >= LEAST_PACKED:
            unpacked = self.graph.tensor(kernel.shape, "float32")
            self._convert(_DEQUANTIZE_CHANNELS, self._kernel(operator), unpacked)
            operator.inputs[1] = unpacked

    def _kernel(self, operator: Any) -> int:
        """Layers that share a kernel share its twin too."""
        if (index := operator.inputs[1]) not in self.twins:
            axis = 3 if self.graph.code_of(operator) == Op.DEPTHWISE_CONV_2D else 0
            codes, steps = kernel_codes(self.graph.floats(index), axis, window=(1, 2))
            self.twins[index] = self.graph.constant(codes, _parameters(steps, axis=axis))
        return self.twins[index]

    def _new_twin(self, index: int) -> int:
        shape, scale = self.graph.main.tensors[index].shape, self.plan.scales[index]
        parameters = _parameters([scale.step], scale.zero - 128)
        self.twins[index] = self.graph.tensor(shape, "int8", parameters)
        return self.twins[index]

    def _convert(self, operation: tuple[int, int], source: int, target: int) -> None:
        code = self.graph.code_index(*operation)
        self.operators.append(schema.OperatorT(code, [source], [target]))
