"""Average precision and suppression, against independent implementations."""

import json
import re
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import kdet
from kdet.cli import main
from kdet.evaluation.callback import deciding_score
from kdet.evaluation.class_tree import lifted
from kdet.evaluation.coco import FIGURES
from kdet.evaluation.metrics import METRICS
from kdet.evaluation.types import Detections, Truth, box_areas
from kdet.pipelines.images.tiles import Tile, merged
from tests.helpers.datasets import write
from tests.helpers.support import iou, random_boxes

pytestmark = pytest.mark.one_backend

A, B, ELSEWHERE = [0, 0, 10, 10], [20, 20, 60, 60], [70, 70, 80, 80]


def truth(boxes, labels=0, crowd=False, difficult=False):
    boxes = np.array(boxes, float).reshape(-1, 4)
    columns = (np.broadcast_to(value, len(boxes)) for value in (labels, crowd, difficult))
    return Truth(boxes, *columns, box_areas(boxes))


def ranked(*boxes):
    count = len(boxes)
    return Detections(
        np.reshape(boxes, (-1, 4)), np.linspace(0.9, 0.1, count), np.zeros(count, int)
    )


def random_images(seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        count = rng.integers(0, 8)
        real = truth(random_boxes(rng, count, extent=300.0), rng.integers(0, 3, count))
        boxes = np.concatenate([real.boxes, real.boxes, random_boxes(rng, 3, extent=300.0)])
        boxes[:, 2:] += rng.uniform(0, 25, (len(boxes), 2))
        labels = np.concatenate([real.labels, real.labels, rng.integers(0, 3, 3)])
        yield real, Detections(boxes, rng.random(len(boxes)), labels), rng.random(count) < 0.2


def test_the_published_coco_figures(real_data):
    folder = real_data / "cocoeval"
    report = (folder / "val2014_fake_eval_res.txt").read_text().split("type=bbox")[1]
    published = [float(value) for value in re.findall(r"\] = ([\d.]+)", report)[:12]]
    results = folder / "instances_val2014_fakebbox100_results.json"
    for data in (folder, folder / "instances_val2014_100.json"):
        arguments = ["eval", "--detections", str(results), "--data", str(data), "--json"]
        metrics = json.loads(CliRunner().invoke(main, arguments).stdout)
        assert [round(metrics[name], 3) for name in FIGURES] == published


@pytest.mark.parametrize("seed", range(3))
def test_coco_matches_pycocotools(seed, tmp_path):
    annotations, results = [], []
    for image, (real, found, crowd) in enumerate(random_images(seed)):

        def row(box, label, image=image):
            return {
                "image_id": image,
                "category_id": int(label),
                "bbox": [*box[:2], *box[2:] - box[:2]],
            }

        for box, label, area, flag in zip(real.boxes, real.labels, real.areas, crowd, strict=True):
            extra = {"id": len(annotations) + 1, "area": area / 2, "iscrowd": int(flag)}
            annotations.append(row(box, label) | extra)
        results += [
            row(box, label) | {"score": round(s, 1)} for box, s, label in zip(*found, strict=True)
        ]
    document = {
        "images": [{"id": image, "height": 400, "width": 400} for image in reversed(range(12))],
        "categories": [{"id": label, "name": str(label)} for label in range(4)],
        "annotations": annotations,
    }
    write(tmp_path / "truth.json", json.dumps(document))
    write(tmp_path / "results.json", json.dumps(results))
    index = COCO(tmp_path / "truth.json")
    theirs = COCOeval(index, index.loadRes(results), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    ours = kdet.evaluate_results(tmp_path / "results.json", tmp_path / "truth.json")
    assert [-1 if ours[n] is None else ours[n] for n in FIGURES] == pytest.approx(theirs.stats)
    assert ours["per_class"]["1"]["AP"] == pytest.approx(
        theirs.eval["precision"][:, :, 1, 0, 2].mean()
    )
    assert ours["per_class"]["3"]["AP"] is None


def devkit_curve(truths, detections, label):
    """Recall and precision by the VOC devkit's procedure, one detection at a time."""
    rows = [
        (s, n, b)
        for n, d in enumerate(detections)
        for b, s, k in zip(*d, strict=True)
        if k == label
    ]
    truths = [real.select(real.labels == label) for real in truths]
    claimed, outcomes = set(), []
    for _, image, box in sorted(rows, key=lambda row: -row[0]):
        overlaps = [iou(box, other) for other in truths[image].boxes]
        if max(overlaps, default=0) < 0.5:
            outcomes.append(0)
        elif not truths[image].difficult[best := np.argmax(overlaps)]:
            outcomes.append((image, best) not in claimed)
            claimed.add((image, best))
    found = np.cumsum(outcomes)
    return found / sum((~t.difficult).sum() for t in truths), found / (np.arange(len(found)) + 1)


@pytest.mark.parametrize("seed", range(5))
def test_voc_matches_the_devkits_procedure(seed):
    images = list(random_images(seed))
    truths = [real._replace(difficult=flags) for real, _, flags in images]
    detections = [found for _, found, _ in images]
    voc, voc07 = (METRICS[name](truths, detections, "abc") for name in ("voc", "voc07"))
    for label, name in enumerate("abc"):
        recall, precision = devkit_curve(truths, detections, label)
        area = sum(step * precision[n:].max() for n, step in enumerate(np.diff(recall, prepend=0)))
        points = [precision[recall >= level / 10].max(initial=0) for level in range(11)]
        assert voc["per_class"][name]["AP"] == pytest.approx(area)
        assert voc07["per_class"][name]["AP"] == pytest.approx(np.mean(points))


@pytest.mark.parametrize(
    ("metric", "ap"), [("voc07", 0.84848), ("voc", 0.83333), ("coco", 0.83498)]
)
def test_true_false_true(metric, ap):
    figures = METRICS[metric]([truth([A, B])], [ranked(A, ELSEWHERE, B)], ["a"])
    assert figures["AP50"] == pytest.approx(ap, abs=1e-5)


@pytest.mark.parametrize("metric", METRICS)
def test_crowd_and_difficult_boxes_count_neither_way(metric):
    def ap(real, *boxes):
        return METRICS[metric]([real], [ranked(*boxes)], ["a"])["AP"]

    crowd, difficult = truth([A, B], crowd=[False, True]), truth([A, B], difficult=[False, True])
    inside = [25, 25, 35, 35]
    assert ap(crowd, inside, inside, A) == pytest.approx(1)
    assert ap(difficult, A) == ap(difficult, B, A) == pytest.approx(1)
    assert ap(difficult, inside, A) == pytest.approx(0.5)
    assert ap(difficult) == 0
    assert ap(truth([]), A) is None


@pytest.mark.parametrize("count", [0, 1, 60])
def test_suppression_is_greedy_within_each_class(count):
    rng = np.random.default_rng(count)
    scores, labels = rng.random(count, "float32").round(1), rng.integers(0, 3, count, "int32")
    found = Detections(random_boxes(rng, count, extent=40.0), scores, labels)
    kept = []
    for row in sorted(range(count), key=lambda row: -found.scores[row]):
        rivals = (found.boxes[n] for n in kept if found.labels[n] == found.labels[row])
        if all(iou(box, found.boxes[row]) <= 0.3 for box in rivals):
            kept.append(row)
    assert len(kept) < 60
    expected = found.boxes[kept].tolist()
    assert merged([(Tile((0, 0), (0, 0, 99, 99)), found)], (99, 99), 0.3).boxes.tolist() == expected
    in_order = found.select(np.argsort(-found.scores, kind="stable"))
    truth = SimpleNamespace(labels=np.arange(3))
    whole, none = lifted([in_order, in_order.select(slice(0))], [truth], [-1] * 3, 0.3)
    assert (whole.boxes.tolist(), len(none.boxes)) == (expected, 0)


def pycocotools_figures(truths, detections, cap):
    def rows(images, extras):
        table = [
            {"image_id": image, "category_id": int(one.labels[n]), **extras(one, n)}
            | {"bbox": [*box[:2], *box[2:] - box[:2]]}
            for image, one in enumerate(images)
            for n, box in enumerate(one.boxes)
        ]
        return [row | {"id": n + 1} for n, row in enumerate(table)]

    def flags(real, n):
        return {"area": -1 if real.difficult[n] else real.areas[n], "iscrowd": int(real.crowd[n])}

    index = COCO()
    index.dataset = {
        "images": [{"id": n} for n in range(len(truths))],
        "categories": [{"id": label} for label in range(3)],
        "annotations": rows(truths, flags),
    }
    index.createIndex()
    results = index.loadRes(rows(detections, lambda found, n: {"score": found.scores[n]}))
    theirs = COCOeval(index, results, "bbox")
    theirs.params.maxDets = [1, 10, cap]
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    return theirs.stats, theirs.eval["precision"][..., 0, 2]


@pytest.mark.parametrize("seed", range(2))
def test_a_full_image_leaves_cocos_figures_and_adds_the_uncapped_ones(seed):
    rng = np.random.default_rng(seed)
    truths, detections, crowds = map(list, zip(*random_images(seed), strict=True))
    truths = [real._replace(crowd=crowd) for real, crowd in zip(truths, crowds, strict=True)]
    corners = rng.integers(0, 60, (130, 2))  # whole numbers, for ties in IoU
    boxes = np.hstack([corners, corners + rng.integers(20, 24, (130, 2))])
    truths.append(truth(boxes, 0, np.arange(130) < 2, np.arange(130) > 120))
    near = np.vstack([boxes, boxes[:40]]) + rng.integers(-2, 3, (170, 4))
    detections.append(Detections(near.astype(float), rng.random(170).round(1), np.zeros(170, int)))

    ours = METRICS["coco"](truths, detections, "abc")
    stats, capped = pycocotools_figures(truths, detections, 100)
    assert [-1 if ours[n] is None else ours[n] for n in FIGURES] == pytest.approx(stats)
    assert ours["per_class"]["a"]["AP"] == pytest.approx(capped[..., 0].mean())
    _, uncapped = pycocotools_figures(truths, detections, 1000)
    assert [ours["AP_all"], ours["AP50_all"]] == pytest.approx(
        [uncapped.mean(), uncapped[0].mean()]
    )
    assert ours["AP_all"] > ours["AP"]
    assert "AP_all" not in METRICS["coco"](truths[:-1], detections[:-1], "abc")


def grid(count):
    corners = np.stack(np.divmod(np.arange(count), 100), axis=1) * 10.0
    return np.hstack([corners, corners + 8])


@pytest.mark.parametrize(("metric", "name"), [("coco", "AP_all"), ("voc", "AP")])
def test_a_full_image_needs_no_table_of_all_overlaps(metric, name):
    boxes = grid(2000)
    tracemalloc.start()
    try:
        figures = METRICS[metric]([truth(boxes)], [ranked(*boxes)], ["a"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert figures[name] == pytest.approx(1)
    assert peak < 2000 * 2000 * 4


def test_the_callback_logs_both_figures_and_names_a_low_cap(caplog):
    boxes, labels = grid(200)[None], np.zeros((1, 200), int)
    found = {"boxes": boxes[:, :150], "scores": np.ones((1, 150)), "labels": labels[:, :150]}
    limits = {"parents": (), "nms_threshold": 0.5, "max_detections": 150}
    model = SimpleNamespace(class_names=["a"], predict_on_batch=lambda _: found, **limits)
    batch = np.zeros((1, 64, 64, 3), "uint8"), {"boxes": boxes, "labels": labels}
    callback, logs = kdet.MeanAveragePrecision(batch), {}
    callback.set_model(model), callback.set_params({"epochs": 2})
    callback.on_epoch_end(0, logs), callback.on_epoch_end(1, logs)
    assert (logs["val_AP"], logs["val_AP_all"]) == pytest.approx((51 / 101, 76 / 101))
    assert deciding_score(logs) == logs["val_AP_all"]
    assert deciding_score({"val_AP": 0.25}) == 0.25
    assert caplog.text.count("has 200 objects, but the model's max_detections is 150") == 1
