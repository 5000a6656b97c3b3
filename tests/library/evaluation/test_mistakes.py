"""Error analysis, against cases worked by hand and against pycocotools."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from kdet.evaluation import mistakes
from kdet.evaluation.mistakes import Curve, Outcome, analyse, judge
from kdet.evaluation.types import Detections, Truth, box_areas
from tests.helpers.support import random_boxes

pytestmark = pytest.mark.one_backend


def at(x, width=10):
    return [x, 0, x + width, 10]


def truth(*rows):
    """Rows of (box, label, flag)."""
    boxes, flags = np.reshape([r[0] for r in rows], (-1, 4)), np.array([r[2] for r in rows], str)
    labels = np.array([r[1] for r in rows], int)
    return Truth(boxes, labels, flags == "crowd", flags == "difficult", box_areas(boxes))


def detections(*rows):
    """Rows of (box, score, label)."""
    table = np.reshape([[*box, score, label] for box, score, label in rows], (-1, 6))
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int))


def test_each_outcome_by_hand():
    real = truth(
        (at(0), 0, ""), (at(100), 1, ""), (at(200, 90), 0, "crowd"), (at(300), 0, "difficult")
    )
    cases = [
        (at(0), 0.5, 0, Outcome.DUPLICATE, 0),  # the better box, but the lower score
        (at(0, 5), 0.9, 0, Outcome.CORRECT, 0),  # an IoU of exactly 0.5
        (at(100), 0.8, 0, Outcome.WRONG_CLASS, 1),
        (at(105), 0.8, 1, Outcome.POOR_BOX, 1),  # 1/3
        (at(109), 0.8, 1, Outcome.BACKGROUND, -1),  # 1/19
        (at(105), 0.8, 0, Outcome.BACKGROUND, -1),
        (at(210), 0.7, 0, Outcome.IGNORED, 2),
        (at(220), 0.7, 0, Outcome.IGNORED, 2),
        (at(200, 90), 0.7, 1, Outcome.BACKGROUND, -1),  # a crowd excuses only its own class
        (at(300), 0.6, 0, Outcome.IGNORED, 3),
    ]
    outcomes, targets = judge(real, detections(*(case[:3] for case in cases)))
    assert list(zip(outcomes, targets, strict=True)) == [case[3:] for case in cases]


def test_the_counts_are_at_the_best_threshold():
    truths = [
        truth(),
        truth((at(0), 0, ""), (at(100), 1, ""), (at(300), 0, "difficult")),
        truth((at(0), 1, ""), (at(100), 0, "")),
        truth((at(0), 2, "")),
    ]
    found = [
        detections((at(0), 0.4, 0), (at(50), 0.3, 0), (at(90), 0.3, 1)),
        detections((at(0), 0.9, 0), (at(100), 0.8, 2)),
        detections((at(0), 0.7, 1), (at(100), 0.2, 0)),
        detections(),
    ]
    analysis = analyse(truths, found, 4)
    # Down to 0.7, 2 of 3 are right, of 5 objects: F1 is 4/8. Down to 0.2, 3 of 7: 6/12, no better.
    expected = {"threshold": 0.7, "precision": 2 / 3, "recall": 2 / 5, "f1": 0.5}
    assert analysis.curve.best() == pytest.approx(expected)
    assert analysis.objects.tolist() == [2, 2, 1, 0]
    assert analysis.counts().tolist() == [
        [1, 0, 0, 0, 0, 1, 0],
        [1, 0, 0, 0, 0, 0, 0],  # its other object is not missed, but taken for class 2
        [0, 1, 0, 0, 0, 1, 0],
        [0, 0, 0, 0, 0, 0, 0],
    ]
    assert analysis.confusions().tolist() == [[1, 2, 1]]
    assert analysis.worst_images(9) == [1, 2, 3]


@pytest.mark.parametrize(
    ("scores", "hits", "threshold"),
    [
        ([0.9, 0.4567, 0.2], [1, 1, 0], 0.45),
        ([0.9, 0.4567, 0.4512], [1, 1, 0], 0.456),
        ([0.9, 0.5, 0.5, 0.5, 0.5], [1, 1, 0, 0, 0], 0.9),  # equal scores stay together
        ([0.9, 0.0052], [1, 1], 0.005),
        ([3.0, -1.5, -2.0], [1, 1, 0], -1.5),
        ([0.0, 0.0], [1, 1], 0.0),
    ],
)
def test_the_threshold_is_short_and_keeps_the_same_detections(scores, hits, threshold):
    assert Curve.of(np.array(scores), np.array(hits), 2).best()["threshold"] == threshold


@pytest.mark.parametrize("seed", range(3))
def test_matching_and_curves_equal_pycocotools(seed, monkeypatch):
    monkeypatch.setattr(mistakes, "_BLOCK", 16)
    rng = np.random.default_rng(seed)
    truths, found, objects, results = [], [], [], []
    for image in range(10):
        boxes, labels = random_boxes(rng, 20, extent=30.0).round(), rng.integers(0, 3, 20)
        flags = rng.choice(["", "crowd", "difficult"], 20, p=[0.8, 0.1, 0.1])
        truths.append(truth(*zip(boxes, labels, flags, strict=True)))
        rows = rng.integers(0, 20, 60)
        moved = boxes[rows] + np.tile(rng.integers(-2, 3, (60, 2)), 2)
        named = np.where(rng.random(60) < 0.8, labels[rows], rng.integers(0, 3, 60))
        found.append(Detections(moved, rng.random(60).round(2), named))

        def row(box, label, image=image):
            return {"image_id": image, "category_id": label, "bbox": [*box[:2], *box[2:] - box[:2]]}

        for box, label, flag in zip(boxes, labels, flags, strict=True):
            extra = {"iscrowd": flag == "crowd", "area": -1 if flag == "difficult" else 1}
            objects.append(row(box, label) | extra | {"id": len(objects) + 1})
        results += [row(box, k) | {"score": s} for box, s, k in zip(*found[-1], strict=True)]
    index = COCO()
    index.dataset = {
        "images": [{"id": n} for n in range(10)],
        "categories": [{"id": n} for n in range(3)],
        "annotations": objects,
    }
    index.createIndex()
    theirs = COCOeval(index, index.loadRes(results), "bbox")
    theirs.params.iouThrs = np.array([0.5])
    theirs.params.areaRng = theirs.params.areaRng[:1]
    theirs.evaluate(), theirs.accumulate()

    outcomes = np.concatenate([judge(*pair)[0] for pair in zip(truths, found, strict=True)])
    for image in filter(None, theirs.evalImgs):
        ours, ignored = outcomes[np.array(image["dtIds"], int) - 1], image["dtIgnore"][0]
        assert ((ours == Outcome.IGNORED) == ignored).all()
        assert ((ours == Outcome.CORRECT) == (image["dtMatches"][0] > 0) & ~ignored).all()
    for label, curve in enumerate(analyse(truths, found, 3).class_curves):
        assert curve.envelope() == pytest.approx(theirs.eval["precision"][0, :, label, 0, -1])
