"""`inference.py --formats`: CPU milliseconds from an array to final boxes, on one core.

Without a model, the weights are random and the score threshold is 0, so NMS has the most work it
can have. Every layer that can be is in int8, which a trained model's accuracy may not allow.
"""

import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import kdet
from kdet.pipelines.images.canvas import fitted
from kdet.pipelines.inference.opening import Model
from kdet.pipelines.portable.formats import PORTABLE

FAMILIES = ("retinanet", "ssd300", "yolov3", "faster-rcnn-fpn")
ROUNDS = 9


def forms(model: kdet.Detector, canvas: np.ndarray, folder: Path) -> Iterator[tuple[str, Model]]:
    yield "keras", model
    yield "savedmodel", kdet.open_model(kdet.export(model, folder))
    for name, format in PORTABLE.items():
        file = Path(kdet.export(model, folder, name), format.file_name)
        yield name, kdet.open_model(file)
        file.write_bytes(format.for_writing().quantizer(file.read_bytes(), [canvas[None]])(0.0))
        yield f"{name} int8", kdet.open_model(file)


def cpu_milliseconds(model: Model, pixels: np.ndarray) -> float:
    start = time.process_time()
    kdet.predict(model, pixels, model.score_threshold)
    return 1000 * (time.process_time() - start)


def models(path: str | None) -> Iterator[kdet.Detector]:
    if path is not None:
        yield kdet.load_model(path)
        return
    for family in FAMILIES:
        for classes in (1, 80):
            names = [str(number) for number in range(classes)]
            yield kdet.build(family, names, "small", weights=None, score_threshold=0.0)


def main(photo: str, model_path: str | None, scratch: Path) -> None:
    # The runtimes take a thread for each core that they may use.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    pixels = np.asarray(Image.open(photo).convert("RGB").resize((640, 480)))
    for model in models(model_path):
        canvas = fitted(pixels, model.image_size, model.resize).pixels
        opened = dict(forms(model, canvas, scratch))
        # They take turns, so that a change in the machine's speed reaches all.
        rounds = [[cpu_milliseconds(m, pixels) for m in opened.values()] for _ in range(1 + ROUNDS)]
        medians = map(statistics.median, zip(*rounds[1:], strict=True))
        times = ", ".join(f"{name} {ms:.1f}" for name, ms in zip(opened, medians, strict=True))
        print(f"{model.name}, {model.image_size}, {len(model.class_names)}: {times}", flush=True)
