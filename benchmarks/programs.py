"""A `paper` model's training step or prediction, as the StableHLO that a backend gives to XLA.

Each has 80 classes and random weights, and takes a batch of 8 with its boxes padded to 100.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import keras
import numpy as np
from workloads import CLASSES, PADDED_BOXES

import kdet
from kdet.backend import cpu
from kdet.detectors.base import Detector
from kdet.detectors.catalog import find_preset
from kdet.pipelines.training.loop.steps import jax_state, jax_step, tensorflow_step
from kdet.pipelines.training.optimizer import make_optimizer
from kdet.pipelines.training.settings import IMAGES_PER_DEVICE, TrainConfig
from kdet.weights import timm

STEPS_PER_EPOCH = 1000  # it only sets constants in the schedule


def built(name: str, preset: str) -> Detector:
    """Built as for pretrained weights, which decide what is frozen. They are not fetched."""
    classes = [str(number) for number in range(CLASSES)]
    with (
        mock.patch("kdet.weights.pretrained.timm") as stub,
    ):
        stub.REPOSITORIES = timm.REPOSITORIES
        return kdet.build(name, classes, preset, precision="mixed_bfloat16")


def add_optimizer(model: Detector) -> None:
    rate = find_preset(model.name, "paper").learning_rate
    config = TrainConfig(model=model.name).completed(STEPS_PER_EPOCH, rate)
    model.compile(make_optimizer(config, config.epochs * STEPS_PER_EPOCH), jit_compile=True)
    model.optimizer.build(model.trainable_variables)


def inputs(model: Detector, size: tuple[int, int]) -> Any:
    images = np.zeros((IMAGES_PER_DEVICE, *size, 3), "uint8")
    if not model.search_size:
        return images
    proposals = np.zeros((IMAGES_PER_DEVICE, model.max_proposals, 4), "float32")
    return {"images": images, "proposals": proposals}


def truth() -> dict[str, np.ndarray]:
    """Every key that `kdet train` feeds. XLA would drop the work on ignored regions otherwise."""
    rows = (IMAGES_PER_DEVICE, PADDED_BOXES)
    return {
        "boxes": np.zeros((*rows, 4), "float32"),
        "labels": np.zeros(rows, "int32"),
        "crowd": np.zeros(rows, "bool"),
        "difficult": np.zeros(rows, "bool"),
        "extent": np.zeros((IMAGES_PER_DEVICE, 2), "float32"),
        "image_label": np.zeros(IMAGES_PER_DEVICE, "int32"),
    }


def tracer(name: str, task: str) -> Callable[[], str]:
    """Build MODEL or MODEL:PRESET, and give a function that traces its "train" or "predict"."""
    name, _, preset = name.partition(":")
    model = built(name, preset or "paper")
    if task == "train":
        add_optimizer(model)
        arguments = [inputs(model, model.training_sizes()[-1]), truth()]
    else:
        arguments = [inputs(model, model.image_size)]
    trace = from_jax if keras.backend.backend() == "jax" else from_tensorflow
    return partial(trace, model, task, arguments)


def from_tensorflow(model: Detector, task: str, arguments: list[Any]) -> str:
    import tensorflow as tf

    if task == "train":
        function = tensorflow_step(model)
    else:
        function = tf.function(lambda x: model.call(x), jit_compile=True, autograph=False)
    tensors = tf.nest.map_structure(tf.constant, arguments)
    # kdet leaves out its workarounds for CPUs when it sees a GPU.
    with mock.patch.object(tf.config, "get_visible_devices", return_value=["GPU"]):
        assert not cpu.is_in_use()
        text = function.experimental_get_compiler_ir(*tensors)(stage="stablehlo")
    # StableHLO has no copy. A conversion to the same type does as well, since XLA adds its own.
    return text.replace("= mhlo.copy ", "= stablehlo.convert ")


def from_jax(model: Detector, task: str, arguments: list[Any]) -> str:
    import jax

    def predict(variables: tuple[list[Any], ...], x: Any) -> Any:
        return model.stateless_call(*variables, x)[0]

    if task == "train":
        traced = jax_step(model).trace(jax_state(model), *arguments)
    else:
        groups = (model.trainable_variables, model.non_trainable_variables)
        variables = tuple([variable.value for variable in group] for group in groups)
        traced = jax.jit(predict).trace(variables, *arguments)
    return traced.lower(lowering_platforms=("cuda",)).as_text()
