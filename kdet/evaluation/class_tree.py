"""Scoring a model whose classes form a tree against a dataset with plain classes."""

from collections.abc import Sequence

import numpy as np

from kdet.evaluation.suppression import suppressed
from kdet.evaluation.types import Detections, Truth


def lifted(
    detections: Sequence[Detections],
    truths: Sequence[Truth],
    parents: Sequence[int],
    nms_threshold: float,
) -> Sequence[Detections]:
    """In a class tree, count each detection as its nearest class that the truth uses.

    A terrier is a right answer on a dataset that labels only dogs. Boxes that thereby become
    duplicates are suppressed.
    """
    if not parents:
        return detections
    used = set(np.concatenate([truth.labels for truth in truths]).tolist())
    table = np.arange(len(parents))
    for node, parent in enumerate(parents):
        if node not in used and parent >= 0 and table[parent] in used:
            table[node] = table[parent]
    renamed = [found._replace(labels=table[found.labels]) for found in detections]
    return [suppressed(found, nms_threshold) for found in renamed]
