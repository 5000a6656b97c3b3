"""What lets the host run ahead of the device, and write files beside it."""

import sys
import threading

import numpy as np
import pytest

import kdet
from kdet.pipelines.training.loop import checkpoint, run_ahead, validation
from kdet.pipelines.training.loop.background import Background
from kdet.pipelines.training.loop.progress import Progress
from kdet.pipelines.training.loop.run_ahead import RunAhead, Stretch
from tests.helpers.runs import after_steps, weights, write_settings


class Simulation:
    """A clock, a device that works through its queue, and a source with its own pace."""

    def __init__(self, step_seconds, batch_seconds):
        self.step_seconds, self.batch_seconds = step_seconds, batch_seconds
        self.now = self.free_at = 0.0

    def perf_counter(self):
        return self.now

    def batches(self):
        while True:
            self.now += self.batch_seconds
            yield None

    def step(self, _):
        self.free_at = ready = max(self.free_at, self.now) + self.step_seconds
        simulation = self

        class Losses:
            def __array__(self, *_, **__):
                simulation.now = max(simulation.now, ready)
                return np.array([ready])

        return Losses()


def stretches(ahead, count):
    found = []
    while len(found) < count:
        ahead.start_step()
        if ahead.is_due():
            found.append(ahead.read())
    return found


def test_the_host_does_not_run_far_ahead_of_a_slow_device(monkeypatch):
    monkeypatch.setattr(run_ahead, "time", simulation := Simulation(0.3, 0.0))
    found = stretches(RunAhead(simulation.step, simulation.batches()), 3)
    assert [len(stretch.losses) for stretch in found] == [1, 2, 2]


@pytest.mark.parametrize(("batch_seconds", "share"), [(0.0, 0), (0.010, 0), (0.030, 0.5)])
def test_only_a_device_without_work_counts_as_waiting_for_data(batch_seconds, share, monkeypatch):
    simulation = Simulation(0.015, batch_seconds)
    monkeypatch.setattr(run_ahead, "time", simulation)
    ahead = RunAhead(simulation.step, simulation.batches())
    stretch = stretches(ahead, 3)[-1]
    assert len(stretch.losses) > 10
    pace = stretch.seconds / len(stretch.losses)
    assert pace == pytest.approx(max(0.015, batch_seconds), rel=0.04)  # the two overlap
    assert stretch.starved / stretch.seconds == pytest.approx(share, abs=0.03)


def test_progress_estimates_at_once_and_names_a_starved_device_once(tmp_path):
    progress = Progress(file := tmp_path / "logs/train.log", 10, 1000, done=0, validations=10)
    progress.stepped(
        Stretch(np.ones((1, 1)), 60.0, 20.0), {}, False
    )  # compilation counts for nothing
    for _ in range(20):
        progress.stepped(Stretch(np.ones((10, 1)), 1.0, 0.6), {}, True)
    progress.close()
    estimate, warning = file.read_text().splitlines()
    assert estimate == "A step takes 100 ms, so expect 16:38 of training"
    assert warning.startswith("The device waits for data 60% of the time")


@pytest.mark.slow
def test_a_run_that_starts_over_keeps_its_better_model(tmp_path, monkeypatch, capsys):
    scores, validated = iter([0.2, 0.6, 0.3, 0.5, 0.4]), []

    def measure(_, model):
        validated.append(np.concatenate([np.ravel(w) for w in model.get_weights()]))
        return {"val_AP": next(scores)}

    monkeypatch.setattr(kdet.MeanAveragePrecision, "measure", measure)
    after_steps(monkeypatch, lambda _: sys.exit(), (0, 3))  # as a kill, without a checkpoint
    with pytest.raises(SystemExit):
        kdet.train(config=write_settings(tmp_path, 4, 2), out=(out := tmp_path / "run"))
    kdet.train(out=out, resume=True, learning_rate=1e-5)
    assert "starting over" in capsys.readouterr().err
    assert not np.array_equal(validated[1], validated[3])
    assert np.array_equal(weights(out / "best.keras"), validated[1])
    assert np.array_equal(weights(out / "last.keras"), validated[4])
    assert not (out / "checkpoint").exists()


def test_nothing_is_written_after_a_failure():
    done, gate = [], threading.Event()
    with pytest.raises(ZeroDivisionError), Background(lambda: done.append("idle")) as background:
        background.submit(gate.wait)
        background.submit(lambda: done.append("first"))
        gate.set()
        background.wait()
        background.submit(lambda: 1 / 0)
        background.submit(lambda: done.append("second"))
    assert done == ["first", "idle"]


@pytest.mark.slow
def test_training_goes_on_while_a_model_and_a_checkpoint_are_saved(tmp_path, monkeypatch):
    """Each save is held back until a later step, and must still hold its own moment's values."""
    expected, saved = {}, {}
    may_save = {"model": threading.Event(), "checkpoint": threading.Event()}
    save_as, save = validation.save_as, checkpoint.Snapshot.save

    def late_model(model, folder, *names):
        assert may_save["model"].wait(60)
        save_as(model, folder, *names)
        saved.setdefault("model", weights(folder / "last.keras"))

    def late_checkpoint(snapshot, path, previous):
        assert may_save["checkpoint"].wait(60)
        save(snapshot, path, previous)
        with np.load(path) as arrays:
            saved.setdefault("checkpoint", dict(arrays))

    def at_step(stage):
        if stage.position.step == 3:
            expected["model"] = np.concatenate([np.ravel(w) for w in stage.model.get_weights()])
        elif stage.position.step == 5:
            may_save["model"].set()
        elif stage.position.step == 7:
            expected["checkpoint"] = [variable.numpy() for variable in stage.model.variables]
            stage.saved_at = -np.inf
        else:
            may_save["checkpoint"].set()

    monkeypatch.setattr(validation, "save_as", late_model)
    monkeypatch.setattr(checkpoint.Snapshot, "save", late_checkpoint)
    after_steps(monkeypatch, at_step, (0, 3), (0, 5), (0, 7), (0, 9))
    kdet.train(config=write_settings(tmp_path, average_weights=False), out=tmp_path / "run")
    assert np.array_equal(saved["model"], expected["model"])
    for number, values in enumerate(expected["checkpoint"]):
        assert np.array_equal(saved["checkpoint"][f"model.{number}"], values)
