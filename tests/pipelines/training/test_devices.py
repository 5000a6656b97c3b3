"""Training on two logical devices, in several passes, and in two processes."""

import json
import socket
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import kdet
from kdet.augment.base import Augmentation
from kdet.detectors.base import Detector
from kdet.ops.types import Batch
from kdet.pipelines.feeding.batches import feed_for
from kdet.pipelines.training.cluster import Cluster
from kdet.pipelines.training.loop.split_step import SplitStep
from kdet.pipelines.training.loop.steps import loss_names, step_for
from tests.helpers.datasets import write_blocks
from tests.helpers.runs import saved_step, start, write_settings
from tests.helpers.support import random_boxes, tiny_backbone

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X = RNG.integers(0, 256, (4, 64, 64, 3), dtype="uint8")
# The first device gets far more objects, so a loss normalised on each device would differ.
Y = {
    "boxes": random_boxes(RNG, 4, 3, extent=50.0),
    "labels": np.int32([[0, 1, 0], [1, 1, 0], [1, -1, -1], [-1, -1, -1]]),
}


@pytest.fixture(scope="module")
def two():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def sgd(clip=0.5):
    return keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=clip)


def built(name, clip=0.5, frozen_norm=True):
    keras.utils.set_random_seed(0)
    backbone = tiny_backbone(frozen_norm)
    options = {"precision": "float32", "augmentation": [], "multi_scale": False}
    model = kdet.build(name, ["cat", "dog"], "small", backbone, None, 64, **options)
    if "yolo" in name:  # its head has batch norm too
        sections = [{**section, "frozen_norm": True} for section in model.sections]
        model = type(model).from_config({**model.get_config(), "sections": sections})
    model.compile(sgd(clip))
    model.optimizer.build(model.trainable_weights)
    return model


def flat(model):
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()])


def in_halves(step):
    """Endless batches of `X` and `Y` for a step that takes them in two parts."""
    return step.placed(tf.data.Dataset.from_tensor_slices((X, Y)).batch(2, True).repeat())


def assert_same_steps(step, alone):
    batches = in_halves(step)
    for _ in range(2):
        expected = alone.train_on_batch(X, Y, return_dict=True)
        assert_allclose(step(next(batches)), [expected[n] for n in loss_names(alone)], rtol=1e-4)
    step.sync()


@pytest.mark.parametrize(
    ("name", "xla"),
    [("retinanet", False), ("ssd300", False), ("yolov2", False), ("faster-rcnn", True)],
)
def test_two_devices_give_the_update_of_one(name, xla, two, monkeypatch):
    monkeypatch.setattr("kdet.backend.distribution.cpu.is_in_use", lambda: not xla)
    alone, split = built(name), built(name)
    before, step = flat(alone), SplitStep(split, sgd, Cluster(two), 1)
    assert_same_steps(step, alone)
    assert np.abs(flat(alone) - before).max() > 1e-3
    assert_allclose(flat(split), flat(alone), rtol=0, atol=1e-5)
    first, second = (replica.model for replica in step.replicas)
    assert first is split and second.weights[0].value.device.endswith("CPU:1")
    assert_array_equal(flat(second), flat(first))  # each has applied the sum by itself
    graph = step.add_pass.get_concrete_function(*next(in_halves(step))[0]).graph
    compiled = [op for op in graph.get_operations() if op.node_def.attr["_XlaMustCompile"].b]
    assert len(compiled) == 4 * xla  # forward and backward, on each device


def test_plain_fit_under_a_mirrored_strategy_gives_the_update_of_one_device(two):
    alone = built("retinanet", clip=None)
    with two.scope():
        mirrored = built("retinanet", clip=None)
    mirrored.set_weights(alone.get_weights())
    losses = [m.fit(X, Y, shuffle=False, verbose=0).history["loss"] for m in (alone, mirrored)]
    assert_allclose(*losses, rtol=1e-5)
    assert_allclose(flat(mirrored), flat(alone), rtol=0, atol=1e-5)


@pytest.mark.parametrize("xla", [False, True])
def test_two_passes_give_the_update_of_one(xla):
    alone, split = built("yolov3-tiny"), built("yolov3-tiny")
    for model in (alone, split):
        model.jit_compile = xla
    assert_same_steps(SplitStep(split, sgd, Cluster(), 2), alone)
    assert_allclose(flat(split), flat(alone), rtol=0, atol=1e-5)


def test_replicas_average_their_statistics_and_hand_their_state_to_a_model_elsewhere(two):
    with tf.device("CPU:1"):
        split = built("retinanet", frozen_norm=False)
    halves = [built("retinanet", frozen_norm=False) for _ in range(2)]
    for model, rows in zip(halves, (slice(2), slice(2, 4)), strict=True):
        model.train_on_batch(X[rows], {key: values[rows] for key, values in Y.items()})
    split.jit_compile = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kdet.pipelines.training.loop.split_step._is_same", lambda *_: False)
        step = SplitStep(split, sgd, Cluster(two), 1)
    step(next(in_halves(step)))
    step.sync()
    assert int(split.optimizer.iterations) == 1
    assert_array_equal(flat(split), flat(step.replicas[1].model))
    found = zip(*(model.non_trainable_weights for model in (split, *halves)), strict=True)
    for both, first, second in found:
        assert np.abs(first - second).max() > 0
        assert_allclose(both, (first + second) / 2, atol=1e-6)


def test_batches_are_sent_ahead_to_the_models_device():
    with tf.device("CPU:1"):
        model = built("yolov3-tiny")
    step = step_for(model)
    x, y = next(step.placed(tf.data.Dataset.from_tensors((X, Y))))
    assert x.device == y["labels"].device == model.weights[0].value.device
    expected = built("yolov3-tiny").train_on_batch(X, Y, return_dict=True)
    assert_allclose(step((x, y)), [expected[name] for name in loss_names(model)], rtol=1e-5)


def test_each_replica_draws_its_own_rows_of_one_devices_augmentation(two):
    def draws(layer, images):
        return layer.draw(Batch(np.zeros((images, 1, 1, 3)), *[None] * 4), 3)

    with two.scope():
        layer = Augmentation(seed=1)
    parts = two.experimental_local_results(tf.function(lambda: two.run(draws, (layer, 2)))())
    assert_allclose(np.hstack(parts), draws(Augmentation(seed=1), 4))
    assert len(np.unique(parts)) == 12


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_everything_together_learns_and_compiles_once(optimizer, two, tmp_path, monkeypatch):
    traces, call = [], Detector.shortlist

    def counted(name, method):
        return lambda *arguments, **more: traces.append(name) or method(*arguments, **more)

    monkeypatch.setattr(Detector, "shortlist", counted("predict", call))
    monkeypatch.setattr(Detector, "augmented", counted("train", Detector.augmented))
    settings = write_settings(
        tmp_path, 32, epochs=20, batch_size=8, learning_rate=3e-3, validate_every=5
    )
    options = {"precision": "mixed_float16", "average_weights": True, "accumulate": 2}
    options["optimizer"] = optimizer
    run = kdet.train(config=settings, out=tmp_path / "run", strategy=two, **options)
    assert run.metrics["AP50"] > 0.8
    assert traces.count("train") == 2  # one for each device
    assert traces.count("predict") == 2  # in validation, and for the report


def test_workers_share_out_the_records_before_decoding(tmp_path):
    data = kdet.load_dataset(write_blocks(tmp_path, {"train": 7, "val": 1}))
    feed = feed_for(data, "train", built("yolov3-tiny"))
    images = [x.numpy().tobytes() for x, _ in feed.in_order(1)]

    def share(worker):
        return {x.numpy().tobytes() for x, _ in feed.shard(worker, 2).shuffled(1, seed=1, steps=4)}

    first, second = share(0), share(1)
    assert sorted([*first, *second]) == sorted(images)
    for record, image in zip(feed.records, images, strict=True):
        if image in first:
            record.path.unlink()
    assert share(1) == second


def test_a_bad_tf_config_is_named(monkeypatch):
    for text in (
        "{",
        '{"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "ps", "index": 0}}',
    ):
        monkeypatch.setenv("TF_CONFIG", text)
        with pytest.raises(kdet.InputError, match="TF_CONFIG must be"):
            kdet.train("retinanet")


def start_workers(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    tasks = ({"cluster": cluster, "task": {"type": "worker", "index": n}} for n in (0, 1))
    return [start(*arguments, TF_CONFIG=json.dumps(task)) for task in tasks]


def test_two_processes_resume_after_a_kill_and_learn_as_one_does(tmp_path):
    timing = {"epochs": 40, "validate_every": 10, "checkpoint_minutes": 0.005}
    settings = write_settings(tmp_path, 32, 32, batch_size=8, learning_rate=3e-3, **timing)
    arguments = ("--config", settings, "--out", folder := tmp_path / "run", "--resume")
    workers = start_workers(*arguments)
    try:
        while saved_step(folder) < 40:
            assert workers[0].poll() is None, workers[0].stderr.read()
            time.sleep(0.05)
        workers[1].kill()
        assert "a worker was lost" in workers[0].communicate(timeout=120)[1]
        workers = start_workers(*arguments)
        (printed, progress), (echoed, _) = (w.communicate(timeout=300) for w in workers)
        assert [worker.returncode for worker in workers] == [0, 0], progress
    finally:
        for worker in workers:
            worker.kill()
    assert "on 2 devices; resuming after step" in progress and printed == echoed
    assert len(list(folder.glob("logs/train/events.*"))) == 2  # the chief's, from each start
    ours = json.loads((folder / "metrics.json").read_text())
    alone = kdet.train(config=settings, out=tmp_path / "alone").metrics
    assert alone["AP50"] > 0.9
    assert ours["AP50"] > alone["AP50"] - 0.05 and ours["AP"] > alone["AP"] - 0.1
