"""Time each interface, and what it adds to the network: python inference.py PHOTO [MODEL]

Without MODEL it times RetinaNet ResNet-50 with 80 classes. Its weights are random, and its score
threshold is 0, so that suppression gets every candidate and has the most work it can have.

With --formats it times every export format instead, for each family with 1 and 80 classes, or
for MODEL.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import export_formats
import numpy as np
import tensorflow as tf
from PIL import Image

import kdet
from kdet.pipelines.images.decoding import decode_in_graph
from kdet.pipelines.images.letterbox import letterbox
from kdet.pipelines.inference.postprocess import final_detections

SIZES = ((640, 480), (4000, 3000))
SECONDS = 30  # for the rounds of all interfaces together
MANY = 16


def milliseconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start)


def medians(functions: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """After a warm-up they take turns, so that a change in the machine's speed reaches all."""
    for function in functions.values():
        function()
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < end:
        rounds.append([*map(milliseconds, functions.values())])
    return dict(zip(functions, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def steps_around_the_network(model: kdet.Detector, paths: list[Path]) -> dict[str, float]:
    """Timed apart, because they are smaller than the noise in the network's time."""

    @tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
    def prepare(encoded: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return letterbox(decode_in_graph(encoded).pixels, model.image_size, model.resize)

    steps = {
        f"{path.stem}: decode and resize": partial(prepare, tf.constant(path.read_bytes()))
        for path in paths
    }
    pixels, extent, size = (part[None] for part in prepare(paths[0].read_bytes()))
    suppress = tf.function(final_detections, autograph=False)
    limits = (model.score_threshold, model.nms_threshold, model.max_detections)
    steps["NMS"] = partial(suppress, model.shortlist(pixels), extent, size, *limits)
    return medians(steps, 2)


def main(photo: str, model_path: str | None, scratch: Path) -> None:
    if model_path is None:
        names = [str(number) for number in range(80)]
        model = kdet.build("retinanet", names, weights=None, score_threshold=0.0)
        model.save(model_path := str(scratch / "model.keras"))
    model = kdet.load_model(model_path)
    exported = tf.saved_model.load(kdet.export(model, scratch / "export"))
    paths = [scratch / "{}x{}.jpg".format(*size) for size in SIZES]
    for path, size in zip(paths, SIZES, strict=True):
        Image.open(photo).convert("RGB").resize(size).save(path, quality=90)
    small, serve = paths[0], exported.signatures

    network = tf.function(model.network, autograph=False)
    canvas = letterbox(np.asarray(Image.open(small)), model.image_size, model.resize).pixels
    calls = {"network alone": partial(network, tf.cast(canvas[None], tf.float32))}
    for path in paths:
        encoded = tf.constant([path.read_bytes()])
        calls[f"{path.stem}: serving_default"] = partial(serve["serving_default"], encoded)
        calls[f"{path.stem}: kdet.predict"] = partial(kdet.predict, model, path)
    for name in ("pixels", "object_detection"):
        calls[f"{small.stem}: {name}"] = partial(
            serve[name], tf.constant(np.asarray(Image.open(small))[None])
        )
    times = medians(calls, SECONDS)
    alone = times["network alone"]

    print(f"{model.name} at {model.image_size}, batch 1: ms per image, and against the network")
    for name, taken in times.items():
        print(f"{name:44}{taken:9.1f}{taken / alone - 1:+9.1%}", flush=True)
    for name, taken in steps_around_the_network(model, paths).items():
        print(f"{name + ', by itself':44}{taken:9.1f}{taken / alone:9.1%}", flush=True)
    many = partial(kdet.predict, model, [small] * MANY)
    kdet.predict(model, [small] * (MANY // 2))  # compiles for a full batch
    print(f"{f'{small.stem}: kdet.predict of {MANY}':44}{milliseconds(many) / MANY:9.1f}")
    command = [sys.executable, "-m", "kdet", "predict", model_path, str(small), "--json"]
    run = partial(subprocess.run, command, check=True, capture_output=True)
    print(f"{f'{small.stem}: the command, with start-up':44}{milliseconds(run):9.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo")
    parser.add_argument("model", nargs="?", help="any but rcnn and fast-rcnn")
    parser.add_argument("--formats", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = export_formats.main if arguments.formats else main
        run(arguments.photo, arguments.model, Path(folder))
