"""Time each `small` model as classes and boxes grow: python scaling.py [MODEL...]

Weights are random and the score threshold is 0, so NMS has all the work that it can have. A step
is of 4 images; the rest is one image. Times are the least of three calls after the first.
"""

import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

import kdet
from kdet.detectors.catalog import MODELS
from kdet.networks.backbones.table import NETWORKS

BATCH = 4
CASES = ((1, 5), (80, 500), (1000, 5))  # classes and boxes


def milliseconds(function: Callable[[], object]) -> float:
    marks = []
    for _ in range(4):
        function()
        marks.append(time.perf_counter())
    return 1000 * min(np.diff(marks))


def command_seconds(*arguments: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "kdet", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def random_boxes(images: int, count: int, side: int) -> np.ndarray:
    rng = np.random.default_rng(count)
    corner = rng.uniform(0, 0.8 * side, (images, count, 2))
    return np.float32(np.dstack([corner, corner + rng.uniform(0.03, 0.2, corner.shape) * side]))


def small_model(name: str, classes: int, **options: Any) -> kdet.Detector:
    backbone = NETWORKS[MODELS[name]["small"].backbone](True)
    options |= {"freeze": 2, "multi_scale": False}
    return kdet.build(name, [*map(str, range(classes))], "small", backbone, None, **options)


def batch_for(model: kdet.Detector, images: int, boxes: int) -> tuple[Any, dict[str, np.ndarray]]:
    side, rng = model.image_size[0], np.random.default_rng(0)
    pixels = rng.integers(0, 256, (images, side, side, 3), dtype="uint8")
    labels = rng.integers(0, len(model.class_names), (images, boxes))
    return pixels, {"boxes": random_boxes(images, boxes, side), "labels": labels}


def row(name: str, classes: int, boxes: int, scratch: Path) -> str:
    model = small_model(name, classes, score_threshold=0.0)
    x, y = batch_for(model, BATCH, boxes)
    Image.fromarray(x[0, :8, :8]).resize((640, 480)).save(photo := scratch / "photo.jpg")
    request = {"image_bytes": tf.constant([photo.read_bytes()])}
    if model.search_size:
        x = {"images": x, "proposals": random_boxes(BATCH, model.max_proposals, x.shape[1])}
        request["proposals"] = tf.constant(x["proposals"][:1])
    model.save(file := scratch / "model.keras")

    predict = milliseconds(lambda: kdet.predict(model, photo, score=0))
    text = f"{name:16}{classes:8}{boxes:6}{predict:12.0f}"
    model.compile(keras.optimizers.SGD(0.0))
    text += f"{milliseconds(lambda: model.train_on_batch(x, y)):9.0f}"
    if classes < 1000:
        return text
    text += f"{command_seconds('predict', file, photo, '--json'):16.1f}"
    text += f"{command_seconds('export', file, '--out', scratch / name):15.1f}"
    export = tf.saved_model.load(scratch / name / "1")
    return text + f"{milliseconds(lambda: export.signatures['serving_default'](**request)):15.0f}"


if __name__ == "__main__":
    logging.getLogger("kdet").setLevel(logging.ERROR)
    columns = "predict ms  step ms  kdet predict s  kdet export s  SavedModel ms"
    print("model            classes boxes ", columns)
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            for case in CASES:
                print(row(name, *case, Path(folder)), flush=True)
