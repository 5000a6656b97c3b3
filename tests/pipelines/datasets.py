"""Writes the same small dataset in each format."""

import json

import numpy as np
from PIL import Image

from tests.support import random_boxes

CLASS_NAMES = ["cat", "dog", "élan"]


def scenes(seed=0, count=4):
    """{split: {stem: (height, width, [(label, box), ...])}}. Only train has the first class."""
    rng = np.random.default_rng(seed)
    content = {}
    for split, labels in (("train", [0, 1, 2]), ("val", [2, 1])):
        content[split] = {}
        for n in range(count):
            boxes = np.round(random_boxes(rng, len(labels), extent=40.0).astype(float), 2)
            objects = list(zip(labels, boxes.tolist(), strict=True)) if n != 1 else []
            content[split][f"{split}.{n}"] = (*rng.integers(50, 90, 2).tolist(), objects)
    return content


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_image(path, height, width):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(height).integers(0, 256, (height, width, 3), dtype="uint8")
    Image.fromarray(noise).save(path)


def voc_object(name, x1, y1, x2, y2, extra=""):
    corners = f"<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
    return f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object>\n"


def write_voc(root, content):
    for split, images in content.items():
        write(root / f"ImageSets/Main/{split}.txt", "\n".join(images) + "\n")
        for stem, (height, width, objects) in images.items():
            write_image(root / f"JPEGImages/{stem}.jpg", height, width)
            size = f"<size><width>{width}</width><height>{height}</height></size>\n"
            items = (voc_object(CLASS_NAMES[k], b[0] + 1, b[1] + 1, *b[2:]) for k, b in objects)
            write(
                root / f"Annotations/{stem}.xml", f"<annotation>{size}{''.join(items)}</annotation>"
            )
    return root


def write_coco(root, content):
    for split, images in content.items():
        ids = [3, 7, 20] if split == "train" else [9, 0, 4]
        document = {"images": [], "annotations": []}
        document["categories"] = [
            {"id": i, "name": n} for i, n in zip(ids, CLASS_NAMES, strict=True)
        ]
        for image, (stem, (height, width, objects)) in enumerate(images.items()):
            write_image(root / f"{split}2017/{stem}.jpg", height, width)
            size = {"height": height, "width": width}
            document["images"].append({"id": image, "file_name": f"{stem}.jpg", **size})
            for label, (x1, y1, x2, y2) in objects:
                keys = {"id": len(document["annotations"]), "image_id": image}
                box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "category_id": ids[label]}
                document["annotations"].append(keys | box)
        write(root / f"annotations/instances_{split}2017.json", json.dumps(document))
    return root


def write_yolo(root, content):
    splits = "".join(f"{split}: images/{split}\n" for split in content)
    write(root / "data.yaml", f"{splits}names: [{', '.join(CLASS_NAMES)}]\n")
    for split, images in content.items():
        for stem, (h, w, objects) in images.items():
            write_image(root / f"images/{split}/{stem}.jpg", h, w)
            rows = (
                f"{k} {(x1 + x2) / 2 / w} {(y1 + y2) / 2 / h} {(x2 - x1) / w} {(y2 - y1) / h}\n"
                for k, (x1, y1, x2, y2) in objects
            )
            write(root / f"labels/{split}/{stem}.txt", "".join(rows))
    return root


WRITERS = {"VOC": write_voc, "COCO": write_coco, "YOLO": write_yolo}
