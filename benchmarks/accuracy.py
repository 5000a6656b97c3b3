"""The accuracy table: python accuracy.py DATA OUT [--datasets ...] [--models MODEL:PRESET ...]

It runs `kdet train` for each model on each dataset in the folder DATA, unless OUT has that run
already. `int8.py` reads the same OUT.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

DATASETS = ("bccd", "raccoon", "aquarium")
MODELS = ("retinanet:nano", "retinanet:small")


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--datasets", nargs="+", default=DATASETS)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def run_folder(options: argparse.Namespace, model: str, dataset: str) -> Path:
    return options.out / f"{dataset}-{model.replace(':', '-')}-{options.seed}"


def measure(options: argparse.Namespace, model: str, dataset: str) -> None:
    run, (name, preset) = run_folder(options, model, dataset), model.split(":")
    minutes = "-"
    if not (run / "metrics.json").exists():
        command = [sys.executable, "-m", "kdet", "train", "--model", name, "--preset", preset]
        command += ["--data", options.data / dataset, "--out", run, "--seed", str(options.seed)]
        if options.minutes:
            command += ["--minutes", options.minutes]
        began = time.monotonic()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        minutes = f"{(time.monotonic() - began) / 60:.1f}"
    figures = json.loads((run / "metrics.json").read_text())
    epochs = len((run / "history.csv").read_text().splitlines()) - 1
    cells = (model, dataset, epochs, f"{figures['AP']:.3f}", f"{figures['AP50']:.3f}", minutes)
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--minutes", help="for each run; default: its whole schedule")
    options = parser.parse_args()
    print("| Model | Data | Epochs | AP | AP50 | Minutes |")
    for model in options.models:
        for dataset in options.datasets:
            measure(options, model, dataset)
