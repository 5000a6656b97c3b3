"""Short training runs of a tiny model, and what they leave."""

import json
import os
import subprocess
import sys

import numpy as np
import yaml

import kdet
from kdet.pipelines.training.loop import fitting
from tests.helpers.datasets import write_blocks
from tests.helpers.support import backbone_file


def write_settings(root, images=12, val=7, **changes):
    """A dataset, a backbone and a config file in `root`. Returns the last."""
    data = write_blocks(root / "data", {"train": images, "val": val}, mottled=True)
    settings = {
        "model": "yolov3-tiny",
        "preset": "small",
        "data": str(data),
        "weights": str(backbone_file(root)),
        "image_size": 64,
        "epochs": 3,
        "batch_size": 4,
        "validate_every": 1,
        **changes,
    }
    (file := root / "settings.yaml").write_text(yaml.safe_dump(settings))
    return file


def start(*arguments, **environment):
    """`kdet train` in a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", "kdet", "train", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, **environment},
    )


def weights(file):
    return np.concatenate([np.ravel(w) for w in kdet.load_model(file).get_weights()])


def saved_step(folder, name="latest.npz"):
    if not (file := folder / "checkpoint" / name).exists():
        return 0
    with np.load(file) as arrays:
        return json.loads(arrays["header"].item())["step"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def after_steps(monkeypatch, action, *moments):
    """Call `action(stage)` after each (stage, step) of `moments`, once."""
    waiting, count = set(moments), fitting._Stage._start_step

    def counted(stage):
        count(stage)
        if (moment := (stage.number, stage.position.step)) in waiting:
            waiting.remove(moment)
            action(stage)

    monkeypatch.setattr(fitting._Stage, "_start_step", counted)
