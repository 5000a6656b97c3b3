"""Time and size of the HTML report, on generated detections.

python benchmarks/report.py [--images 5000] [--classes 80] [--out DIR]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import kdet
from kdet.evaluation.metrics import find_metric
from kdet.evaluation.types import Detections
from kdet.pipelines.scoring.report import Evaluation, write_report

OBJECTS, DETECTIONS = 8, 100  # in each image


def generate(root: Path, images: int, classes: int) -> Evaluation:
    rng = np.random.default_rng(0)
    Image.radial_gradient("L").resize((640, 480)).save(root / "image.jpg")
    size = {"file_name": "image.jpg", "width": 640, "height": 480}
    boxes = rng.uniform([0, 0, 20, 20], [480, 320, 160, 160], (images * OBJECTS, 4)).tolist()
    document = {
        "images": [{"id": n, **size} for n in range(images)],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(classes)],
        "annotations": [
            {"id": n, "image_id": n // OBJECTS, "category_id": n % classes, "bbox": box}
            for n, box in enumerate(boxes)
        ],
    }
    (root / "val.json").write_text(json.dumps(document))
    dataset = kdet.load_dataset(root / "val.json", need_images=False)
    records, names, found = dataset.evaluation_split("val"), dataset.class_names, []
    truths = [record.truth for record in records]
    for truth in truths:
        near, scores = truth.select(np.arange(DETECTIONS) % OBJECTS), rng.random(DETECTIONS) ** 12
        shifts = np.tile(rng.normal(0, 40, (DETECTIONS, 2)) * (1.1 - scores[:, None]), 2)
        labels = (near.labels + (rng.random(DETECTIONS) < 0.1)) % classes
        found.append(Detections(near.boxes + shifts, scores, labels))
    metrics = find_metric("voc")(truths, found, names)
    return Evaluation(dataset, "val", records, found, names, "voc", metrics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--classes", type=int, default=80)
    parser.add_argument("--out", help="a folder to keep the page in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        evaluation = generate(Path(scratch), options.images, options.classes)
        start = time.process_time()
        page = write_report(evaluation, options.out or scratch, "generated detections")
        print(f"{time.process_time() - start:.1f} s of CPU, {page.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
