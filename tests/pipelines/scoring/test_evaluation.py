"""Evaluating a model or saved results on a dataset."""

import json
import logging
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import kdet
from kdet.cli import main
from kdet.cli.console import print_metrics
from kdet.evaluation.types import Detections
from kdet.pipelines.datasets.dataset import image_key
from kdet.pipelines.inference.exports.served import ServedModel
from tests.helpers.datasets import CLASS_NAMES, WRITERS, scenes, write, write_coco, write_yolo

A, ELSEWHERE = [0, 0, 10, 10], [70, 70, 80, 80]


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
        report_threshold=None,
        max_detections=100,
        tile=None,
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
    if format != "TFRecord":
        (image := next(root.rglob("val.2.jpg"))).write_bytes(b"")
        for metrics in (kdet.evaluate(model, root), kdet.evaluate_results(saved, root)):
            assert (metrics["AP"], metrics["left_out"]) == (pytest.approx(1), [str(image)])


@pytest.fixture
def oracle(monkeypatch, caplog):
    """Makes a model that finds each image's first object at 0.9, and the others at 0.2."""
    caplog.set_level(logging.INFO, "kdet")
    monkeypatch.setattr("kdet.pipelines.scoring.evaluate.open_model", lambda model: model)

    def detect(model, paths, score, batch_size):
        model.shown = paths
        for real in (model.truths[path] for path in paths):
            scores = np.where(np.arange(len(real.labels)), 0.2, 0.9)
            yield Detections(real.boxes, scores, real.labels).select(scores > score)

    def make(dataset, seen=(), export=False, **settings):
        model = ServedModel.__new__(ServedModel) if export else SimpleNamespace(tile=None)
        vars(model).update(
            class_names=dataset.class_names,
            truths={r.path: r.truth for records in dataset.stated.values() for r in records},
            trained_on=" ".join(map(image_key, seen)),
            parents=(),
            search_size=0,
            score_threshold=0.05,
            report_threshold=None,
            nms_threshold=0.5,
            max_detections=100,
        )
        vars(model).update(settings)
        return model

    monkeypatch.setattr("kdet.pipelines.scoring.evaluate.detect", detect)
    return make


def paths(records):
    return [record.path for record in records]


@pytest.mark.parametrize("format", ["COCO", "YOLO"])
@pytest.mark.parametrize("stems", ["{}", "scene{}/rgb"])
def test_saved_results_are_scored_on_the_same_images(format, stems, tmp_path, oracle, caplog):
    images = scenes(count=20)["train"].values()
    content = {stems.format(n): (50 + n, *image[1:]) for n, image in enumerate(images)}
    root = WRITERS[format](tmp_path / "data", {"train": content})
    # Copies change the split, and only the images show them.
    pictures = sorted(root.rglob("*.jpg"))
    for source, copy in zip(pictures[:5], pictures[5:10], strict=True):
        shutil.copy(source, copy)
    dataset = kdet.load_dataset(root)
    model, val, whole = oracle(dataset), tmp_path / "val.json", tmp_path / "all.json"
    figures = kdet.evaluate(model, root, save_detections=val)
    assert (model.shown, figures["AP"]) == (paths(dataset.split("val")), pytest.approx(1))
    assert "--split all" in caplog.text
    whole_figures = kdet.evaluate(model, root, "all", save_detections=whole)

    assert kdet.evaluate_results(val, root) == kdet.evaluate_results(val, root, "val") == figures
    assert kdet.evaluate_results(val, root, "all")["AP"] < 0.5
    assert kdet.evaluate_results(whole, root) == whole_figures
    assert "Passing over" not in caplog.text
    assert kdet.evaluate_results(whole, root, "val") == figures
    assert "Passing over the results for" in caplog.text
    write(val, json.dumps([json.loads(val.read_text())[0] | {"image_id": 77}]))
    with pytest.raises(kdet.InputError, match="image_id 77"):
        kdet.evaluate_results(val, root, "val")


@pytest.mark.parametrize("name", ["val", "test"])
def test_a_lone_test_set_is_evaluated_whole_unless_trained_on(name, tmp_path, oracle, caplog):
    dataset = kdet.load_dataset(write_coco(tmp_path, {name: scenes(count=20)["train"]}))
    for seen, split, expected in (
        ([], None, "all"),
        ([], "val", "val"),
        (dataset.split("train"), "all", "all"),
        (dataset.split("train"), None, "val"),
    ):
        kdet.evaluate(model := oracle(dataset, seen), dataset, split)
        assert model.shown == paths(dataset.split(expected))
    assert "trained on 16 of these 20 images" in caplog.text
    assert f"since the model trained on this {name} set" in caplog.text


def test_a_run_on_the_split_by_names_repeats_its_figures(tmp_path, oracle):
    views = [f"scene{n}/{side}" for n in range(10) for side in ("left", "right")]
    content = {stem: (50 + n, 50, [(0, A)]) for n, stem in enumerate(views)}
    dataset = kdet.load_dataset(write_yolo(tmp_path / "data", {"train": content}))
    former = dataset.with_name_split()
    model = oracle(dataset, former.split("train"))
    figures = kdet.evaluate(model, dataset, save_detections=tmp_path / "r.json")
    assert model.shown == paths(former.split("val")) != paths(dataset.split("val"))
    assert kdet.evaluate_results(tmp_path / "r.json", dataset) == figures
    kdet.evaluate(model, dataset, "val")
    assert model.shown == paths(dataset.split("val"))


def test_ap_is_measured_from_the_low_threshold(tmp_path, oracle, caplog, capsys):
    dataset = kdet.load_dataset(write_coco(tmp_path, scenes()))
    assert "score" not in kdet.evaluate(oracle(dataset), dataset)
    for export, cut in ((False, 0.5), (True, 0.1), (True, 0.5)):
        assert "lowers AP" not in caplog.text
        figures = kdet.evaluate(oracle(dataset, export=export, report_threshold=cut), dataset)
        assert (figures["AP"], figures["score"]) == (pytest.approx(1), cut)
    assert "cuts at 0.5, which lowers AP from 1.000 to 0.500" in caplog.text
    print_metrics(figures)
    assert "score" not in capsys.readouterr().out
    kdet.evaluate(oracle(dataset, export=True, score_threshold=0.3), dataset)
    assert "nothing under a score of 0.3" in caplog.text


def test_a_cap_below_the_count_of_objects_is_named(tmp_path, oracle, caplog):
    content = {"a": (100, 100, [(0, A), (0, [2, 2, 12, 12]), (1, ELSEWHERE)])}
    dataset = kdet.load_dataset(write_coco(tmp_path, {"val": content}))
    kdet.evaluate(oracle(dataset, max_detections=3), dataset)
    kdet.evaluate(oracle(dataset, max_detections=2, tile=(40, 40)), dataset)
    assert "max_detections" not in caplog.text
    kdet.evaluate(oracle(dataset, max_detections=2), dataset)
    assert "An image has 3 objects, but the model's max_detections is 2" in caplog.text
    kdet.evaluate(oracle(dataset, max_detections=1, tile=(40, 40)), dataset)
    assert "A tile has 2 objects, but the model's max_detections is 1" in caplog.text


def test_iou_reaches_the_model_and_needs_one(monkeypatch):
    model, given = SimpleNamespace(nms_threshold=0.5), ["--data", "x", "--iou", "0.25", "--json"]
    monkeypatch.setattr(sys.modules["kdet.cli.evaluate"], "start_runtime", lambda path: path)
    monkeypatch.setattr("kdet.pipelines.inference.opening.open_model", lambda _: model)
    monkeypatch.setattr("kdet.pipelines.scoring.evaluate.evaluate", lambda model, *_: vars(model))
    result = CliRunner().invoke(main, ["eval", "m.keras", *given])
    assert json.loads(result.stdout) == {"nms_threshold": 0.25}
    result = CliRunner().invoke(main, ["eval", "--detections", "r.json", *given])
    assert "--iou needs MODEL" in result.stderr
