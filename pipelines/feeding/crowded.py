"""Keeping the rows of truth few when some training images are far fuller than the rest.

Every batch is padded to the fullest image, and matching costs rows times anchors. So such an
image is shown several times, each time with the boxes of one part. The other parts are crowd
regions then, which count neither way. Every box is still learnt once in an epoch, at its own scale.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from kdet.evaluation.types import Truth, box_areas

MIN_ROWS = 100  # COCO's fullest image has 93 boxes
SPARE = 4  # times the boxes of an image at the upper quartile


def row_limit(truths: Sequence[Truth]) -> int:
    counts = [len(truth.labels) for truth in truths if len(truth.labels)] or [0]
    return max(MIN_ROWS, SPARE * int(np.percentile(counts, 75, method="lower")))


def pieces(truth: Truth, limit: int) -> Iterator[Truth]:
    """Truths of at most `limit` rows, in which each row of `truth` appears once."""
    if len(truth.labels) <= limit:
        yield truth
        return
    centres = truth.boxes[:, :2] + truth.boxes[:, 2:]
    order = np.argsort(centres[:, np.ptp(centres, axis=0).argmax()], kind="stable")
    halves = [truth.select(rows) for rows in np.array_split(order, 2)]
    for own, other in (halves, halves[::-1]):
        box = np.hstack([other.boxes[:, :2].min(axis=0), other.boxes[:, 2:].max(axis=0)])[None]
        region = Truth(box, other.labels[:1], np.ones(1, bool), np.zeros(1, bool), box_areas(box))
        for piece in pieces(own, limit - 1):
            yield Truth(*map(np.concatenate, zip(piece, region, strict=True)))
