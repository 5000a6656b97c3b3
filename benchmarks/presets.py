"""Measure the sizes and latencies that `kdet models` shows: python presets.py PHOTO > FILE

FILE is cli/presets.csv. Each model has random weights and 6 classes. Its latency is the least CPU
time of three calls of `kdet.predict` on one core, with any selective search.
"""

import logging
import os
import sys

import keras
import numpy as np
from export_formats import cpu_milliseconds
from PIL import Image

import kdet
from kdet.detectors.catalog import MODELS


def measure(name: str, preset: str, pixels: np.ndarray) -> str:
    model = kdet.build(name, list("abcdef"), preset, weights=None)
    megabytes = 4 * model.network.count_params() / 1e6
    latencies = [cpu_milliseconds(model, pixels) for _ in range(4)]
    return f"{name},{preset},{megabytes:.0f},{min(latencies[1:]):.0f}"


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    photo = np.asarray(Image.open(sys.argv[1]).convert("RGB").resize((640, 480)))
    print("model,preset,megabytes,milliseconds")
    for name, presets in MODELS.items():
        for preset in presets:
            print(measure(name, preset, photo), flush=True)
            keras.utils.clear_session()
