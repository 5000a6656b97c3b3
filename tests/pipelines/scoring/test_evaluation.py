import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import kdet
from kdet.cli import main
from kdet.evaluation.class_tree import lifted
from kdet.evaluation.coco import FIGURES
from kdet.evaluation.metrics import METRICS
from kdet.evaluation.types import Detections, Truth, box_areas
from kdet.pipelines.images.tiles import Tile
from kdet.pipelines.inference.postprocess import merged
from tests.helpers.datasets import CLASS_NAMES, WRITERS, scenes, write, write_coco
from tests.helpers.support import iou, random_boxes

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


def test_results_use_the_splits_own_ids(tmp_path):
    root = write_coco(tmp_path / "data", scenes())
    perfect = json.loads((root / "annotations/instances_val2017.json").read_text())["annotations"]
    write(tmp_path / "r.json", json.dumps([row | {"score": 1} for row in perfect]))
    assert kdet.evaluate_results(tmp_path / "r.json", root)["AP"] == pytest.approx(1)
    write(tmp_path / "r.json", json.dumps([perfect[0] | {"score": 1, "image_id": 77}]))
    with pytest.raises(kdet.InputError, match=r"r\.json: image_id 77"):
        kdet.evaluate_results(tmp_path / "r.json", root)


@pytest.mark.parametrize("format", WRITERS)
def test_perfect_boxes_score_1_and_are_saved_with_the_datasets_ids(format, tmp_path, monkeypatch):
    root, content = WRITERS[format](tmp_path / "data", scenes()), scenes()["val"]
    names = ["fox", *reversed(CLASS_NAMES)]
    model = SimpleNamespace(
        class_names=names,
        trained_on="",
        parents=(),
        search_size=0,
        score_threshold=0,
        nms_threshold=0.5,
    )

    def detect(model, paths, score, batch_size):
        for objects in (content[path.stem][2] for path in paths):
            labels = np.array([0, *(3 - label for label, _ in objects)])
            boxes = np.array([A, *(box for _, box in objects)], float)
            yield Detections(boxes, np.ones(len(labels)), labels)

    monkeypatch.setattr("kdet.pipelines.scoring.evaluate.open_model", lambda _: model)
    monkeypatch.setattr("kdet.pipelines.scoring.evaluate.detect", detect)
    saved = tmp_path / "results.json"
    assert kdet.evaluate(model, root, save_detections=saved)["AP"] == pytest.approx(1)
    assert kdet.evaluate_results(saved, root)["AP"] == pytest.approx(1)
    with pytest.raises(kdet.InputError, match="already exists"):
        kdet.evaluate(model, root, save_detections=saved)
    if format == "COCO":
        items = json.loads((root / "annotations/instances_val2017.json").read_text())["annotations"]
        ids = [
            [(r["image_id"], r["category_id"]) for r in rows]
            for rows in (items, json.loads(saved.read_text()))
        ]
        assert ids[0] == ids[1]
    elif format != "TFRecord":
        (image := next(root.rglob("val.2.jpg"))).write_bytes(b"")
        for metrics in (kdet.evaluate(model, root), kdet.evaluate_results(saved, root)):
            assert (metrics["AP"], metrics["left_out"]) == (pytest.approx(1), [str(image)])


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
