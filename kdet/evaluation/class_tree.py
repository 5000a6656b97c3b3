"""Scoring a model whose classes form a tree against a dataset with plain classes."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from kdet.evaluation.types import Detections, Truth, joined
from kdet.ops.nms import suppress

IMAGES_AT_ONCE = 256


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
    chunks = (renamed[n : n + IMAGES_AT_ONCE] for n in range(0, len(renamed), IMAGES_AT_ONCE))
    return [found for chunk in chunks for found in _suppressed(chunk, nms_threshold)]


def _suppressed(images: Sequence[Detections], nms_threshold: float) -> list[Detections]:
    """Apply NMS to each image's detections, which must be sorted best first."""
    counts = np.array([len(found.labels) for found in images])
    valid = np.arange(max(counts.max(), 1)) < counts[:, None]
    boxes, labels = np.zeros((*valid.shape, 4), "float32"), np.zeros(valid.shape, "int32")
    boxes[valid], _, labels[valid] = joined(images)[0]
    boxes, labels, valid = map(ops.convert_to_tensor, (boxes, labels, valid))
    kept = ops.convert_to_numpy(suppress(boxes, labels, valid, nms_threshold, valid.shape[1]))
    return [found.select(rows[rows >= 0]) for found, rows in zip(images, kept, strict=True)]
