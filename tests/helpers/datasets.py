"""Writes the same small dataset in each format."""

import json
import os

import numpy as np
from numpy.testing import assert_allclose
from PIL import Image

from tests.helpers.support import random_boxes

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


def write_csv(root, content, header=True):
    """With a header as the TensorFlow tutorials have it, or else as keras-retinanet does."""
    for split, images in content.items():
        rows = ["filename,width,height,class,xmin,ymin,xmax,ymax"] * header
        for stem, (height, width, objects) in images.items():
            write_image(root / f"images/{split}/{stem}.jpg", height, width)
            named = [(CLASS_NAMES[k], ",".join(map(str, box))) for k, box in objects]
            for name, box in named or [("", ",,,")]:
                stated = f"{stem}.jpg,{width},{height},{name},{box}"
                rows.append(stated if header else f"images/{split}/{stem}.jpg,{box},{name}")
        write(root / f"{split}_labels.csv", "\n".join(rows) + "\n")
    if not header:
        write(root / "classes.csv", "".join(f"{n},{k}\n" for k, n in enumerate(CLASS_NAMES)))
    return root


def example(features):
    """A serialised tf.train.Example, from lists of bytes, integers or floats."""
    import tensorflow as tf

    message = tf.train.Example()
    for key, values in features.items():
        for value in values:
            field = {bytes: "bytes_list", int: "int64_list", float: "float_list"}[type(value)]
            getattr(message.features.feature[f"image/{key}"], field).value.append(value)
    return message.SerializeToString()


def write_tfrecord(root, content, texts=True, options=None):
    import tensorflow as tf

    items = (f"item {{\n  name: '{n}'\n  id: {k + 1}\n}}\n" for k, n in enumerate(CLASS_NAMES))
    write(root / "label_map.pbtxt", "".join(items))
    for split, images in content.items():
        with tf.io.TFRecordWriter(str(root / f"{split}.record"), options) as writer:
            for stem, (height, width, objects) in images.items():
                write_image(path := root / f"{stem}.jpg", height, width)
                features = {"encoded": [path.read_bytes()], "filename": [path.name.encode()]}
                path.unlink()
                for n, key in enumerate(("xmin", "ymin", "xmax", "ymax")):
                    side = (width, height)[n % 2]
                    features[f"object/bbox/{key}"] = [box[n] / side for _, box in objects]
                features["object/class/label"] = [k + 1 for k, _ in objects]
                features["object/class/text"] = [
                    CLASS_NAMES[k].encode() for k, _ in objects
                ] * texts
                writer.write(example(features))
    return root


WRITERS = {
    "VOC": write_voc,
    "COCO": write_coco,
    "YOLO": write_yolo,
    "CSV": write_csv,
    "TFRecord": write_tfrecord,
}


def assert_holds(dataset, content):
    assert dataset.class_names == CLASS_NAMES
    for split, images in content.items():
        assert [record.path.stem for record in dataset.splits[split]] == list(images)
        for record, (height, width, objects) in zip(
            dataset.splits[split], images.values(), strict=True
        ):
            assert record.size == (height, width)
            assert record.truth.labels.tolist() == [label for label, _ in objects]
            expected = [value for _, box in objects for value in box]
            assert_allclose(record.truth.boxes.ravel(), expected, atol=1e-4)


def rewrite(root, pattern, change):
    """Apply `change` to the text of each file that matches."""
    paths = list(root.rglob(pattern))
    assert paths
    for path in paths:
        write(path, change(path.read_text(encoding="utf-8")))


def move(root, pattern, target):
    """Move what matches to `target`, which may use {split} and {name}."""
    paths = list(root.glob(pattern))
    assert paths
    for path in paths:
        split = "train" if "train" in str(path.relative_to(root)) else "val"
        os.renames(path, root / target.format(split=split, name=path.name))


def write_blocks(root, counts, least_corner=0, greatest_side=75, mottled=False):
    """A red or green block on each picture, as YOLO. Pictures differ in size and shape."""
    rng = np.random.default_rng(0)
    content = {split: {} for split in counts}
    for split, count in counts.items():
        for n in range(count):
            corner = rng.integers(least_corner, 45, 2)
            box = [*corner.tolist(), *(corner + rng.integers(45, greatest_side, 2)).tolist()]
            content[split][f"{split}{n:02}"] = (*rng.integers(120, 170, 2).tolist(), [(n % 2, box)])
    write_yolo(root, content)
    for split, images in content.items():
        for stem, (height, width, [(label, box)]) in images.items():
            ground = rng.integers(0, 90, (8, 8, 3), "uint8") * np.uint8(mottled)
            picture = Image.fromarray(ground).resize((width, height))
            picture.paste(("red", "lime")[label], box)
            picture.save(root / f"images/{split}/{stem}.jpg")
    return root


def edit_coco(root, change, **dumping):
    def edited(text):
        change(document := json.loads(text))
        return json.dumps(document, **dumping)

    rewrite(root, "*.json", edited)


def write_files(root, files, images=("a.jpg",)):
    """Text or JSON by path, and pictures that are 100 px wide and 80 high."""
    for name, content in files.items():
        write(root / name, content if isinstance(content, str) else json.dumps(content))
    for name in images:
        write_image(root / name, 80, 100)
        with (root / name).open("ab") as file:  # so that none is a copy of another
            file.write(str(root / name).encode())
    return root


def boxes_of(dataset, split=None):
    """(class, x1, y1, x2, y2) for each box, followed by "crowd" or "difficult" if it is."""
    rows = []
    for records in [dataset.splits[split]] if split else dataset.stated.values():
        for record in records:
            for box, label, crowd, difficult, _ in zip(*record.truth, strict=True):
                flags = ["crowd"] * int(crowd) + ["difficult"] * int(difficult)
                rows.append((dataset.class_names[label], *box.round(2).tolist(), *flags))
    return rows


def stems_of(dataset, split):
    return [record.path.stem for record in dataset.splits[split]]


def coco_document(*annotations, names=("cat",)):
    """For the picture of `write_files`."""
    return {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 100, "height": 80}],
        "annotations": [{"image_id": 1, "category_id": 1, **item} for item in annotations],
        "categories": [{"id": n, "name": name} for n, name in enumerate(names, start=1)],
    }
