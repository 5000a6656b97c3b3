"""Runs that fit into a given time. The clock is simulated."""

import csv

import numpy as np
import pytest

import kdet
from kdet.pipelines.training.loop import deadline, fitting, run_ahead, validation
from kdet.pipelines.training.loop.checkpoint import Position
from kdet.pipelines.training.loop.deadline import Deadline
from kdet.pipelines.training.settings import TrainConfig
from tests.helpers.runs import after_steps, write_settings


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    perf_counter = monotonic


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (deadline, fitting, run_ahead, validation):
        monkeypatch.setattr(module, "time", clock)
    return clock


def rates(clock, paces, most_steps=10**6):
    """The rate of each step of a run of ten minutes, whose first step compiles for one."""
    config = TrainConfig(model="retinanet", minutes=10).completed(100, 1.0)
    position = Position()
    plan, found = Deadline(config, position, clock.now, most_steps, 10), []
    while not plan.is_up():
        found.append(plan.rate())
        seconds = paces(position.step) if position.step else 60
        clock.now += seconds
        position.step += 1
        plan.stepped(1, seconds, is_timed=position.step > 1)
    return np.array(found)


def test_the_rate_warms_up_and_decays_by_the_clock_and_leaves_time_for_the_end(clock):
    found = rates(clock, lambda _: 2.0)
    assert 600 - clock.now == pytest.approx(3 * 2 * 10 + 60 + deadline.WRITING_SECONDS, abs=2)
    shares = np.arange(len(found) - 1) / (len(found) - 1)
    cosine = 0.02 + 0.98 * (1 + np.cos(np.pi * (shares - 0.1) / 0.9)) / 2
    assert found[1:] == pytest.approx(np.where(shares < 0.1, 10 * shares, cosine), abs=0.02)


def test_a_machine_that_slows_down_still_ends_the_decay_in_time(clock):
    found = rates(clock, lambda step: 1.0 if step < 100 else 3.0)
    assert clock.now < 600 and found[-1] < 0.025
    assert (np.diff(found[found.argmax() :]) <= 0).all()


def test_the_schedule_follows_the_steps_if_they_run_out_first(clock):
    found = rates(clock, lambda _: 0.1, most_steps=50)
    assert len(found) == 50 and found.argmax() == 5 and found[-1] < 0.025


def test_the_report_is_given_no_time_for_batch_norms_statistics(clock):
    config = TrainConfig(model="yolov3", minutes=10).completed(100, 1.0)
    plan = Deadline(config, Position(), clock.now, 10**6, 10)
    plan.validated(30, on_norms=20)
    while not plan.is_up():
        clock.now += 1
        plan.stepped(1, 1, is_timed=True)
    assert 600 - clock.now == pytest.approx(30 + 2.5 * 10 + deadline.WRITING_SECONDS, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_run_ends_in_time_within_an_epoch_and_resumes(accumulate, clock, tmp_path, monkeypatch):
    used, start, measure = [], run_ahead.RunAhead.start_step, validation.Validation.measure

    def slow_step(ahead):
        model = ahead.step.model
        used.append(float(model.optimizer.learning_rate))
        start(ahead)
        clock.now += 2

    def slow_validation(*arguments):
        clock.now += 1
        return measure(*arguments)

    monkeypatch.setattr(run_ahead.RunAhead, "start_step", slow_step)
    monkeypatch.setattr(validation.Validation, "measure", slow_validation)
    file = write_settings(tmp_path, 28, 2, epochs=None, validate_every=None, accumulate=accumulate)
    after_steps(monkeypatch, lambda stage: (stage._checkpoint(), 1 / 0), (0, 10))
    with pytest.raises(ZeroDivisionError):
        kdet.train(config=file, out=(out := tmp_path / "run"), minutes=1, began=clock.now)
    clock.now += 1000  # the pause does not count
    kdet.train(out=out, resume=True, began=clock.now)

    assert 50 <= clock.now - 1000 <= 60
    assert used[0] < 0.02 * 3.5e-4 and used[-1] < 0.05 * 3.5e-4
    assert max(used) == pytest.approx(5e-4 * 0.5**0.5, rel=0.03)
    assert (np.diff(used[np.argmax(used) :]) <= 0).all()
    rows = list(csv.DictReader((out / "history.csv").open()))
    assert len(used) % 7 and len(rows) == len(used) // 7 + 1
    assert rows[-1]["val_AP"] != "NA" and (out / "report.html").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "rcnn"}, "train in stages"),
        ({"model": "faster-rcnn", "alternating": True}, "train in stages"),
        ({"model": "retinanet", "warmup_steps": 5}, "no `warmup_steps`"),
    ],
)
def test_what_cannot_follow_the_clock_is_refused(settings, message):
    with pytest.raises(kdet.InputError, match=message):
        TrainConfig.load(None, {"minutes": 1, **settings})


def test_minutes_replace_the_length_in_a_runs_own_settings(tmp_path):
    TrainConfig(model="retinanet", data="x").completed(10, 1e-3).save(file := tmp_path / "c.yaml")
    config = TrainConfig.load(file, {"minutes": 5}).completed(10, 1e-3)
    assert (config.epochs, config.warmup_steps, config.validate_every) == (1000, None, None)
