"""Probabilities over a WordTree (Redmon and Farhadi, 2017).

A tree is each node's parent, -1 at the top. Parents come before their children, and siblings
share one softmax.
"""

from collections.abc import Sequence

import numpy as np
from keras import ops

from kdet.ops.types import Tensor


def log_probabilities(logits: Tensor, parents: Sequence[int]) -> Tensor:
    """ln P(node) [..., K]: the sum, along the node's path, of ln P(node | parent)."""
    return _along_paths(_among_siblings(logits, parents)[0], parents)


def descend(logits: Tensor, parents: Sequence[int], threshold: float) -> Tensor:
    """Follow the likeliest child while P(node) stays above `threshold`, and return the last node.

    The likeliest top-level node passes whatever its probability.
    """
    conditional, below_best = _among_siblings(logits, parents)
    likely = _along_paths(conditional, parents) > float(np.log(threshold))
    passed = (_along_paths(below_best, parents) >= 0) & (likely | (np.array(parents) < 0))
    return ops.max(ops.where(passed, np.arange(len(parents), dtype="int32"), 0), axis=-1)


def _among_siblings(logits: Tensor, parents: Sequence[int]) -> tuple[Tensor, Tensor]:
    """ln P(node | parent), and each logit less the greatest among its siblings."""
    distinct, groups = np.unique(parents, return_inverse=True)
    groups, count = groups.astype("int32"), len(distinct)
    nodes_first = ops.moveaxis(logits, -1, 0)
    best = ops.stop_gradient(ops.segment_max(nodes_first, groups, count))
    shifted = nodes_first - ops.take(best, groups, axis=0)
    log_total = ops.log(ops.segment_sum(ops.exp(shifted), groups, count))
    conditional = shifted - ops.take(log_total, groups, axis=0)
    return ops.moveaxis(conditional, 0, -1), ops.moveaxis(shifted, 0, -1)


def _along_paths(values: Tensor, parents: Sequence[int]) -> Tensor:
    """Each node's value plus its ancestors'. Every round doubles the length that is summed."""
    above = np.array(parents, "int32")
    while (above >= 0).any():
        values += ops.take(values, above.clip(0), axis=-1) * (above >= 0).astype("float32")
        above = np.where(above >= 0, above[above], -1)
    return values
