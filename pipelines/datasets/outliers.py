"""Leaving odd images out of the statistics that set up a run. They are still trained on."""

from collections.abc import Iterable, Sequence

import numpy as np

from kdet.pipelines.datasets.records import Record

LEAST_IMAGES = 20  # among fewer, none can be called odd
FAR = 4  # times as many objects


def usual_maximum(values: np.ndarray) -> np.ndarray:
    """Along the first axis, the greatest of all but the top hundredth, and of all but one."""
    return np.percentile(values, 99 if len(values) >= LEAST_IMAGES else 100, 0, method="lower")


def without_overfull(records: Sequence[Record]) -> list[Record]:
    """Those that do not have far more objects than nearly all the others."""
    counts = np.array([len(record.truth.labels) for record in records])
    limit = FAR * usual_maximum(counts[counts > 0]) if counts.any() else 0
    return [record for record, count in zip(records, counts, strict=True) if count <= limit]


def bit_depth_of(records: Iterable[Record]) -> int | None:
    """The depth that holds nearly all the 16-bit images, if there are any."""
    depths = [record.bit_depth for record in records if record.bit_depth]
    return int(usual_maximum(np.array(depths))) if depths else None
