"""`kdet.prepare_fit`, and AP from `fit` and `evaluate`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import kdet
from kdet.pipelines.training.model_setup import detector_for
from kdet.pipelines.training.optimizer import make_optimizer
from kdet.pipelines.training.settings import TrainConfig
from tests.helpers.datasets import write_blocks
from tests.helpers.support import tiny_backbone

CLASSES = ["cat", "dog", "élan"]
X = np.zeros((4, 32, 32, 3), "uint8")
Y = {"boxes": np.float32([[[4, 4, 24, 24]]] * 4), "labels": np.int32([[0]] * 4)}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("fit")
    return kdet.load_dataset(write_blocks(root, {"train": 8, "val": 4}, mottled=True))


def built(**options):
    return kdet.build("retinanet", CLASSES, "small", tiny_backbone(), **options)


def optimizer_settings(optimizer):
    return keras.saving.serialize_keras_object(optimizer.get_config() | {"name": ""})


def test_it_has_the_optimizer_the_sizes_and_the_validations_of_a_run(data):
    model = built()
    arguments = kdet.prepare_fit(model, data, batch_size=4, epochs=30)
    config = TrainConfig(model="retinanet", preset="small", batch_size=4, epochs=30)
    theirs, choices = detector_for(config, data, given=tiny_backbone())
    wanted = make_optimizer(config.completed(2, **choices), 60)
    assert type(model.optimizer) is type(wanted)
    assert optimizer_settings(model.optimizer) == optimizer_settings(wanted)
    assert arguments["x"].element_spec[0].shape == (4, *theirs.image_size, 3)
    assert (arguments["epochs"], len(arguments["x"])) == (30, 2)
    assert arguments["validation_freq"] == [*range(1, 30, 3), 30]


def test_own_batches_set_the_schedule():
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(2)
    model = built(image_size=32)
    for source, steps in ((batches, None), (batches.repeat(), 2)):
        arguments = kdet.prepare_fit(model, source, steps_per_epoch=steps, steps=40)
        assert (arguments["epochs"], arguments["steps_per_epoch"]) == (20, steps)
        schedule = model.optimizer.get_config()["learning_rate"]["config"]
        assert schedule["warmup_steps"] + schedule["decay_steps"] == 40
    for source, settings, message in (
        (batches.repeat(), {}, "give `steps_per_epoch`"),
        (batches.unbatch(), {"steps_per_epoch": 2}, "must be batches"),
        (batches, {"crop": 32}, "`crop` is for a dataset"),
        (batches, {"minutes": 1}, "`minutes` needs kdet.train"),
        (batches, {"epocs": 1}, "epocs: unknown setting"),
    ):
        with pytest.raises(kdet.InputError, match=message):
            kdet.prepare_fit(model, source, **settings)


def test_a_prepared_model_is_saved_without_its_optimizer(data, tmp_path):
    model = built()
    model.save(plain := tmp_path / "plain.keras")
    kdet.prepare_fit(model, data, flip=0.0)
    (optimizer := model.optimizer).build(model.trainable_weights)
    model.save(file := tmp_path / "model.keras")
    assert model.optimizer is optimizer and file.stat().st_size < 1.1 * plain.stat().st_size
    loaded = keras.saving.load_model(file)
    assert all(map(np.array_equal, loaded.get_weights(), model.get_weights()))
    assert loaded.image_size == model.image_size


@pytest.mark.slow
def test_fit_validates_and_ends_with_the_average(data):
    keras.utils.set_random_seed(0)
    model, seen = built(precision="float32"), {}
    settings = {"image_size": 64, "batch_size": 4, "learning_rate": 5e-3}
    arguments = kdet.prepare_fit(model, data, epochs=21, validate_every=10, **settings)

    def noting(moment):
        def note(number, logs):
            seen[moment] = [weight.numpy() for weight in watcher.model.trainable_weights][-2]
            if moment == "begin" and number == 11:  # the epoch after a validation
                seen["around"] = seen["begin"], seen["step"], seen["end"]

        return note

    watcher = keras.callbacks.LambdaCallback(
        on_epoch_begin=noting("begin"),
        on_train_batch_end=noting("step"),
        on_epoch_end=noting("end"),
    )
    arguments["callbacks"].append(watcher)
    history = model.fit(**arguments, verbose=0).history

    resumed, latest, validated = seen["around"]
    assert np.array_equal(resumed, latest) and not np.array_equal(validated, latest)
    assert_allclose(model.trainable_weights[-2].numpy(), seen["end"])
    assert len(history["val_AP"]) == 3 and history["val_AP50"][-1] > 0.2
    val = arguments["validation_data"]
    figures = model.evaluate(val, verbose=0, return_dict=True)
    assert list(figures)[-2:] == ["AP", "AP50"]
    assert figures == pytest.approx({name: history[f"val_{name}"][-1] for name in figures})
    wanted = kdet.MeanAveragePrecision(val).measure(model)
    assert model.evaluate(val, verbose=0)[3:] == [wanted["val_AP"], wanted["val_AP50"]]
    assert len(model.evaluate((batch for batch in val.as_numpy_iterator()), verbose=0)) == 3
