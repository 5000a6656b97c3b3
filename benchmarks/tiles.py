"""Train with and without tiles on 3,000 px pictures with 20 px objects: python tiles.py [tile]"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import kdet

SIDE, OBJECT, PER_IMAGE = 3000, 20, 30
SPLITS = {"train": 16, "val": 4}
RUNS = {
    "tile": {"tile": 256, "epochs": 6},
    "whole": {"image_size": 640, "crop": 0, "steps": 120},
}


def write_dataset(root: Path) -> None:
    """Discs and squares of any colour, on a mottled ground with strokes of the same colours."""
    rng = np.random.default_rng(0)
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [disc, square]\n")
    for split, count in SPLITS.items():
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True)
        for n in range(count):
            picture = Image.fromarray(rng.integers(20, 120, (150, 150, 3), "uint8")).resize(
                (SIDE, SIDE)
            )
            canvas, rows = ImageDraw.Draw(picture), []
            for x, y, dx, dy in np.c_[
                rng.integers(0, SIDE, (300, 2)), rng.integers(-40, 40, (300, 2))
            ]:
                canvas.line([x, y, x + dx, y + dy], tuple(rng.integers(130, 256, 3)), width=4)
            for x, y in rng.integers(0, SIDE - OBJECT, (PER_IMAGE, 2)):
                draw = (canvas.ellipse, canvas.rectangle)[label := rng.integers(2)]
                draw([x, y, x + OBJECT - 1, y + OBJECT - 1], tuple(rng.integers(130, 256, 3)))
                rows.append(
                    [label, *np.array([x + OBJECT / 2, y + OBJECT / 2, OBJECT, OBJECT]) / SIDE]
                )
            picture.save(root / f"images/{split}/{n}.jpg", quality=90)
            np.savetxt(root / f"labels/{split}/{n}.txt", rows, "%d" + " %.6f" * 4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "data")).mkdir()
        write_dataset(data)
        for name in sys.argv[1:] or RUNS:
            start = time.perf_counter()
            settings = {"preset": "small", "validate_every": 1000, **RUNS[name]}
            metrics = kdet.train("retinanet", data, Path(folder, name), **settings).metrics
            minutes = (time.perf_counter() - start) / 60
            figures = f"AP {metrics['AP']:.3f}, AP50 {metrics['AP50']:.3f}"
            print(f"{RUNS[name]}: {figures}, {minutes:.1f} min")
