"""Runs that are stopped, killed or failing, and going on with them."""

import errno
import os
import resource
import shutil
import signal
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import kdet
from kdet.pipelines.training.loop.checkpoint import Position, Snapshot, restore_checkpoint
from kdet.pipelines.training.loop.steps import TensorFlowStep
from kdet.pipelines.training.run_folder import claimed
from tests.helpers.commands import refusal, run
from tests.helpers.datasets import write
from tests.helpers.runs import after_steps, contents, saved_step, start, weights, write_settings

pytestmark = [pytest.mark.xdist_group("resume"), pytest.mark.slow]


def assert_same_run(folder, other):
    for name in ("best.keras", "last.keras"):
        assert_allclose(weights(folder / name), weights(other / name), rtol=0, atol=1e-5)
    for file in (*other.glob("history*.csv"), other / "metrics.json"):
        assert (folder / file.name).read_text() == file.read_text()
    assert sorted(os.listdir(folder)) == sorted(os.listdir(other))


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("resume")
    return write_settings(root, epochs=6, batch_size=2, multi_scale=[64, 96], validate_every=2)


@pytest.fixture(scope="module")
def whole(settings):
    return kdet.train(config=settings, out=settings.with_name("whole")).folder


@pytest.fixture(scope="module")
def stopped(settings):
    """By Ctrl-C, in the middle of the second epoch."""
    folder = settings.with_name("stopped")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_steps(patch, lambda _: signal.raise_signal(signal.SIGINT), (0, 8))
        kdet.train(config=settings, out=folder)
    return folder


@pytest.fixture
def folder(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "runs/yolov3-tiny")


def test_a_run_survives_ctrl_c_sigkill_in_a_save_and_sigterm(settings, whole, folder, monkeypatch):
    assert saved_step(folder) == 8
    write(often := folder.parent / "often.yaml", "checkpoint_minutes: 0")
    process = start("--resume", "--out", folder, "--config", often)
    while saved_step(folder) < 13 or not any(folder.glob("checkpoint/.partial-*")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    process.send_signal(signal.SIGSTOP)
    assert "another run is using this folder" in refusal("train", "--resume", "--out", folder)
    process.kill()
    process.communicate()

    write(folder / "metrics.json", "{}")  # as from `kdet eval --json`
    after_steps(monkeypatch, lambda _: signal.raise_signal(signal.SIGTERM), (0, 30))
    with pytest.raises(SystemExit, match="143"):
        kdet.train(config=settings, out=folder, resume=True)
    assert saved_step(folder) == 30
    monkeypatch.chdir(folder.parent.parent)
    printed = run("train", "--resume")
    assert_same_run(folder, whole)
    before = contents(folder)
    assert run("train", "--resume", "--config", settings) == printed
    assert contents(folder) == before


def test_a_signal_cuts_a_validation_short_and_loses_nothing(whole, folder, monkeypatch):
    predict, calls = kdet.Detector.predict_on_batch, []

    def interrupted(model, x):
        calls.append(signal.raise_signal(signal.SIGTERM))
        return predict(model, x)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(kdet.Detector, "predict_on_batch", interrupted)
        kdet.train(out=folder, resume=True)
    assert (len(calls), saved_step(folder)) == (1, 18)  # the first of four batches, in epoch 3
    assert_same_run(kdet.train(out=folder, resume=True).folder, whole)


def test_the_alternating_recipe_resumes_in_any_step(tmp_path, monkeypatch):
    changes = {"model": "faster-rcnn", "alternating": True, "epochs": 1, "accumulate": 2}
    settings = write_settings(tmp_path, **changes)
    whole = kdet.train(config=settings, out=tmp_path / "whole").folder
    after_steps(monkeypatch, lambda _: signal.raise_signal(signal.SIGINT), (2, 1))
    with pytest.raises(KeyboardInterrupt):
        kdet.train(config=settings, out=tmp_path / "run")
    (tmp_path / "backbone.keras").unlink()
    assert_same_run(kdet.train(config=settings, out=tmp_path / "run", resume=True).folder, whole)


def test_another_dataset_model_or_setting_is_refused(settings, folder, tmp_path):
    other = shutil.copytree(settings.with_name("data"), tmp_path / "other")
    write(other / "labels/train/train00.txt", "1 0.5 0.5 0.4 0.4")
    before = contents(folder)
    for arguments, message in [
        (["--data", other], f"the images or labels of {other} are not those"),
        (["--model", "retinanet"], "cannot resume a yolov3-tiny run as retinanet"),
        (["--image-size", 96], "with image_size 96, since the run has 64"),
        (["--accumulate", 3], "a batch of 2 cannot be split evenly in 3"),
    ]:
        assert message in refusal("train", "--resume", "--out", folder, *arguments)
    assert "--resume" in refusal("train", "--config", settings, "--out", folder)
    assert "already exists" in refusal("train", "--resume", "--config", settings, "--out", other)
    assert contents(folder) == before

    shutil.rmtree(folder / "checkpoint")
    assert "has no checkpoint" in refusal("train", "--resume", "--out", folder)
    assert (folder / "last.keras").read_bytes() == before[folder / "last.keras"]


def test_a_project_with_a_config_of_its_own_is_no_run(tmp_path):
    write(tmp_path / "config.yaml", "model: yolov3-tiny")
    write(tmp_path / "data/mine.txt", "mine")
    before = contents(tmp_path)
    assert "already exists" in refusal("train", "--resume", "--out", tmp_path)
    assert contents(tmp_path) == before


def test_a_checkpoint_opens_with_or_without_loss_scaling(stopped, tmp_path):
    models = [kdet.load_model(stopped) for _ in range(2)]
    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
    for model, optimizer in zip(models, (scaled, "adam"), strict=True):
        model.compile(optimizer)
        model.optimizer.build(model.trainable_weights)
    for step, (source, target) in enumerate((models, models[::-1]), start=3):
        source.optimizer.iterations.assign(step)
        Snapshot(source, Position(step)).save(tmp_path / "c.npz")
        assert restore_checkpoint(tmp_path / "c.npz", target).step == step
        assert int(target.optimizer.iterations) == step


def test_two_new_runs_cannot_share_a_folder(tmp_path):
    place = str(tmp_path / "run")
    with (
        claimed(place, resume=False),
        pytest.raises(kdet.InputError, match="another run"),
        claimed(place, resume=False),
    ):
        pass


def test_failures_are_named_and_leave_the_checkpoint(settings, folder, tmp_path, monkeypatch):
    def step_with(outcome, *more):
        monkeypatch.setattr(TensorFlowStep, "__call__", lambda *_: outcome())
        return refusal("train", "--resume", "--out", folder, "--data", tmp_path / "moved", *more)

    def out_of_memory():
        tf.zeros([2**28, 2**28]) + tf.random.uniform([])

    shutil.copytree(settings.with_name("data"), tmp_path / "moved")
    before = contents(folder / "checkpoint")
    fine, broken = [1.0] * 4, [np.nan, 1.0, np.inf, 1.0]  # the sum, then class, box and object
    assert "box_loss is not finite at step 9" in step_with(lambda: broken)
    # Steps 11 and 12 are read together, after both were started.
    assert "box_loss is not finite at step 11" in step_with([fine, broken, fine, fine].pop)
    assert "batches of 2 at 96x96 px. Raise --accumulate" in step_with(out_of_memory)

    write(tmp_path / "often.yaml", "checkpoint_minutes: 0")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)  # a write past it fails as on a full disk
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = step_with(lambda: fine, "--config", tmp_path / "often.yaml")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.endswith(f"latest.npz: {os.strerror(errno.EFBIG)}")

    model = kdet.load_model(folder)
    model.weights[0].assign(model.weights[0] * np.nan)
    with pytest.raises(kdet.InputError, match="the weights are not finite at step 7"):
        Snapshot(model, Position(7, finished=True)).save(folder / "checkpoint/latest.npz")
    after, settings_copy = contents(folder / "checkpoint"), folder / "checkpoint/settings.yaml"
    assert after == before | {settings_copy: (folder / "config.yaml").read_bytes()}
