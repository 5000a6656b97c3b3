"""What a GPU runs by default, bfloat16 under XLA, against float32 without it."""

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

import kdet
from kdet.detectors.catalog import find_preset
from kdet.pipelines.training.loop.steps import step_for
from tests.helpers.support import random_boxes, require_imagenet

pytestmark = [pytest.mark.one_backend, pytest.mark.slow]

STEPS = 2
RNG = np.random.default_rng(0)
Y = {
    "boxes": random_boxes(RNG, 4, 3, extent=50.0) + np.float32([0, 0, 12, 12]),
    "labels": np.int32([[0, 1, 0], [1, 1, -1], [1, 0, -1], [0, -1, -1]]),
}
X = RNG.integers(0, 90, (4, 64, 96, 3), dtype="uint8")
for image, row in np.argwhere(Y["labels"] >= 0):
    x1, y1, x2, y2 = Y["boxes"][image, row].astype(int)
    X[image, y1:y2, x1:x2, Y["labels"][image, row]] = 255
PROPOSALS = np.concatenate([Y["boxes"], random_boxes(RNG, 4, 21, extent=64.0)], axis=1)
TABLE = RNG.random(10_007, "float32")


def from_a_table(shape, dtype, seed):
    """XLA has a generator of its own, so the two runs would see different augmentation."""
    first = ops.sum(ops.cast(seed.next() % 1000, "int32")) * 97
    places = first + ops.arange(ops.prod(ops.stack(list(shape))), dtype="int32")
    return ops.reshape(ops.take(TABLE, places % len(TABLE)), shape)


def trained(name, preset, backbone, precision, xla):
    """The losses of each step, and the running mean of the gradients."""
    keras.utils.set_random_seed(0)
    options = {"precision": precision, "multi_scale": False}
    model = kdet.build(name, ["a", "b"], preset, backbone, image_size=(64, 96), **options)
    assert model.augmentation
    model.compile(keras.optimizers.AdamW(find_preset(name, "paper").learning_rate / 10))
    model.optimizer.build(model.trainable_weights)
    model.jit_compile = xla
    step = step_for(model)
    x = {"images": X, "proposals": PROPOSALS} if model.search_size else X
    losses = np.array([step((x, Y)) for _ in range(STEPS)])
    means = [np.ravel(v) for v in model.optimizer.variables if v.name.endswith("momentum")]
    return losses, np.concatenate(means)


@pytest.mark.parametrize(
    ("name", "preset", "backbone"),
    [
        ("retinanet", "paper", "resnet18"),
        ("ssd300", "small", "mobilenetv3"),
        ("yolov3-spp", "small", "resnet18"),
        ("fast-rcnn", "small", "resnet18"),
        ("faster-rcnn-fpn", "small", "resnet18"),
    ],
)
def test_bfloat16_under_xla_follows_float32(name, preset, backbone, monkeypatch):
    require_imagenet(backbone)
    monkeypatch.setattr(keras.random, "uniform", from_a_table)
    exact, exact_gradients = trained(name, preset, backbone, "float32", xla=False)
    rough, rough_gradients = trained(name, preset, backbone, "mixed_bfloat16", xla=True)
    assert not np.array_equal(rough, exact)
    assert_allclose(rough, exact, rtol=0.05)
    assert np.corrcoef(rough_gradients, exact_gradients)[0, 1] > 0.8
