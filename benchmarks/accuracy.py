"""The accuracy table: python accuracy.py DATA OUT [--datasets ...] [--models MODEL:PRESET ...]

It runs `kdet train` for each model on each dataset in the folder DATA, unless OUT has that run
already. Each run has one core, and as many run at once as there are cores. A cell has the mean
AP and AP50 of the seeds in OUT, and their number. `int8.py` reads the runs of seed 0.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from queue import SimpleQueue
from statistics import mean

# Half the core-minutes that version 0.1.0 took for the `small` RetinaNet's whole schedule.
MINUTES = {"bccd": 4.3, "raccoon": 4.5, "aquarium": 13.0}
WITH_TEST_SPLIT = "bccd"
MODELS = ("retinanet:nano", "retinanet:small", "faster-rcnn-fpn:small", "ssd300:small")
MODELS += ("yolov3:small", "yolov3-spp:small")


def arguments(description: str | None, models: tuple[str, ...]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--datasets", nargs="+", choices=MINUTES, default=list(MINUTES))
    parser.add_argument("--models", nargs="+", default=models)
    return parser


def run_folder(out: Path, model: str, dataset: str, seed: int | str = 0) -> Path:
    return out / f"{dataset}-{model.replace(':', '-')}-{seed}"


def kdet(cores: SimpleQueue[int], *words: object) -> bytes:
    """The output of a command, which has a core to itself."""
    core = cores.get()
    try:
        command = ["taskset", "--cpu-list", core, sys.executable, "-m", "kdet", *words]
        return subprocess.check_output(list(map(str, command)))
    finally:
        cores.put(core)


def measure(options: argparse.Namespace, cores: SimpleQueue[int], *job: str) -> None:
    model, dataset, seed = job
    run, (name, preset) = run_folder(options.out, model, dataset, seed), model.split(":")
    data = ("--data", options.data / dataset)
    if not (run / "metrics.json").exists():
        minutes = options.minutes or MINUTES[dataset]
        settings = ("--model", name, "--preset", preset, "--seed", seed, "--minutes", minutes)
        kdet(cores, "train", *data, *settings, "--out", run)
    if dataset == WITH_TEST_SPLIT and not (run / "test.json").exists():
        (run / "test.json").write_bytes(kdet(cores, "eval", run, *data, "--split=test", "--json"))


def cell(out: Path, model: str, dataset: str, file: str = "metrics.json") -> str:
    runs = out.glob(run_folder(Path(), model, dataset, "*").name + f"/{file}")
    figures = [json.loads(path.read_text()) for path in runs]
    ap, ap50 = (mean(run[key] for run in figures) for key in ("AP", "AP50"))
    return f"{ap:.3f} / {ap50:.3f} ({len(figures)})"


if __name__ == "__main__":
    parser = arguments(__doc__, MODELS)
    parser.add_argument("--seeds", nargs="+", default=["0"])
    parser.add_argument("--minutes", help="in place of each dataset's own; this needs another OUT")
    options = parser.parse_args()
    cores: SimpleQueue[int] = SimpleQueue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    jobs = product(options.models, options.datasets, options.seeds)
    with ThreadPoolExecutor(cores.qsize()) as pool:
        list(pool.map(lambda job: measure(options, cores, *job), jobs))
    columns = {dataset: (dataset,) for dataset in options.datasets}
    if WITH_TEST_SPLIT in columns:
        columns[f"{WITH_TEST_SPLIT}, test"] = (WITH_TEST_SPLIT, "test.json")
    print("| Model |", " | ".join(columns), "|")
    for model in options.models:
        cells = (cell(options.out, model, *column) for column in columns.values())
        print(f"| {model} |", " | ".join(cells), "|")
