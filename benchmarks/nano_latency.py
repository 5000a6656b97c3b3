"""The `nano` RetinaNet against YOLO26n in ONNX Runtime, in CPU milliseconds on one core.

Both have random weights, six classes and a picture of 320 px, compute in float32 and give final
boxes. YOLO26n needs no NMS for that. kdet's file has a score threshold of 0, which is its slowest.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", ORT_DISABLE_TELEMETRY="1")

import numpy as np
import onnxruntime
import torch
from ultralytics.nn.tasks import DetectionModel

import kdet

CLASSES, SIDE, ROUNDS = 6, 320, 200


def yolo26n(folder: Path) -> Path:
    model = DetectionModel("yolo26n.yaml", nc=CLASSES, verbose=False).eval().fuse(verbose=False)
    model.model[-1].export, model.model[-1].format = True, "onnx"
    file = folder / "yolo26n.onnx"
    torch.onnx.export(model, (torch.rand(1, 3, SIDE, SIDE),), file, opset_version=17, dynamo=False)
    return file


def nano(folder: Path, **options: object) -> Path:
    names = [str(number) for number in range(CLASSES)]
    model = kdet.build("retinanet", names, "nano", weights=None, score_threshold=0.0, **options)
    for weight in model.network.weights:  # or the export would drop every scale of 1 and bias of 0
        weight.assign_add(np.full(weight.shape, 1e-3, weight.dtype))
    return Path(kdet.export(model, folder, "onnx"), "model.onnx")


def compare(files: dict[str, Path]) -> None:
    """They take turns, so that a change in the machine's speed reaches all."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    pixels = np.random.default_rng(0).integers(0, 256, (1, SIDE, SIDE, 3), dtype="uint8")
    planes = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) / 255, "float32")
    sessions = {name: onnxruntime.InferenceSession(file, options) for name, file in files.items()}
    seconds: dict[str, list[float]] = {name: [] for name in files}
    for _ in range(ROUNDS):
        for name, session in sessions.items():
            (images,) = session.get_inputs()
            start = time.thread_time()
            session.run(None, {images.name: pixels if "uint8" in images.type else planes})
            seconds[name].append(time.thread_time() - start)
    for name, file in files.items():
        median, size = statistics.median(seconds[name]), file.stat().st_size
        print(f"{name}: {1000 * median:.1f} ms, {size / 1e6:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare({"YOLO26n": yolo26n(Path(scratch)), "nano": nano(Path(scratch))})
