"""What a run chooses and saves when nothing is set."""

import csv

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kdet
from kdet.evaluation.mistakes import Curve
from kdet.evaluation.threshold import steady_threshold
from kdet.pipelines.feeding.batches import fitted_canvas
from kdet.pipelines.training.model_setup import detector_for
from kdet.pipelines.training.settings import TrainConfig
from tests.helpers.datasets import write_yolo
from tests.helpers.runs import write_settings
from tests.helpers.support import backbone_file, tiny_backbone


def curve(rng, objects):
    """Right and wrong detections whose scores mirror each other about 0.45."""
    scores = np.concatenate([rng.normal(0.65, 0.12, objects), rng.normal(0.25, 0.12, objects)])
    order = np.argsort(-scores)
    return Curve.of(scores[order], order < objects, objects)


def test_the_threshold_is_steadier_than_the_peak_and_approaches_it():
    rng = np.random.default_rng(0)
    small = [curve(rng, 20) for _ in range(200)]
    steady = np.array([steady_threshold(c, 20, 0.05) for c in small])
    peaks = np.array([c.best()["threshold"] for c in small])
    assert np.square(steady - 0.45).mean() < 0.7 * np.square(peaks - 0.45).mean()
    assert steady_threshold(curve(rng, 20_000), 20_000, 0.05) == pytest.approx(0.45, abs=0.015)


def test_the_threshold_lies_in_the_middle_of_a_gap_and_needs_a_right_detection():
    scores = np.array([0.905, 0.105])
    assert steady_threshold(Curve.of(scores, np.array([True, False]), 1), 1, 0.05) == 0.51
    assert steady_threshold(Curve.of(scores, np.zeros(2, bool), 1), 1, 0.05) is None


@pytest.mark.parametrize("name", ["faster-rcnn", "faster-rcnn-fpn", "retinanet"])
def test_one_image_of_tiny_boxes_changes_no_choice(name, tmp_path):
    usual = {f"a{n}": (200, 200, [(0, [9, 9, 90 + n, 120])]) for n in range(100)}
    specks = [(0, [x, y, x + 2, y + 2]) for x in range(0, 180, 4) for y in range(0, 180, 4)]
    config = TrainConfig(model=name, preset="small", weights=str(backbone_file(tmp_path)))

    def choices(folder, images):
        data = write_yolo(tmp_path / folder, {"train": images, "val": {"v": (64, 64, specks[:1])}})
        model, chosen = detector_for(config, kdet.load_dataset(data))
        caps = model.max_detections, model.max_proposals
        return chosen, caps, model.anchor_sizes().tolist()

    assert choices("with", usual | {"odd": (201, 201, specks)}) == choices("without", usual)


def test_one_upright_photo_does_not_make_the_canvas_square():
    class Photo:
        size = (480, 640)

    odd = Photo()
    odd.size = (640, 480)
    assert fitted_canvas([odd, *[Photo()] * 50], 320, 32) == (256, 320)
    assert fitted_canvas([*[odd] * 5, *[Photo()] * 50], 320, 32) == (320, 320)


def test_fine_tuning_names_the_classes_that_it_drops_and_forgets_the_threshold(caplog):
    old = kdet.build("retinanet", ["cat", "dog"], "small", tiny_backbone(), report_threshold=0.4)
    new = kdet.build("retinanet", ["dog", "fox"], weights=old)
    assert "will no longer detect these classes, since the data lacks them: cat\n" in caplog.text
    assert new.report_threshold is None


@pytest.mark.slow
def test_saved_norms_have_the_statistics_of_the_averaged_kernels(tmp_path):
    """Each epoch is one batch of all four images, and a high rate sets the average apart."""
    changes = {"model": "retinanet", "epochs": 4, "learning_rate": 0.05, "precision": "float32"}
    settings = write_settings(tmp_path, images=4, val=2, **changes)
    run = kdet.train(config=settings, out=tmp_path / "run")
    ((x, _),) = kdet.batches(tmp_path / "data", "train", run.model, batch_size=4)
    first = next(layer for layer in run.model.get_backbone().layers if layer.weights)
    padded = np.pad(x.numpy() / 255, [(0, 0), (1, 1), (1, 1), (0, 0)]).astype("float32")
    outputs = keras.ops.conv(padded, first.kernel, strides=2).numpy()
    assert_allclose(first.moving_mean, outputs.mean(axis=(0, 1, 2)), atol=1e-4)
    assert_allclose(first.moving_variance, outputs.var(axis=(0, 1, 2)), atol=1e-4)


@pytest.mark.slow
def test_a_tiled_run_validates_on_whole_pictures_and_stores_its_threshold(tmp_path):
    changes = {
        "model": "retinanet",
        "tile": 128,
        "image_size": 64,
        "epochs": 12,
        "validate_every": 4,
    }
    run = kdet.train(config=write_settings(tmp_path, **changes), out=tmp_path / "run")
    history = csv.DictReader((run.folder / "history.csv").read_text().splitlines())
    assert max(float(row["val_AP"]) for row in history if row["val_AP"] != "NA") == pytest.approx(
        run.metrics["AP"]
    )
    assert run.metrics["AP"] > 0.05
    for name in ("best.keras", "last.keras"):
        assert kdet.load_model(run.folder / name).report_threshold == run.metrics["score"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("retinanet", "small")),
        ({"preset": "nano"}, ("retinanet", "nano")),
        ({"model": "ssd300"}, ("ssd300", "paper")),
    ],
)
def test_without_a_model_it_is_the_small_retinanet(given, expected):
    config = TrainConfig.load(None, {"data": "photos"} | given)
    assert (config.model, config.preset) == expected
