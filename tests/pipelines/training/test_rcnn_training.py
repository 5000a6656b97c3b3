"""Selective search, and the recipes with several stages."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.svm import LinearSVC

import kdet
from kdet.detectors.catalog import MODELS
from kdet.evaluation.types import Truth, overlaps
from kdet.pipelines.images import selective_search
from kdet.pipelines.training import linear_heads
from kdet.pipelines.training.loop.fitting import Fitting
from tests.helpers.commands import refusal, run
from tests.helpers.datasets import write_blocks
from tests.helpers.support import backbone_file, random_boxes, tiny_backbone

pytestmark = pytest.mark.xdist_group("rcnn training")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_blocks(
        tmp_path_factory.mktemp("data"), {"train": 32, "val": 9}, 5, 70, mottled=True
    )


def tiny(name, **options):
    options = {"search_size": 64, "max_proposals": 40, **options}
    return kdet.build(name, ["cat", "dog"], "small", tiny_backbone(), image_size=64, **options)


def train(name, data, folder, monkeypatch, *arguments, **options):
    """Through the command, on a tiny backbone."""
    preset = MODELS[name]["small"]
    preset = replace(preset, learning_rate=4e-3, options=preset.options | options)
    monkeypatch.setitem(MODELS[name], "small", preset)
    weights = backbone_file(folder)
    settings = ["--preset", "small", "--weights", weights, "--image-size", 64, "--data", data]
    run("train", "--model", name, *settings, "--out", folder / "run", *arguments)
    return json.loads((folder / "run/metrics.json").read_text())


def test_proposals_find_the_objects_in_their_own_pixels(data):
    records = kdet.load_dataset(data).split("val")
    found = kdet.propose(tiny("fast-rcnn", max_proposals=500), [record.path for record in records])
    assert found.shape == (9, 500, 4)
    for record, boxes in zip(records, found, strict=True):
        assert overlaps(record.truth.boxes, boxes)[1].max() > 0.85
        assert boxes.max(axis=0)[2:] == pytest.approx(record.size[::-1])


def test_proposals_repeat_and_are_cached_by_content_and_settings(data, tmp_path, monkeypatch):
    searches, real = [], selective_search._selective_search
    monkeypatch.setattr(
        selective_search, "_selective_search", lambda *a: searches.append(1) or real(*a)
    )
    monkeypatch.setenv("KDET_CACHE", str(tmp_path / "cache"))
    model, picture = tiny("fast-rcnn"), data / "images/val/val00.jpg"
    first = kdet.propose(model, picture)
    assert_array_equal(kdet.propose(model, shutil.copy(picture, tmp_path / "a.jpg")), first)
    assert len(searches) == 1
    kdet.propose(model, shutil.copy(data / "images/val/val01.jpg", tmp_path / "a.jpg"))
    kdet.propose(tiny("fast-rcnn", search_size=48), picture)
    assert len(searches) == 3
    for file in tmp_path.glob("cache/**/*.npy"):
        file.write_bytes(file.read_bytes()[:90])
    assert_array_equal(kdet.propose(model, picture), first)
    assert len(searches) == 4


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (64, 64)])
def test_a_blank_picture_of_any_shape_is_its_own_proposal(shape):
    found = kdet.propose(tiny("fast-rcnn"), np.zeros((*shape, 3), "uint8"))
    assert_allclose(found[0, 0], [0, 0, *shape[::-1]])


def test_mining_gives_the_svm_of_all_negatives(tmp_path, monkeypatch):
    monkeypatch.setattr(linear_heads, "REFIT_AFTER", 300)
    rng, rows = np.random.default_rng(0), linear_heads.Rows(tmp_path / "rows")
    images, kept = [], []
    for _ in range(60):
        regions = random_boxes(rng, 80)
        flags = np.zeros(2, bool)
        images.append((Truth(regions[:2], np.int32([0, 1]), flags, flags, np.ones(2)), regions))
        near = overlaps(regions[:2], regions)[1]
        features = np.float16(rng.normal(size=(80, 6)) + 5 * near.T @ np.eye(2, 6)).astype(
            "float32"
        )
        rows.append(features)
        kept.append((features[1], features[near[1] < 0.3]))
    kernel, bias = linear_heads.fit_svms(rows, images, classes=3)

    positives, negatives = np.stack([p for p, _ in kept]), np.concatenate([n for _, n in kept])
    x = np.concatenate([positives, negatives])
    whole = LinearSVC(
        C=0.001, loss="hinge", class_weight={True: 2}, intercept_scaling=10, max_iter=10**5
    )
    whole.fit(x * rows.scale, np.arange(len(x)) < len(positives))
    assert_allclose(x @ kernel[:, 1] + bias[1], whole.decision_function(x * rows.scale), atol=0.15)
    assert np.linalg.norm(rows.read(slice(None)), axis=1).mean() == pytest.approx(20)
    assert (kernel[:, 2].any(), bias[2]) == (False, -1)  # a class without objects never fires


def test_regressors_equal_the_papers_whitened_ridge(tmp_path):
    rng, rows = np.random.default_rng(0), linear_heads.Rows(tmp_path / "rows")
    rows.append(features := np.float16(rng.normal(1, 1, (200, 9))).astype("float32"))
    labels, deltas = np.arange(200) % 2, features[:, :4] @ rng.normal(size=(4, 4))
    kernel, bias = linear_heads.fit_regressors(rows, labels, deltas, classes=2)
    x, t = features[1::2] * rows.scale, deltas[1::2]
    x, whiten = x - x.mean(axis=0), np.linalg.inv(np.linalg.cholesky(np.cov(t.T))).T
    solved = np.linalg.solve(x.T @ x + 1000 * np.eye(9), x.T @ (t - t.mean(axis=0)) @ whiten)
    expected = x @ solved @ np.linalg.inv(whiten) + t.mean(axis=0)
    assert_allclose((features[1::2] @ kernel + bias)[:, 8:], expected, atol=1e-4)


@pytest.mark.slow
def test_rcnn_trains_in_three_stages_and_exports_with_proposals(data, tmp_path, monkeypatch):
    monkeypatch.setattr(linear_heads, "RIDGE", 10.0)  # the paper's suits a hundred times the rows
    light = {"search_size": 64, "max_proposals": 40, "crop_size": 32}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(
            "kdet.pipelines.training.stages.fit_linear_heads", lambda *_, **__: sys.exit(143)
        )
        train("rcnn", data, tmp_path, monkeypatch, "--epochs", 30, **light)
    assert kdet.train(out=tmp_path / "run", resume=True).metrics["AP50"] > 0.9
    assert not list((tmp_path / "run").glob(".*"))  # the features are gone
    model = kdet.load_model(tmp_path / "run")
    assert model.network.get_layer("fitted").is_set.numpy() == 1
    assert all(model.network.get_layer(name).kernel.numpy().any() for name in ("svm", "box_deltas"))

    records = kdet.load_dataset(data).split("val")
    paths = [record.path for record in records]
    loaded = tf.saved_model.load(
        kdet.export(model, tmp_path / "export", score=model.score_threshold)
    )
    serve, files = (
        loaded.signatures["serving_default"],
        tf.constant([p.read_bytes() for p in paths]),
    )
    served = serve(image_bytes=files, proposals=kdet.propose(model, paths))
    for n, expected in enumerate(kdet.predict(model, paths, score=model.score_threshold)):
        assert_allclose(served["boxes"][n, : served["count"][n]], expected.boxes, atol=0.01)
        assert len(expected.boxes)
    regressed, layer = (
        kdet.evaluate(model, data, "train")["AP"],
        model.network.get_layer("box_deltas"),
    )
    layer.set_weights([0 * weight for weight in layer.get_weights()])
    assert regressed > kdet.evaluate(model, data, "train")["AP"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="at most 40 proposals"):
        serve(image_bytes=files, proposals=np.ones((9, 41, 4), "float32"))


@pytest.mark.slow
def test_alternating_training_freezes_and_shares_the_right_layers(data, tmp_path, monkeypatch):
    def parts(model):
        return {
            name: np.concatenate([w.ravel() for w in model.network.get_layer(name).get_weights()])
            for name in ("trunk", "rpn", "head", "class_logits")
        }

    steps, real = [], Fitting.fit

    def watched(self, model, training, **rest):
        before = parts(model)
        real(self, model, training, **rest)
        steps.append((before, parts(model), training.proposals is not None))

    def same(a, b):
        return {name for name in a if np.allclose(a[name], b[name], rtol=0, atol=1e-6)}

    monkeypatch.setattr(Fitting, "fit", watched)
    metrics = train("faster-rcnn", data, tmp_path, monkeypatch, "--alternating", "--epochs", 30)
    before, after, given_proposals = zip(*steps, strict=True)
    head = {"head", "class_logits"}
    assert list(map(same, before, after)) == [head, {"rpn"}, {"trunk", *head}, {"trunk", "rpn"}]
    assert [
        len(same(*pair)) for pair in zip(before[1:], (before[0], *after[1:3]), strict=True)
    ] == [4] * 3
    assert given_proposals == (False, True, False, False)
    assert metrics["AP50"] > 0.8
    saved = kdet.load_model(tmp_path / "run")
    assert all(layer.trainable for layer in saved.network.layers)
    assert len(list(tmp_path.glob("run/history*.csv"))) == 4


def test_settings_of_other_models_are_refused():
    assert "only for faster-rcnn" in refusal("train", "--model", "ssd300", "--alternating")
    with pytest.raises(kdet.InputError, match="ridge regression"):
        kdet.build("rcnn", ["a"], box_loss="giou")
    with pytest.raises(kdet.InputError, match="--preset paper"):
        kdet.build("rcnn", ["a"], "small", "alexnet", None)
