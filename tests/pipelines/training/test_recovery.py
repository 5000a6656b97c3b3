"""Runs that go on after damage, divergence or a change in their data."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kdet
from kdet.pipelines.feeding.batches import feed_for
from kdet.pipelines.feeding.feed import naming_resized_images
from kdet.pipelines.scoring.report import Evaluation, write_report
from kdet.pipelines.training import run_data
from kdet.pipelines.training.recovery import mend_models_and_checkpoints
from kdet.pipelines.training.run_folder import RunFolder, claimed, previous
from kdet.pipelines.training.settings import TrainConfig
from tests.helpers.commands import refusal, run
from tests.helpers.datasets import write, write_blocks
from tests.helpers.runs import after_steps, saved_step, weights, write_settings
from tests.helpers.support import tiny_backbone
from tests.stored.make import tiny

pytestmark = [pytest.mark.xdist_group("recovery"), pytest.mark.slow]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Its run "stopped" has done 7 of 9 steps, and has checkpoints from steps 6 and 7."""
    root = tmp_path_factory.mktemp("recovery")
    tiny("retinanet", precision="float32").save(start := root / "start.keras")
    changes = {"model": "retinanet", "weights": str(start), "precision": "float32"}
    settings = write_settings(root, **changes, checkpoint_minutes=0)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_steps(patch, lambda _: signal.raise_signal(signal.SIGINT), (0, 7))
        kdet.train(config=settings, out=root / "stopped")
    return root


@pytest.fixture(scope="module")
def finished(root):
    return kdet.train(out=shutil.copytree(root / "stopped", root / "finished"), resume=True).folder


@pytest.fixture
def folder(root, tmp_path):
    return shutil.copytree(root / "stopped", tmp_path / "run")


@pytest.fixture
def data(root, tmp_path):
    return shutil.copytree(root / "data", tmp_path / "data")


def cut(file, share=0.5):
    content = file.read_bytes()
    file.write_bytes(content[: int(share * len(content))])


def test_damaged_settings_model_checkpoint_and_report_lose_nothing(finished, folder, capsys):
    for name in ("config.yaml", "best.keras", "checkpoint/latest.npz"):
        cut(folder / name)
    write(folder / "report.html", "<html>")
    kdet.train(out=folder, resume=True)
    assert "resuming after step 6" in capsys.readouterr().err
    np.testing.assert_allclose(weights(folder / "last.keras"), weights(finished / "last.keras"))
    assert sorted(os.listdir(folder)) == sorted(os.listdir(finished))
    assert (folder / "config.yaml").read_text() == (finished / "config.yaml").read_text()
    assert "Score threshold" in (folder / "report.html").read_text()


def test_an_older_run_with_cut_settings_is_told_how_to_go_on(folder):
    (folder / "checkpoint/settings.yaml").unlink()
    cut(folder / "config.yaml")
    assert "last.keras as --weights" in refusal("train", "--resume", "--out", folder)


@pytest.mark.parametrize("minutes", [0, pytest.param(10, marks=pytest.mark.slow)])
def test_a_run_that_diverged_resumes_at_a_lower_rate(root, tmp_path, minutes):
    """With a checkpoint at every step, the last one already has ruined weights."""
    out, changes = tmp_path / "run", {"optimizer": "sgd", "clip_norm": 0, "learning_rate": 1e12}
    with pytest.raises(kdet.InputError, match=r"not finite.*--resume and a lower --learning-rate"):
        kdet.train(config=root / "settings.yaml", out=out, checkpoint_minutes=minutes, **changes)
    assert bool(saved_step(out)) == (minutes == 0)
    run("train", "--resume", "--out", out, "--learning-rate", 1e-4)
    assert np.abs(weights(out / "last.keras")).max() < 10
    assert not (out / "diverged.json").exists()


def test_a_finished_run_refuses_other_labels_but_not_a_move(finished, data):
    metrics = json.loads((finished / "metrics.json").read_text())
    assert kdet.train(out=finished, data=data, resume=True).metrics == metrics
    write(data / "labels/val/val00.txt", "1 0.5 0.5 0.4 0.4")
    with pytest.raises(kdet.InputError, match="has finished, on other images or labels"):
        kdet.train(out=finished, data=data, resume=True)


def test_validation_images_may_go_before_a_resume_and_during_it(folder, data, monkeypatch):
    (data / "images/val/val00.jpg").unlink()
    monkeypatch.setattr(
        "kdet.pipelines.training.train._fit",
        lambda *_: (data / "images/val/val01.jpg").unlink(),
    )
    metrics = kdet.train(out=folder, data=data, resume=True).metrics
    assert metrics["AP"] == kdet.evaluate(folder, data)["AP"]
    assert len(list(folder.glob("samples/*"))) == 5
    assert kdet.train(out=folder, resume=True).metrics == metrics


def test_a_divided_set_keeps_the_runs_split_when_validation_images_go(tmp_path):
    data = write_blocks(tmp_path / "data", {"train": 20}, mottled=True)
    (data / "data.yaml").write_text("train: images/train\nnames: [a, b]\n")
    model = kdet.build("retinanet", ["a", "b"], "small", tiny_backbone(), image_size=64)
    began, folder = kdet.load_dataset(data), RunFolder(tmp_path / "run")
    run_data.note_images(folder, began, feed_for(began, "train", model))
    for record in began.split("val")[:3]:
        record.path.unlink()
    now = kdet.load_dataset(data)
    assert len(now.split("train")) < len(began.split("train"))
    restored = run_data.split_as_noted(folder, now)
    run_data.check_training_images(folder, restored, feed_for(restored, "train", model))
    assert [record.path for record in restored.split("val")] == [began.split("val")[3].path]


@pytest.mark.parametrize("tile", [None, 96])
def test_an_image_that_is_resized_is_named_and_not_trained_on(data, tile):
    dataset = kdet.load_dataset(data)
    options = {"image_size": 64, "tile": tile}
    model = kdet.build("retinanet", dataset.class_names, "small", tiny_backbone(), **options)
    batches = kdet.batches(dataset, "train", model)
    Image.open(file := data / "images/train/train03.jpg").resize((60, 70)).save(file)
    with pytest.raises(kdet.InputError, match=f"{file}: this image has"), naming_resized_images():
        list(batches)


def test_a_full_disk_leaves_no_part_of_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr("kdet.pipelines.scoring.report.page.render", lambda *_: "x" * 50_000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)  # a write past it fails as on a full disk
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"report\.html"):
            write_report(Evaluation(*[None] * 7), tmp_path, "")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(tmp_path)


def test_a_lock_that_cannot_be_deleted_while_held_as_on_windows_is_released(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(Path, "unlink", refuse)
    for _ in range(2):
        with claimed(str(tmp_path), resume=False) as folder:
            assert folder.path == tmp_path


@pytest.mark.parametrize(
    ("saved", "diverged", "kept"),
    [
        ((990, 700), 1000, [700, 700]),
        ((50_000, 49_000), 1000, [50_000, 50_000]),  # a retry at the old rate got past that step
        ((990,), 1000, [990, 0]),
        ((90, 80), 100, [0, 0]),
    ],
)
def test_which_checkpoint_follows_a_divergence_and_a_second_one(saved, diverged, kept, tmp_path):
    folder = RunFolder(tmp_path)
    folder.checkpoints.mkdir()
    for file, step in zip(
        (folder.checkpoint(0), previous(folder.checkpoint(0))), saved, strict=False
    ):
        np.savez(file, header=json.dumps({"step": step, "finished": False}))
    note = {"checkpoint": "latest.npz", "step": diverged, "learning_rate": 1.0, "clip_norm": 10}
    for expected in kept:
        folder.divergence.write_text(json.dumps(note))
        mend_models_and_checkpoints(folder, TrainConfig(model="retinanet", learning_rate=0.1))
        assert saved_step(tmp_path) == expected


def test_the_digest_survives_a_resume_and_a_deleted_training_image(data, tmp_path):
    for kind, suffix in (("images", "jpg"), ("labels", "txt")):  # it is left out of training
        shutil.copy(data / kind / f"val/val00.{suffix}", data / kind / f"train/copy.{suffix}")
    dataset, folder = kdet.load_dataset(data), RunFolder(tmp_path / "run")
    model = kdet.build("retinanet", dataset.class_names, "small", tiny_backbone(), image_size=64)
    run_data.note_images(folder, dataset, feed_for(dataset, "train", model))
    expected, resumed = run_data.content_digest(dataset), run_data.split_as_noted(folder, dataset)
    (data / "images/train/train00.jpg").unlink()
    assert run_data.content_digest(resumed) == expected


def test_an_export_is_not_evaluated_on_the_val_set_that_it_trained_on(tmp_path, caplog):
    caplog.set_level("INFO")
    data = write_blocks(tmp_path / "data", {"val": 10}, mottled=True)
    (data / "data.yaml").write_text("val: images/val\nnames: [cat, élan]\n", encoding="utf-8")
    kdet.batches(data, "train", model := tiny("retinanet"))
    kdet.evaluate(kdet.export(model, tmp_path / "export"), data)
    assert "Evaluating 2 images" in caplog.text
