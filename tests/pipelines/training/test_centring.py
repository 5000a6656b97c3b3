import signal

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kdet
from kdet.networks.conv_norm import ConvNorm
from kdet.pipelines.feeding.batches import feed_for
from kdet.pipelines.training.loop.centring import centre, uncentre
from tests.helpers.datasets import write_blocks
from tests.helpers.runs import after_steps, weights, write_settings
from tests.helpers.support import tiny_backbone


@pytest.mark.parametrize(("groups", "filters"), [(1, 5), (2, 6), (4, 4), (4, 8)])
def test_the_response_is_the_convolution_of_an_even_map(groups, filters):
    channels = np.float32([1, -2, 3, 5])
    layer = ConvNorm(filters, 3, padding=0, groups=groups)
    convolved = layer(np.broadcast_to(channels, (1, 3, 3, 4)))  # a new norm changes nearly nothing
    assert_allclose(layer.response(channels), convolved[0, 0, 0], rtol=1e-4, atol=1e-5)


def test_centring_keeps_the_function_and_then_the_mean_of_a_changed_kernel(tmp_path):
    data = kdet.load_dataset(write_blocks(tmp_path, {"train": 8, "val": 1}, mottled=True))
    images = keras.Input((None, None, 3))
    layer = ConvNorm(3, 1, frozen_norm=True)
    backbone = keras.Model(images, tiny_backbone()(layer(images)), name="own")
    model = kdet.build("retinanet", data.class_names, "small", backbone, None, 64)
    feed = feed_for(data, "train", model)
    x = next(feed.in_order(8).as_numpy_iterator())[0].astype("float32")
    before = layer(x).numpy()

    means = centre(model, feed)
    assert_allclose(means, [x.mean(axis=(0, 1, 2))], rtol=1e-3)
    assert_allclose(layer(x), before, atol=1e-3)
    layer.kernel.assign_add(np.ones(layer.kernel.shape, "float32"))
    after = layer(x).numpy()
    assert np.abs(after - before).max() > 50
    assert_allclose(after.mean(axis=(0, 1, 2)), before.mean(axis=(0, 1, 2)), atol=0.2)

    uncentre(model, means)
    assert layer.input_mean is None
    assert_allclose(layer(x), after, atol=1e-3)


@pytest.mark.slow
def test_a_centred_run_resumes_exactly_and_saves_what_it_trained(tmp_path, monkeypatch):
    def interrupt(stage):
        assert sum(map(bool, stage.position.input_means)) == 5
        signal.raise_signal(signal.SIGINT)

    def note(stage):
        stage.step.sync()
        trained.append(stage.model.candidates(x)[1])

    keras.utils.set_random_seed(0)
    tiny_backbone(frozen_norm=True).save(start := tmp_path / "frozen.keras")
    changes = {"optimizer": "muon", "average_weights": False, "precision": "float32"}
    settings = write_settings(tmp_path, weights=str(start), **changes)
    trained, x = [], np.random.default_rng(0).uniform(0, 255, (1, 64, 64, 3)).astype("float32")
    after_steps(monkeypatch, note, (0, 9))
    whole = kdet.train(config=settings, out=tmp_path / "whole").folder / "last.keras"
    assert_allclose(kdet.load_model(whole).candidates(x)[1], trained[0], rtol=1e-3)

    after_steps(monkeypatch, interrupt, (0, 4))
    with pytest.raises(KeyboardInterrupt):
        kdet.train(config=settings, out=tmp_path / "run")
    resumed = kdet.train(out=tmp_path / "run", resume=True).folder / "last.keras"
    assert_allclose(weights(resumed), weights(whole), rtol=0, atol=1e-5)
