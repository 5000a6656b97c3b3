"""What kind of mistake each detection is, and the score threshold with the best F1."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from kdet.evaluation.types import Detections, Truth, box_areas, joined, overlaps, rows_by_label

MIN_IOU = 0.5
NEAR_IOU = 0.1  # from here to MIN_IOU, a box is a poor one and not background
RECALLS = np.linspace(0, 1, 101)  # COCO's
_BLOCK = 256  # detections compared at once, which bounds the memory that a dense image takes


class Outcome(IntEnum):
    CORRECT = 0
    WRONG_CLASS = 1
    POOR_BOX = 2
    DUPLICATE = 3
    BACKGROUND = 4
    MISSED = 5
    IGNORED = 6  # on a crowd or a difficult object


ERRORS = list(Outcome)[Outcome.WRONG_CLASS : Outcome.IGNORED]


class Findings(NamedTuple):
    """A row for each detection that is kept, and for each object that none accounts for."""

    boxes: np.ndarray  # [n, 4] xyxy
    scores: np.ndarray  # [n] NaN if missed
    labels: np.ndarray  # [n] the detected class, or that of the missed object
    true_labels: np.ndarray  # [n] the class of the object concerned, or -1
    outcomes: np.ndarray  # [n]
    images: np.ndarray  # [n]

    def select(self, rows: np.ndarray) -> "Findings":
        return Findings(*(field[rows] for field in self))

    @property
    def is_error(self) -> np.ndarray:
        return np.isin(self.outcomes, ERRORS)


class Curve(NamedTuple):
    """The figures of the detections down to each score, best first."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, hit: np.ndarray, objects: int) -> "Curve":
        found, kept = np.cumsum(hit), np.arange(1, len(hit) + 1)
        return cls(scores, found / kept, found / max(objects, 1), 2 * found / (kept + objects))

    def envelope(self) -> np.ndarray:
        """The best precision at each of RECALLS or beyond. Its mean is COCO's AP50."""
        best = np.maximum.accumulate(self.precision[::-1])[::-1]
        return np.append(best, 0.0)[np.searchsorted(self.recall, RECALLS)]

    def best(self) -> dict[str, float] | None:
        """The threshold with the best F1, and the figures there. `None` if nothing is correct."""
        if not self.f1.any():
            return None
        gaps = -np.diff(self.scores, append=-np.inf)
        row = np.argmax(self.f1 * (gaps > 0))  # a threshold cannot separate equal scores
        score = float(self.scores[row])
        # The shortest number that keeps the same detections, so that it can be typed as shown.
        rounded = (math.floor(score * 10**digits) / 10**digits for digits in range(2, 12))
        slack = min(gaps[row], abs(score) / 10)
        threshold = next((value for value in rounded if 0 <= score - value < slack), score)
        figures = {name: float(getattr(self, name)[row]) for name in self._fields[1:]}
        return {"threshold": threshold, **figures}


class Analysis(NamedTuple):
    objects: np.ndarray  # [classes] how many there are to find
    curve: Curve  # of all classes together
    class_curves: list[Curve]
    findings: Findings  # at the best threshold of `curve`; without one, of every detection

    def counts(self) -> np.ndarray:
        """[classes, outcomes], by the detected class, or by that of the missed object."""
        table = np.zeros((len(self.objects), len(Outcome)), int)
        np.add.at(table, (self.findings.labels, self.findings.outcomes), 1)
        return table

    def confusions(self) -> np.ndarray:
        """Rows of (true class, detected class, count), the most frequent first."""
        wrong = self.findings.select(self.findings.outcomes == Outcome.WRONG_CLASS)
        pairs = np.column_stack([wrong.true_labels, wrong.labels])
        pairs, counts = np.unique(pairs, axis=0, return_counts=True)
        return np.column_stack([pairs, counts])[np.argsort(-counts, kind="stable")]

    def worst_images(self, count: int) -> list[int]:
        errors = np.bincount(self.findings.images[self.findings.is_error])
        return [int(n) for n in np.argsort(-errors, kind="stable")[:count] if errors[n]]


def analyse(truths: Sequence[Truth], detections: Sequence[Detections], classes: int) -> Analysis:
    judged = [judge(*pair) for pair in zip(truths, detections, strict=True)]
    outcomes, targets = map(np.concatenate, zip(*judged, strict=True))
    (truth, owners), ((boxes, scores, labels), images) = joined(truths), joined(detections)
    scores = scores.astype(float)
    targets = np.where(targets < 0, -1, targets + np.searchsorted(owners, images))
    wanted = truth.ordinary
    objects = np.bincount(truth.labels[wanted], minlength=classes)

    ranked = np.argsort(-scores, kind="stable")
    ranked = ranked[outcomes[ranked] != Outcome.IGNORED]
    hit = outcomes == Outcome.CORRECT
    curve = Curve.of(scores[ranked], hit[ranked], int(objects.sum()))
    groups = rows_by_label(labels[ranked])
    by_class = (ranked[groups[label]] for label in range(classes))
    curves = [Curve.of(scores[r], hit[r], int(n)) for r, n in zip(by_class, objects, strict=True)]

    best = curve.best()
    kept = scores >= (best["threshold"] if best else -np.inf)
    true_labels = np.concatenate([truth.labels, [-1]])[targets]
    found = Findings(boxes, scores, labels, true_labels, outcomes, images).select(kept)
    rows = np.setdiff1d(np.flatnonzero(wanted), targets[kept])
    no_score, kind = np.full(len(rows), np.nan), np.full(len(rows), Outcome.MISSED)
    missed = truth.boxes[rows], no_score, truth.labels[rows], truth.labels[rows], kind, owners[rows]
    findings = Findings(*map(np.concatenate, zip(found, missed, strict=True)))
    return Analysis(objects, curve, curves, findings)


def judge(truth: Truth, found: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Each detection's outcome, and the row of `truth` that it concerns, or -1.

    Correct and ignored are as in COCO's matching at IoU 0.5. A detection's outcome does not
    depend on those with lower scores, so it holds at any threshold.
    """
    outcomes = np.full(len(found.scores), Outcome.BACKGROUND)
    targets = np.full(len(found.scores), -1)
    if not len(truth.labels):
        return outcomes, targets
    wanted, free = truth.ordinary, np.ones(len(truth.labels), bool)
    ranked = np.argsort(-found.scores, kind="stable")
    for start in range(0, len(ranked), _BLOCK):
        rows = ranked[start : start + _BLOCK]
        block = found.select(rows)
        shared, iou = overlaps(block.boxes, truth.boxes)
        same = block.labels[:, None] == truth.labels
        inside = shared / np.maximum(box_areas(block.boxes), 1e-12)[:, None]
        fit = same * np.where(truth.crowd, inside, iou)

        # These outcomes hold for the detections that the loop below matches to no object.
        iou[:, truth.crowd] = 0
        on, near = iou.max(axis=1) >= MIN_IOU, (same * iou).max(axis=1) >= NEAR_IOU
        nearest = np.where(on[:, None], iou, same * iou).argmax(axis=1)
        targets[rows] = np.where(on | near, nearest, -1)
        outcomes[rows] = np.select(
            [on & (truth.labels[nearest] == block.labels), on, near],
            [Outcome.DUPLICATE, Outcome.WRONG_CLASS, Outcome.POOR_BOX],
            Outcome.BACKGROUND,
        )

        appeal = (fit >= MIN_IOU) * (fit + wanted)  # any wanted object comes before an ignored one
        for n in np.flatnonzero(appeal.any(axis=1)):
            choices = appeal[n] * free
            best = len(choices) - 1 - choices[::-1].argmax()  # of equals, COCO takes the last
            if choices[best]:
                free[best], targets[rows[n]] = truth.crowd[best], best
                outcomes[rows[n]] = Outcome.CORRECT if wanted[best] else Outcome.IGNORED
    return outcomes, targets
