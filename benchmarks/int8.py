"""What int8 costs in AP: python int8.py DATA OUT [--datasets ...] [--models MODEL:PRESET ...]

It exports each run that `accuracy.py` left in OUT to every portable format, in int8.
"""

from pathlib import Path

from accuracy import arguments, run_folder

import kdet
from kdet.pipelines.portable.formats import PORTABLE

MODELS = ("retinanet:nano", "retinanet:small", "yolov3:small")


def measure(run: Path, data: Path) -> None:
    model, dataset = kdet.load_model(run), kdet.load_dataset(data)
    before = kdet.evaluate(model, dataset)["AP"]
    cells = [run.name, f"{before:.3f}", f"{4 * model.network.count_params() / 1e6:.1f}"]
    for format in PORTABLE.values():
        version = kdet.export(model, run.parent / "exports", format.name, int8=True, data=dataset)
        file = Path(version, format.file_name)
        after = kdet.evaluate(file, dataset)["AP"]
        cells += [f"{before - after:.3f}", f"{file.stat().st_size / 1e6:.1f}"]
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    options = arguments(__doc__, MODELS).parse_args()
    print("| Run | AP | MB |", *(f"Loss in {name} | MB |" for name in PORTABLE))
    for model in options.models:
        for dataset in options.datasets:
            measure(run_folder(options.out, model, dataset), options.data / dataset)
