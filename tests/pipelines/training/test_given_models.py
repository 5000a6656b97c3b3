"""`kdet.train` with a detector or a backbone that was made in Python."""

import csv
import signal

import keras
import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose, assert_array_equal

import kdet
from kdet.detectors.catalog import FINE_TUNING_RATE, MODELS
from kdet.pipelines.training.given_models import copy_of, split_off_models
from kdet.pipelines.training.model_setup import adapt, detector_for
from kdet.pipelines.training.settings import TrainConfig
from tests.helpers.anchor_free import anchor_free
from tests.helpers.datasets import write_blocks
from tests.helpers.runs import after_steps
from tests.helpers.support import tiny_application, tiny_backbone

CLASSES = ["cat", "dog", "élan"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("given")
    return kdet.load_dataset(write_blocks(root, {"train": 8, "val": 3}, mottled=True))


def built(name="retinanet", **options):
    return kdet.build(name, CLASSES, "small", tiny_backbone(frozen_norm=True), **options)


def settled(model, data, key="model", **settings):
    """What `kdet.train` would start from, and the settings that it would choose."""
    given, arguments = split_off_models(None, {key: model, "data": data.path, **settings})
    config = TrainConfig.load(None, arguments)
    if given.detector is None:
        return detector_for(config, data, given=copy_of(given.weights))
    model = copy_of(model)
    return model, adapt(model, config, data)


def layer_settings(model):
    return [layer.get_config() | {"name": "", "seed": 0} for layer in model.augmentation]


@pytest.mark.parametrize("name", ["retinanet", "yolov2"])
def test_a_built_detector_is_set_up_like_a_named_one(name, data):
    model = built(name)
    ours, chosen = settled(model, data, flip=0.0, freeze=1)
    assert ours.multi_scale == model.multi_scale
    theirs, wanted = detector_for(
        TrainConfig(model=name, preset="small", flip=0.0, freeze=1), data, given=tiny_backbone(True)
    )
    assert chosen.items() <= wanted.items() and ours.image_size == theirs.image_size
    assert layer_settings(ours) == layer_settings(theirs) != layer_settings(model)
    assert_allclose(ours.anchor_sizes(), theirs.anchor_sizes())
    sizes = [[np.std(w) for w in m.trainable_weights[:3]] for m in (ours, theirs)]
    assert_allclose(*sizes, rtol=0.05)


def test_a_backbone_is_copied_into_the_named_detector(data):
    backbone = kdet.as_backbone(tiny_application())
    before = backbone.get_weights()
    ours, chosen = settled(backbone, data, key="backbone", freeze=1)
    assert (ours.name, chosen["base_rate"]) == ("retinanet", FINE_TUNING_RATE)
    assert_array_equal(ours.get_backbone().get_weights()[0], before[0])
    assert all(map(np.array_equal, backbone.get_weights(), before))
    for more, is_new in (({}, False), ({"weights": None}, True)):
        arguments = split_off_models(None, {"backbone": backbone, **more})[1]
        assert TrainConfig.load(None, arguments).is_from_scratch() == is_new
    with pytest.raises(kdet.InputError, match="brings its own weights"):
        kdet.train("retinanet", data, backbone=backbone, weights="coco")


def test_what_the_user_chose_stays(data):
    model = built(image_size=(64, 96), augmentation=[kdet.augment.FlipScaleCrop(crop=32)])
    ours, chosen = settled(model, data)
    assert (chosen["image_size"], chosen["crop"]) == ((64, 96), 32)
    assert layer_settings(ours) == layer_settings(model)
    assert chosen["base_rate"] == MODELS["retinanet"]["small"].learning_rate
    model = built()
    model.image_size = (32, 64)
    assert settled(model, data)[0].image_size == (32, 64)


def test_a_trained_detector_or_one_from_parts_gets_the_rate_of_fine_tuning(data):
    trained = built()
    trained.set_weights([weight + 0.01 for weight in trained.get_weights()])
    for model in (trained, anchor_free(CLASSES, tiny_backbone())):
        ours, chosen = settled(model, data)
        assert (chosen["base_rate"], ours.image_size) == (FINE_TUNING_RATE, model.image_size)
        assert layer_settings(ours) == layer_settings(model)
    ours, chosen = settled(trained, data, key="weights", preset="small")
    assert_array_equal(ours.get_weights()[-1], trained.get_weights()[-1])


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"image_size": 64}, {"image_size": 96}, "`image_size` is part of a built detector"),
        ({}, {"preset": "paper"}, "`preset` is part of"),
        ({}, {"box_loss": "giou"}, "`box_loss` is part of"),
        ({"augmentation": []}, {"flip": 0.0}, "`flip` is part of"),
        ({}, {"weights": keras.Sequential()}, "either `model` or `weights`"),
    ],
)
def test_settings_that_contradict_it_are_refused(options, settings, message, data, tmp_path):
    with pytest.raises(kdet.InputError, match=message):
        kdet.train(built(**options), data, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_model_that_could_not_be_reopened_is_refused_at_once(data, tmp_path):
    class Mine(keras.layers.ReLU): ...

    images = keras.Input((None, None, 3))
    backbone = keras.Model(images, tiny_backbone()(Mine()(images)))
    with pytest.raises(kdet.InputError, match=r"'Mine'.*register_keras_serializable") as error:
        kdet.train(backbone, data, tmp_path / "run")
    assert len(str(error.value)) < 300 and not (tmp_path / "run").exists()


def test_freezing_that_a_copy_would_lose_is_refused():
    model = built()
    model.get_backbone().layers[2].trainable = False
    assert len(copy_of(model).trainable_weights) == len(model.trainable_weights)
    model.network.get_layer("p3").trainable = False
    with pytest.raises(kdet.InputError, match="would not keep what you have frozen"):
        copy_of(model)


@pytest.mark.slow
def test_a_run_of_a_built_detector_resumes_and_leaves_it_alone(data, tmp_path, monkeypatch, capsys):
    def mine(gamma=1.5):
        loss = kdet.losses.MultiTaskLoss(kdet.losses.FocalLoss(gamma=gamma), kdet.losses.GIoULoss())
        backbone = kdet.as_backbone(tiny_application())
        return kdet.build("retinanet", CLASSES, "small", backbone, image_size=64, loss=loss)

    model, out = mine(), tmp_path / "run"
    before, settings = model.get_weights(), {"epochs": 2, "batch_size": 4, "freeze": 2}
    after_steps(monkeypatch, lambda _: signal.raise_signal(signal.SIGINT), (0, 1))
    with pytest.raises(KeyboardInterrupt):
        kdet.train(model, data, out, **settings)
    with pytest.raises(kdet.InputError, match="began with another model"):
        kdet.train(mine(gamma=2.0), data, out, resume=True, **settings)
    with pytest.raises(kdet.InputError, match="made in Python; give that model"):
        kdet.train(config=out / "config.yaml", out=tmp_path / "other")
    (out / "logs/time.json").write_text('{"seconds": 1000, "device": ""}')
    run = kdet.train(mine(), data, out, resume=True, **settings)

    assert "resuming after step 1" in capsys.readouterr().err
    assert all(map(np.array_equal, before, model.get_weights()))
    assert run.model.objective.class_loss.gamma == 1.5
    ours, theirs = (m.get_backbone().get_weights() for m in (run.model, model))
    assert np.array_equal(ours[0], theirs[0]) and not np.allclose(ours[-5], theirs[-5])
    config = yaml.safe_load((out / "config.yaml").read_text())
    assert (config["backbone"], config["weights"]) == ("keras_resnet_tiny", "given")
    assert config["learning_rate"] == pytest.approx(FINE_TUNING_RATE * 0.5**0.5)
    rows = csv.DictReader((out / "history.csv").read_text().splitlines())
    assert [row["epoch"] for row in rows] == ["1", "2"]
    assert (out / "report.html").exists() and len(list(out.glob("samples/*"))) == 3
    assert 1000 < kdet.compare_runs([out])[0]["seconds"] < 1600
