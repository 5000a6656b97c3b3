"""Time a model through Python, the SavedModel and the CLI: python inference.py MODEL PHOTO"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

import kdet

MANY = 64


def report(name: str, function: Callable[[], object], images: int = 1, repeats: int = 9) -> None:
    function()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    print(f"{name:42}{1000 * statistics.median(seconds) / images:8.1f} ms per image", flush=True)


def main(model_path: str, photo: str, scratch: Path) -> None:
    model = kdet.load_model(model_path)
    exported = tf.saved_model.load(kdet.export(model, scratch / "export"))
    serve = exported.signatures["serving_default"]
    pixels = np.zeros((1, *model.image_size, 3), "uint8")
    report("network alone", partial(model.network.predict_on_batch, pixels))
    for size in ((640, 480), (4000, 3000)):
        path = scratch / "{}x{}.jpg".format(*size)
        Image.open(photo).resize(size).save(path, quality=90)
        encoded = tf.constant([path.read_bytes()])
        report(f"{path.stem}: SavedModel", partial(serve, image_bytes=encoded))
        report(f"{path.stem}: kdet.predict", partial(kdet.predict, model, path))
        report(
            f"{path.stem}: kdet.predict of {MANY}",
            partial(kdet.predict, model, [path] * MANY),
            MANY,
            1,
        )
        command = [sys.executable, "-m", "kdet", "predict", model_path, str(path), "--json"]
        run = partial(subprocess.run, command, check=True, capture_output=True)
        report(f"{path.stem}: the command, with start-up", run, repeats=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], sys.argv[2], Path(folder))
