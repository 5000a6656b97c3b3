"""Write a format version's runs and export: python -m tests.stored.make_runs tests/stored/VERSION

The archive also has models with the options that make.py leaves at their defaults.
"""

import json
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np

import kdet
from tests.helpers.datasets import write_blocks
from tests.helpers.runs import saved_step, start
from tests.stored.make import inputs, tiny

WORK = Path("/tmp/stored")  # a run's settings hold absolute paths
TRUTH = {"boxes": np.float32([[[4, 4, 30, 40], [30, 36, 56, 62]]]), "labels": np.int32([[0, 1]])}
VARIANTS = {
    "retinanet-paper": ("retinanet", {"preset": "paper"}),
    "retinanet-torchvision": ("retinanet", {"preset": "paper", "torchvision": True}),
    "retinanet-anchors": ("retinanet", {"anchor_size": 12.0, "anchor_ratios": (0.3, 1.5)}),
    "ssd512-torchvision": ("ssd512", {"width": 1 / 64, "torchvision": True, "scales": "voc"}),
    "fpn-torchvision": ("faster-rcnn-fpn", {"torchvision": True, "pooling": "unaligned"}),
}


def detections(model, image):
    (found,) = kdet.predict(model, image, score=0.0)
    return {key: values.tolist() for key, values in found.detections._asdict().items()}


def write_runs():
    write_blocks(WORK / "data", {"train": 8, "val": 2}, mottled=True)
    tiny("retinanet").save(weights := WORK / "start.keras")
    (settings := WORK / "settings.yaml").write_text("precision: float32\ncheckpoint_minutes: 0\n")
    common = ("--preset", "small", "--data", WORK / "data", "--weights", weights)
    common += ("--epochs", 12, "--batch-size", 2, "--config", settings)
    assert start(*common, "--out", WORK / "finished").wait() == 0
    run = start(*common, "--out", WORK / "unfinished")
    while saved_step(WORK / "unfinished") < 30:
        time.sleep(0.002)
    run.send_signal(signal.SIGTERM)
    assert run.wait() != 0
    kdet.export(WORK / "finished", WORK / "export")
    for path in (weights, settings, WORK / "finished/report.html"):
        path.unlink()
    for folder in ("finished/logs", "finished/samples", "unfinished/logs"):
        shutil.rmtree(WORK / folder)


if __name__ == "__main__":
    WORK.mkdir()
    write_runs()
    image = WORK / "data/images/val/val00.jpg"
    expected = {name: detections(WORK / name, image) for name in ("finished", "export")}
    for file, (name, options) in VARIANTS.items():
        model = tiny(name, precision="float32", **options)
        model.save(WORK / f"{file}.keras")
        expected[f"{file}.keras"] = detections(model, image)
        loss = model.compute_loss(inputs(model), TRUTH, training=False)
        expected[f"{file}.keras"]["loss"] = float(loss)
    (WORK / "expected.json").write_text(json.dumps(expected))
    shutil.make_archive(str(Path(sys.argv[1], "runs")), "xztar", WORK)
    shutil.rmtree(WORK)
