"""A model keeps the scale of the 16-bit pictures that it trained on."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import kdet
from kdet.pipelines.images.decoding import decode_in_graph
from tests.helpers.datasets import write
from tests.helpers.support import tiny_backbone

GREY = np.random.default_rng(0).integers(0, 256, (64, 64), "uint8")
DEEP = GREY.astype("uint16") * 16


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """A dataset of 12-bit pictures, and a model that has been given its training images."""
    root = tmp_path_factory.mktemp("deep")
    for split, names in (("train", "a"), ("val", "az")):
        Image.fromarray(DEEP + (split == "val")).save(root / f"{split}.png")
        write(root / f"{split}.csv", "".join(f"{split}.png,5,5,40,40,{name}\n" for name in names))
    keras.utils.set_random_seed(0)
    model = kdet.build("yolov3-tiny", ["a"], "small", tiny_backbone(), None, 64, multi_scale=False)
    return root, model, kdet.batches(root, "train", model, 1)


def test_training_chooses_the_scale_and_the_model_stores_it(scene):
    _, model, batches = scene
    assert_array_equal(next(iter(batches))[0][0, ..., 0], GREY)
    assert model.rebuilt().bit_depth == 12


def test_prediction_and_exports_use_it(scene, tmp_path):
    root, model, _ = scene
    Image.fromarray(GREY).save(plain := tmp_path / "plain.png")
    expected, *others = kdet.predict(model, [plain, root / "val.png", Image.fromarray(DEEP)], 0.0)
    for found in others:
        assert_allclose(found.scores, expected.scores, rtol=1e-6)
        assert_array_equal(found.draw(), expected.draw())
    for file in (plain, root / "val.png"):
        decoded = decode_in_graph(tf.constant(file.read_bytes()), model.bit_depth)
        assert_array_equal(decoded.pixels[..., 0], GREY)


def test_evaluation_leaves_out_classes_that_the_model_lacks(scene, caplog):
    root, model, _ = scene
    assert list(kdet.evaluate(model, root, batch_size=3)["per_class"]) == ["a"]
    assert "does not have its classes 'z', so their boxes are left out" in caplog.text
