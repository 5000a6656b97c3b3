"""Proposals for a dataset's images, and how many of its objects they find."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
from tqdm import tqdm

from kdet.evaluation.types import overlaps
from kdet.pipelines.datasets.records import Record
from kdet.pipelines.images.selective_search import Searching, padded, search

log = logging.getLogger(__name__)


def searched(model: Searching, records: Sequence[Record], split: str) -> np.ndarray | None:
    """[records, P, 4] by selective search, or `None` for a model that needs none."""
    if not model.search_size:
        return None
    found = search(model, [record.path for record in records])
    return padded(collected(found, records, f"Selective search on {split}"), model.max_proposals)


def collected(
    found: Iterable[np.ndarray], records: Sequence[Record], title: str
) -> list[np.ndarray]:
    """Wait for each record's proposals, and report their recall."""
    proposals = list(tqdm(found, title, len(records), leave=False, unit="image", disable=None))
    count = np.mean([len(boxes) for boxes in proposals])
    share = recall(records, proposals)
    log.info("%s: %.0f proposals per image, recall %.3f at IoU 0.5", title, count, share)
    return proposals


def recall(records: Sequence[Record], proposals: Sequence[np.ndarray]) -> float:
    best = [
        overlaps(truth.boxes[truth.ordinary], boxes)[1].max(axis=1, initial=0)
        for truth, boxes in zip((record.truth for record in records), proposals, strict=True)
    ]
    found = np.concatenate(best) >= 0.5
    return found.sum() / max(len(found), 1)
