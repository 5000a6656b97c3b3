"""What int8 costs in AP: python int8.py DATA OUT [--datasets ...] [--models MODEL:PRESET ...]

It trains each model on each dataset in the folder DATA with the defaults, unless OUT has that run
already, and exports it in float and in int8 to every portable format.
"""

import argparse
from pathlib import Path

import kdet
from kdet.detectors.catalog import find_preset
from kdet.pipelines.portable.formats import PORTABLE

DATASETS = ("aquarium", "bccd", "raccoon")
MODELS = ("retinanet:nano", "retinanet:small", "yolov3:small")


def measure(name: str, preset: str, data: Path, out: Path) -> None:
    run = out / f"{data.name}-{name}-{preset}"
    if not (run / "metrics.json").exists():
        kdet.train(name, data, preset=preset, out=run, resume=True)
    model, dataset = kdet.load_model(run), kdet.load_dataset(data)
    before = kdet.evaluate(model, dataset)["AP"]
    for format in PORTABLE.values():
        whole, small = (
            Path(kdet.export(model, out / "exports", format.name, int8=int8, data=dataset))
            / format.file_name
            for int8 in (False, True)
        )
        after = kdet.evaluate(small, dataset)["AP"]
        sizes = [file.stat().st_size / 1e6 for file in (whole, small)]
        print(
            f"| {data.name} | {name} {preset} | {format.name} | {before:.3f} | {after:.3f} "
            f"| {before - after:.3f} | {sizes[0]:.1f} | {sizes[1]:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--datasets", nargs="+", default=DATASETS)
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    print("| Dataset | Model | Format | AP | AP in int8 | Loss | MB | MB in int8 |")
    for name, preset in (model.split(":") for model in arguments.models):
        try:
            find_preset(name, preset)
        except kdet.InputError as error:
            print(f"Passed over {name}:{preset}: {error}")
            continue
        for dataset in arguments.datasets:
            measure(name, preset, arguments.data / dataset, arguments.out)
