"""The runs, exports and model variants that a release has stored open in this one."""

import csv
import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kdet
from tests.helpers.runs import saved_step, weights
from tests.helpers.support import ROOT
from tests.stored.make import inputs
from tests.stored.make_runs import TRUTH, VARIANTS, detections

ARCHIVES = sorted((ROOT / "tests/stored").glob("*/runs.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.parent.name)
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["finished", "export", *(f"{file}.keras" for file in VARIANTS)])
def test_it_gives_the_detections_and_the_loss_that_it_gave(stored, name):
    expected = json.loads((stored / "expected.json").read_text())[name]
    assert expected["labels"]
    for key, values in detections(stored / name, stored / "data/images/val/val00.jpg").items():
        assert_allclose(values, expected[key], atol=1e-2 if key == "boxes" else 1e-4)
    if "loss" in expected:
        model = kdet.load_model(stored / name)
        loss = model.compute_loss(inputs(model), TRUTH, training=False)
        assert float(loss) == pytest.approx(expected["loss"], rel=1e-4)


def test_a_finished_run_is_left_as_it_is_and_knows_its_images(stored):
    before = (stored / "finished/best.keras").read_bytes()
    run = kdet.train(out=stored / "finished", data=stored / "data", resume=True)
    assert run.metrics == json.loads((stored / "finished/metrics.json").read_text())
    assert (stored / "finished/best.keras").read_bytes() == before
    assert len(run.model.trained_on.split()) == 8


@pytest.mark.slow
def test_an_unfinished_run_goes_on_from_its_checkpoint(stored, capsys):
    folder = stored / "unfinished"
    step, start = saved_step(folder), weights(folder / "checkpoint/start.keras")
    kdet.train(out=folder, data=stored / "data", resume=True)
    assert f"resuming after step {step}" in capsys.readouterr().err
    ours, theirs = (
        [float(row["loss"]) for row in csv.DictReader(file.read_text().splitlines())]
        for file in (folder / "history.csv", stored / "finished/history.csv")
    )
    lines = (folder / "history.csv").read_text().splitlines()[1:]
    assert [int(line.split(",")[0]) for line in lines] == [*range(1, 13)]  # it counted from 0
    assert kdet.compare_runs([folder])[0]["seconds"] is None  # that of its first part is unknown
    assert ours[: step // 4] == theirs[: step // 4]
    # From there on, the order of the images may differ from the release's.
    assert np.mean(ours[step // 4 :]) == pytest.approx(np.mean(theirs[step // 4 :]), rel=0.1)
    wanted = weights(stored / "finished/last.keras")
    assert (
        np.linalg.norm(weights(folder / "last.keras") - wanted) < np.linalg.norm(start - wanted) / 4
    )
