"""The last part of speed.py: the `paper` RetinaNet on a real dataset, without TensorFlow.

The model, the recipe, the step and the running ahead are those of `kdet train`. Pillow and NumPy
stand in for tf.data, only the end is validated, and nothing is saved.
"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from parts import wait_for_turn
from PIL import Image
from workloads import as_dataset

import kdet
from kdet.detectors.catalog import find_preset
from kdet.ops.types import FILL, PADDING
from kdet.pipelines.datasets.records import Record
from kdet.pipelines.training.loop.run_ahead import RunAhead
from kdet.pipelines.training.loop.steps import step_for
from kdet.pipelines.training.optimizer import make_optimizer
from kdet.pipelines.training.settings import IMAGES_PER_DEVICE, TrainConfig
from kdet.weights.scales import amplify_weak_maps, even_out_kernels


def arrays(records: Sequence[Record], canvas: tuple[int, int]) -> tuple[np.ndarray, dict[str, Any]]:
    slots = max(len(record.truth.labels) for record in records)
    x = np.full((len(records), *canvas, 3), FILL, "uint8")
    boxes = np.zeros((len(records), slots, 4), "float32")
    labels = np.full((len(records), slots), PADDING, "int32")
    for row, record in enumerate(records):
        scale = min(np.divide(canvas, record.size))
        height, width = (round(side * scale) for side in record.size)
        x[row, :height, :width] = Image.open(record.path).convert("RGB").resize((width, height))
        boxes[row, : len(record.truth.labels)] = record.truth.boxes * scale
        labels[row, : len(record.truth.labels)] = record.truth.labels
    return x, {"boxes": boxes, "labels": labels}


def shuffled(x: np.ndarray, y: dict[str, Any], steps: int) -> Iterator[Any]:
    rng = np.random.default_rng(0)
    while True:
        for rows in np.resize(rng.permutation(len(x)), (steps, IMAGES_PER_DEVICE)):
            yield x[rows], {key: values[rows] for key, values in y.items()}


def train(data: str, backbone: str, weights: str, side: int, epochs: int | None) -> str:
    """The canvas has the shape of a 4:3 photo, as BCCD's are."""
    began, dataset = time.perf_counter(), kdet.load_dataset(data)
    keras.utils.set_random_seed(0)
    canvas = (32 * math.ceil(side * 3 / 4 / 32), side)
    model = kdet.build("retinanet", dataset.class_names, "paper", backbone, weights, canvas)
    kdet.check_anchors(model, dataset)
    amplify_weak_maps(model.get_backbone())
    preset = find_preset("retinanet", "paper")
    even_out_kernels(model.network, preset.kernel_rms)
    x, y = arrays(dataset.split("train"), canvas)
    per_epoch = math.ceil(len(x) / IMAGES_PER_DEVICE)
    config = TrainConfig(model="retinanet", epochs=epochs).completed(
        per_epoch, preset.learning_rate
    )
    steps = config.epochs * per_epoch
    model.compile(make_optimizer(config, steps))
    model.optimizer.build(model.trainable_weights)
    validation = arrays(dataset.split("val"), canvas)
    model.predict_on_batch(validation[0][:IMAGES_PER_DEVICE])

    step = step_for(model)
    ahead = RunAhead(step, step.placed(as_dataset(shuffled(x, y, per_epoch))))
    ahead.start_step()
    stretches = [ahead.read()]
    setting_up = time.perf_counter() - began
    wait_for_turn()
    for number in range(2, steps + 1):
        ahead.start_step()
        if ahead.is_due() or number % per_epoch == 0:
            stretches.append(ahead.read())
    step.sync()
    model.optimizer.finalize_variable_values(model.trainable_weights)

    figures = kdet.MeanAveragePrecision(validation).measure(model)
    seconds = sum(stretch.seconds for stretch in stretches[1:])
    starved = sum(stretch.starved for stretch in stretches[1:])
    return (
        f"{keras.backend.backend()}, {model.dtype_policy.name}: AP {figures['val_AP']:.3f}, "
        f"AP50 {figures['val_AP50']:.3f}, loss {stretches[0].losses[0, 0]:.2f} to "
        f"{stretches[-1].losses[:, 0].mean():.2f}; {steps} steps in {seconds:.0f} s "
        f"({starved / seconds:.0%} waiting for data), after {setting_up:.0f} s to start"
    )
