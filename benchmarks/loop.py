"""What `kdet train` costs beside its network: python loop.py overhead|writes DATASET

overhead: milliseconds for each step of a network that computes nothing, epochs' ends included.
writes: what the default `paper` RetinaNet run writes, if its steps take 15 ms as on a large GPU and
each validation is the best so far. Its steps and its validations' predictions are stand-ins.
"""

import argparse
import itertools
import re
import tempfile
import time
import timeit
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any
from unittest import mock

import keras
from keras import ops

import kdet
from kdet.ops.types import Batch, Tensor
from kdet.pipelines.feeding.batches import feed_for
from kdet.pipelines.training.cluster import Cluster
from kdet.pipelines.training.loop.fitting import Fitting
from kdet.pipelines.training.loop.steps import step_for
from kdet.pipelines.training.optimizer import make_optimizer
from kdet.pipelines.training.run_folder import RunFolder
from kdet.pipelines.training.settings import IMAGES_PER_DEVICE, TrainConfig

CANVASES = [(64, 64), (480, 640)]
FEW, MANY = 10, 160  # epochs; the difference leaves out the start and the end of a run
STEP_SECONDS = 0.015


class Free(kdet.Detector):
    """One weight, which learns the mean of the boxes."""

    loss_names = ("class_loss", "box_loss")

    def loss_terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        error = ops.square(self.network.weights[0][0, 0] - ops.mean(batch.boxes))
        return dict.fromkeys(self.loss_names, error)


def free_model(dataset: Any, canvas: tuple[int, int]) -> Free:
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    return Free(network, dataset.class_names, canvas, augmentation=[], precision="float32")


def bare_seconds(dataset: Any, canvas: tuple[int, int]) -> float:
    """Of one call of the step with its optimizer, on a batch that is at hand."""
    model = free_model(dataset, canvas)
    model.compile(make_optimizer(TrainConfig(model="retinanet").completed(100, 1e-3), 4000))
    model.optimizer.build(model.trainable_weights)
    step = step_for(model)
    step(batch := next(step.placed(kdet.batches(dataset, "train", model))))
    return timeit.timeit(lambda: step(batch), number=4000) / 4000


def seconds_for(epochs: int, dataset: Any, canvas: tuple[int, int]) -> tuple[float, int]:
    model = free_model(dataset, canvas)
    feed = feed_for(dataset, "train", model)
    per_epoch = -(-len(feed) // IMAGES_PER_DEVICE)
    config = TrainConfig(model="retinanet", epochs=epochs).for_devices(1).completed(per_epoch, 1e-3)
    with tempfile.TemporaryDirectory() as folder, Path(folder, "screen").open("w") as screen:
        run, began = Fitting(config, dataset, RunFolder(Path(folder)), Cluster()), time.monotonic()
        with redirect_stderr(screen):
            run.fit(model, feed, stage=1)  # which is not validated
        return time.monotonic() - began, epochs * per_epoch


def overhead(data: str) -> None:
    dataset = kdet.load_dataset(data)
    for canvas in CANVASES:
        _, short, long = (seconds_for(epochs, dataset, canvas) for epochs in (1, FEW, MANY))
        pace = (long[0] - short[0]) / (long[1] - short[1])
        added = pace - bare_seconds(dataset, canvas)
        size = "{}x{} px".format(*canvas)
        print(
            f"{size}: {1000 * pace:.2f} ms, of which the loop adds {1000 * added:.2f}", flush=True
        )


def writes(data: str) -> None:
    def written() -> int:
        return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])

    def step(*_: Any) -> list[float]:
        marks.append(time.monotonic())
        time.sleep(STEP_SECONDS)
        return [1.0, 0.5, 0.5]

    def validate(*_: Any) -> dict[str, float]:
        return {"val_AP": len(marks) / 1e6}

    marks: list[float] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("kdet.pipelines.training.loop.steps.TensorFlowStep.__call__", step),
        mock.patch.object(kdet.MeanAveragePrecision, "measure", validate),
    ):
        before = written()
        kdet.train("retinanet", data, Path(folder, "run"))
        print(f"{(written() - before) / 1e9:.2f} GB written")
    stalls = sum(b - a - STEP_SECONDS for a, b in itertools.pairwise(marks))
    print(f"{len(marks)} steps of {1000 * STEP_SECONDS:.0f} ms had {stalls:.1f} s between them")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=("overhead", "writes"))
    parser.add_argument("data")
    arguments = parser.parse_args()
    {"overhead": overhead, "writes": writes}[arguments.check](arguments.data)
