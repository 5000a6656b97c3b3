"""Time `kdet check` on a COCO-sized file, and the input pipeline: python datasets.py PHOTOS

PHOTOS is a COCO dataset of real photos, such as `coco30`. Add `index` or `pipeline` for one part.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

import kdet

IMAGES, BOXES = 118_000, 860_000
OUTLINE_POINTS = 28  # with these the file is as large as COCO's, 450 MB
SIDE, BATCH_SIZE, EPOCHS, PHOTOS_PER_EPOCH = 640, 16, 20, 2000


def write_large_coco(root: Path, images: int, boxes: int) -> Path:
    """Each image is a file of its own, with bytes of its own, but only 64x48 px."""
    rng = np.random.default_rng(0)
    (root / "train2017").mkdir(parents=True)
    Image.fromarray(rng.integers(0, 256, (48, 64, 3), dtype="uint8")).save(
        jpeg := io.BytesIO(), "JPEG"
    )
    listed = [
        {"id": n, "file_name": f"{n:012}.jpg", "height": 48, "width": 64} for n in range(images)
    ]
    for image in listed:
        (root / "train2017" / image["file_name"]).write_bytes(jpeg.getvalue() + b"%d" % image["id"])
    outlines = rng.uniform(100, 640, (1000, 1, 2 * OUTLINE_POINTS)).round(2).tolist()
    outlines = [json.dumps(outline, separators=(",", ":")) for outline in outlines]
    columns = (
        rng.integers(0, images, boxes),
        rng.integers(1, 81, boxes),
        rng.uniform(1, 24, (boxes, 4)).round(2),
    )
    categories = [{"id": n, "name": f"class {n}"} for n in range(1, 81)]
    (file := root / "annotations/instances_train2017.json").parent.mkdir()
    with file.open("w") as out:
        out.write(
            json.dumps({"images": listed, "categories": categories})[:-1] + ',"annotations":['
        )
        for n, (image, label, box) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
            out.write(
                f'{"," * bool(n)}{{"segmentation":{outlines[n % 1000]},'
                f'"area":{box[2] * box[3] / 2:.2f},"iscrowd":0,"image_id":{image},'
                f'"bbox":{box},"category_id":{label},"id":{n}}}'
            )
        out.write("]}")
    return file


def time_index(scratch: Path) -> None:
    for share in (10, 1):
        root = scratch / f"coco-{share}"
        file = write_large_coco(root, IMAGES // share, BOXES // share)
        for scan in ("first scan", "cached scan"):
            command = [sys.executable, "-m", "kdet", "check", str(root), "--json"]
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                report = json.load(process.stdout)["splits"]["train"]
                usage = os.wait4(process.pid, 0)[2]
            print(
                f"{report['images']:,} images, {report['boxes']:,} boxes, "
                f"{file.stat().st_size / 1e6:.0f} MB, {scan}: {time.perf_counter() - start:.1f} s, "
                f"CPU {usage.ru_utime + usage.ru_stime:.1f} s, peak {usage.ru_maxrss / 1e6:.2f} GB",
                flush=True,
            )
        shutil.rmtree(root)


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def time_pipeline(photos: str) -> None:
    """The photos repeat to a split too large for the cache of pixels, so each is decoded anew."""
    dataset = kdet.load_dataset(photos)
    records = [record for split in dataset.stated.values() for record in split]
    dataset.splits.update(train=(records * PHOTOS_PER_EPOCH)[:PHOTOS_PER_EPOCH], val=[])
    model = SimpleNamespace(
        class_names=dataset.class_names,
        resize="letterbox",
        training_sizes=lambda: [(SIDE, SIDE)],
        trained_on="",
        search_size=0,
        bit_depth=16,
        tile=None,
    )
    batches, rates, cpu, memory = kdet.batches(dataset, "train", model, BATCH_SIZE), [], [], []
    for _ in range(EPOCHS):
        start, busy = time.perf_counter(), time.process_time()
        count = sum(len(x) for x, _ in batches)
        rates.append(count / (time.perf_counter() - start))
        cpu.append(1000 * (time.process_time() - busy) / count)
        memory.append(resident_megabytes())
    print(f"{np.median(rates):.0f} photos/s at {SIDE} px ({min(rates):.0f} to {max(rates):.0f})")
    print(f"CPU: {np.median(cpu):.2f} ms per photo")
    print("MB after each epoch:", *(f"{megabytes:.0f}" for megabytes in memory))


if __name__ == "__main__":
    parts = sys.argv[2:] or ["index", "pipeline"]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KDET_CACHE"] = str(Path(folder, "cache"))
        if "index" in parts:
            time_index(Path(folder))
        if "pipeline" in parts:
            time_pipeline(sys.argv[1])
