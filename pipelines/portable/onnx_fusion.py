"""Forms of a graph in which a runtime can fuse more operators with its convolutions."""

import numpy as np
from onnx import NodeProto, helper

from kdet.pipelines.portable.onnx_graph import Graph

ANY_BATCH = 10007  # a prime that no other axis has as its length


def simplify_reshapes(graph: Graph) -> None:
    """Drop those that change nothing, and let the others copy the batch axis.

    After an axis of -1, a runtime cannot tell that the two maps of a sum have the same shape.
    """
    shapes = graph.shapes(ANY_BATCH)
    sources: dict[str, str] = {}
    for node in graph.nodes:
        node.input[:] = [sources.get(name, name) for name in node.input]
        if node.op_type != "Reshape" or graph.is_computed(node.input[1]):
            continue
        before, after = shapes.get(node.input[0]), shapes.get(node.output[0])
        if before and before == after:
            sources[node.output[0]] = node.input[0]
        elif before and after and before[0] == after[0] == ANY_BATCH:
            node.input[1] = graph.constant(np.array([0, *after[1:]], "int64"))


def fuse_hard_activations(graph: Graph) -> None:
    """clip(x + 3, 0, 6) / 6 becomes HardSigmoid, and x times that becomes HardSwish."""
    makers = {name: node for node in graph.nodes for name in node.output}

    def operand(node: NodeProto | None, operator: str, *numbers: float) -> str:
        """The one computed input, if the node is that operator and its others are `numbers`."""
        if node is None or node.op_type != operator:
            return ""
        computed = [name for name in node.input if graph.is_computed(name)]
        given = [graph.value(name) for name in node.input if name and name not in computed]
        if len(computed) != 1 or [value.size for value in given] != [1] * len(numbers):
            return ""
        return computed[0] if np.allclose([value.item() for value in given], numbers) else ""

    def before_clipping(name: str) -> str:
        return operand(makers.get(operand(makers.get(name), "Clip", 0, 6)), "Add", 3)

    for node in graph.nodes:
        if x := before_clipping(operand(node, "Mul", 1 / 6)):
            node.CopyFrom(helper.make_node("HardSigmoid", [x], node.output[:], alpha=1 / 6))
        elif node.op_type == "Mul":
            for x, factor in (node.input[:], node.input[::-1]):
                if operand(makers.get(factor), "HardSigmoid") == x:
                    node.CopyFrom(helper.make_node("HardSwish", [x], node.output[:]))
