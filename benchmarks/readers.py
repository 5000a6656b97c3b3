"""Time each labelling tool's reader at a usual size and ten times that.

From the repository's root: python -m benchmarks.readers [IMAGES]

The time is that of recognising and reading the labels. The scan of the images is the same for
every format, and datasets.py times it.
"""

import gc
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from kdet.pipelines.datasets.formats.annotations import read_annotations
from kdet.pipelines.datasets.problems import Problems
from tests.helpers.support import random_boxes
from tests.helpers.tool_exports import EXPORTS, write_parquet

BOXES = 7  # in an image


def write_stand_in(path: Path, height: int, width: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"not decoded")


def seconds_to_read(write, images: int) -> float:
    boxes = random_boxes(np.random.default_rng(0), images, BOXES).astype(float).round(2).tolist()
    content = {"train": {}, "val": {}}
    for n, own in enumerate(boxes):
        objects = [(k % 3, box) for k, box in enumerate(own)]
        content["train" if n % 5 else "val"][f"{n:06}"] = (120, 120, objects)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KDET_CACHE"] = str(Path(folder, "cache"))
        root, problems = write(Path(folder, "set"), content, write_stand_in), Problems()
        start = time.process_time()
        splits = read_annotations(root, problems)[1].splits
        seconds = time.process_time() - start
    assert sum(len(e.objects) for part in splits.values() for e in part.entries) == images * BOXES
    return seconds


if __name__ == "__main__":
    gc.disable()  # as loading a dataset does
    usual = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    for name, writer in (EXPORTS | {"Parquet": write_parquet}).items():
        small, large = (seconds_to_read(writer, count) for count in (usual, 10 * usual))
        print(f"{name}: CPU {small:.2f} s and {large:.2f} s, {large / small:.1f} times", flush=True)
