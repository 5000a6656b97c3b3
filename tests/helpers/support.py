"""Helpers that several test files share."""

import importlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def unavailable(reason):
    (pytest.fail if os.environ.get("KDET_TEST_STRICT") else pytest.skip)(reason)


def reference_installed(module):
    if importlib.util.find_spec(module.split(".")[0]) is None:
        unavailable(f"compares against {module}, which `make references` installs")


def reference(module):
    """Import part of torch, torchvision or timm."""
    reference_installed(module)
    # Triton, which torch imports if it can, crashes beside TensorFlow's copy of LLVM.
    sys.modules.setdefault("triton", None)
    return importlib.import_module(module)


def python(*arguments, executable=sys.executable, cwd=None, **environment):
    """Run a fresh interpreter and return what it printed."""
    done = subprocess.run(
        [executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **environment},
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def random_boxes(rng, *shape, extent=100.0):
    corner = rng.uniform(0, extent * 0.7, (*shape, 2))
    size = rng.uniform(extent * 0.03, extent * 0.5, (*shape, 2))
    return np.concatenate([corner, corner + size], axis=-1).astype("float32")


def iou(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def as_numpy(tensors):
    import keras

    return keras.tree.map_structure(keras.ops.convert_to_numpy, tensors)


def gradient(function, point):
    """Of the sum of `function`, on whichever backend is in use."""
    import keras

    if keras.backend.backend() == "jax":
        import jax

        return np.asarray(jax.grad(lambda x: function(x).sum())(point))
    import tensorflow as tf

    point = tf.constant(point)
    with tf.GradientTape() as tape:
        tape.watch(point)
        value = function(point)
    return tape.gradient(value, point).numpy()


def tiny_backbone(frozen_norm=False):
    """Five convolutions with random weights, which keep a test quick."""
    import keras

    from kdet.networks.conv_norm import ConvNorm

    images = keras.Input((None, None, 3))
    x, features = keras.layers.Rescaling(1 / 255)(images), {}
    for level, width in enumerate((8, 16, 32, 32, 64), start=1):
        x = features[f"C{level}"] = keras.layers.ReLU()(ConvNorm(width, 3, 2, frozen_norm)(x))
    return keras.Model(images, features, name="tiny")


def backbone_file(folder):
    """For `weights`."""
    import keras

    keras.utils.set_random_seed(0)
    tiny_backbone().save(file := folder / "backbone.keras")
    return file


def require_imagenet(backbone):
    from kdet import InputError
    from kdet.weights.timm import REPOSITORIES, download

    try:
        return download(REPOSITORIES[backbone])
    except InputError:
        unavailable("needs ImageNet weights from the Hugging Face hub")


def tiny_application(name="resnet_tiny", size=32):
    """A trained-looking classifier with the oddities of `keras.applications`."""
    import keras
    from keras import layers

    x = images = keras.Input((size, size, 3))
    for level in range(1, 6):
        x = layers.ZeroPadding2D(1)(x)
        x = layers.Conv2D(8, 3, 2, name=f"conv{level}")(x)
        x = layers.ReLU(name=f"stage{level}")(layers.BatchNormalization(scale=level > 1)(x))
    x = layers.Dense(4)(layers.Flatten()(x))
    network = keras.Model(images, x, name=name)
    give_statistics(network)
    return network


def give_statistics(network):
    """As if it had been trained."""
    rng = np.random.default_rng(0)
    for weight in network.weights:
        if weight.name in ("moving_mean", "mean", "bias"):
            weight.assign(rng.uniform(-0.1, 0.1, weight.shape))
        elif weight.name in ("moving_variance", "variance"):
            weight.assign(rng.uniform(0.8, 1.2, weight.shape))
    for layer in network.layers:
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()
