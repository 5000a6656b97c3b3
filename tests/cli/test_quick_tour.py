"""From a dataset to an export's boxes, with a model that takes seconds."""

import json

import pytest

from tests.helpers.commands import run
from tests.helpers.datasets import write_blocks
from tests.stored.make import tiny


def test_train_eval_predict_and_export_agree(tmp_path):
    data = write_blocks(tmp_path / "data", {"train": 8, "val": 3})
    tiny("retinanet").save(start := tmp_path / "start.keras")
    options = ("--preset", "small", "--weights", start, "--epochs", 2)
    run("train", "--data", data, "--out", folder := tmp_path / "run", *options)
    figures = json.loads(run("eval", folder, "--data", data, "--json"))
    assert figures == json.loads((folder / "metrics.json").read_text())

    export = run("export", folder, "--out", tmp_path / "export").strip()
    ours, served = (
        json.loads(run("predict", model, data / "images/val/val00.jpg", "--json", "--score", 0))
        for model in (folder, export)
    )
    assert len(ours["detections"]) == 5  # the model's cap
    for found, expected in zip(served["detections"], ours["detections"], strict=True):
        assert found["box"] == pytest.approx(expected["box"], abs=0.02)
