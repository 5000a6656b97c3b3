"""Writes the small dataset of `datasets.py` as labelling tools and dataset hosts export it."""

import json
from urllib.parse import quote

from tests.helpers.datasets import CLASS_NAMES, write, write_image


def _splits(root, content, folder, picture):
    """Each split's images, with class names. The pictures go to `folder`."""
    for split, images in content.items():
        named = []
        for stem, (height, width, objects) in images.items():
            picture(root / folder.format(split) / f"{stem}.jpg", height, width)
            named.append((stem, height, width, [(CLASS_NAMES[k], *box) for k, box in objects]))
        yield split, named


def write_labelme(root, content, picture=write_image):
    for split, images in _splits(root, content, "{}", picture):
        for stem, height, width, objects in images:
            shapes = [  # drawn from the lower right
                {"label": name, "points": [[x2, y2], [x1, y1]], "shape_type": "rectangle"}
                for name, x1, y1, x2, y2 in objects
            ]
            document = {"version": "5.4.1", "shapes": shapes, "imagePath": f"..\\old\\{stem}.jpg"}
            document |= {"imageData": None, "imageHeight": height, "imageWidth": width}
            write(root / split / f"{stem}.json", json.dumps(document, indent=2))
    return root


def write_cvat(root, content, picture=write_image):
    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASS_NAMES)
    lines = [f"<annotations><meta><project><labels>{labels}</labels></project></meta>"]
    for split, images in _splits(root, content, "images/{}", picture):
        for stem, h, w, objects in images:
            lines.append(f'<image name="{stem}.jpg" subset="{split}" width="{w}" height="{h}">')
            box = '<box label="{}" occluded="0" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
            lines += [*(box.format(*item) for item in objects), "</image>"]
    write(root / "annotations.xml", "\n".join([*lines, "</annotations>"]))
    return root


def write_label_studio(root, content, picture=write_image):
    for split, images in _splits(root, content, "images/{}", picture):
        tasks = []
        for stem, h, w, objects in images:
            results = []
            for n, (name, x1, y1, x2, y2) in enumerate(objects):
                value = {"x": 100 * x1 / w, "y": 100 * y1 / h, "rectanglelabels": [name]}
                value |= {"width": 100 * (x2 - x1) / w, "height": 100 * (y2 - y1) / h}
                results.append({"id": n, "original_width": w, "original_height": h, "value": value})
            address = "/data/local-files/?d=" + quote(f"images/{split}/{stem}.jpg")
            tasks.append({"annotations": [{"result": results}], "data": {"image": address}})
        write(root / f"{split}.json", json.dumps(tasks))
    return root


def write_createml(root, content, picture=write_image):
    for split, images in _splits(root, content, "{}", picture):
        items = []
        for stem, _, _, objects in images:
            regions = []
            for name, x1, y1, x2, y2 in objects:
                box = {"x": (x1 + x2) / 2, "y": (y1 + y2) / 2, "width": x2 - x1, "height": y2 - y1}
                regions.append({"label": name, "coordinates": box})
            items.append({"image": f"{stem}.jpg", "annotations": regions})
        write(root / split / "_annotations.createml.json", json.dumps(items))
    return root


def write_kitti(root, content, picture=write_image):
    for split, images in _splits(root, content, "training/image_2", picture):
        write(root / f"ImageSets/{split}.txt", "".join(f"{image[0]}\n" for image in images))
        for stem, _, _, objects in images:
            row = "{} 0.00 0 -1.57 {} {} {} {} 1.5 1.6 3.6 -0.6 1.7 46.7 -1.59\n"
            write(root / f"training/label_2/{stem}.txt", "".join(row.format(*o) for o in objects))
    return root


def write_keras_yolo(root, content, picture=write_image):
    for split, images in _splits(root, content, "{}", picture):
        lines = []
        for stem, _, _, objects in images:
            boxes = (",".join(map(str, [*box, CLASS_NAMES.index(name)])) for name, *box in objects)
            lines.append(" ".join([f"{stem}.jpg", *boxes]))
        write(root / split / "_annotations.txt", "\n".join(lines))
        write(root / split / "_classes.txt", "\n".join(CLASS_NAMES))
    return root


def _objects_column(objects):
    boxes = [[x1, y1, x2 - x1, y2 - y1] for _, x1, y1, x2, y2 in objects]
    return {"bbox": boxes, "category": [CLASS_NAMES.index(item[0]) for item in objects]}


def write_hugging_face(root, content, picture=write_image):
    names = ", ".join(f"'{n}': {name}" for n, name in enumerate(CLASS_NAMES))
    category = f"{{name: category, dtype: {{class_label: {{names: {{{names}}}}}}}}}"
    features = f"[{{name: objects, sequence: [{category}]}}]"
    write(root / "README.md", f"---\ndataset_info:\n  features: {features}\n---\n# Pets\n")
    for split, images in _splits(root, content, "{}", picture):
        rows = ({"file_name": f"{i[0]}.jpg", "objects": _objects_column(i[3])} for i in images)
        write(root / split / "metadata.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    return root


def write_parquet(root, content, picture=write_image):
    import pyarrow
    from pyarrow import parquet

    category = {"feature": {"names": CLASS_NAMES, "_type": "ClassLabel"}}
    described = json.dumps({"info": {"features": {"objects": {"category": category}}}})
    for split, images in _splits(root, content, "data", picture):
        rows = []
        for stem, _, _, objects in images:
            file = root / f"data/{stem}.jpg"
            image = {"bytes": file.read_bytes(), "path": file.name}
            rows.append({"image": image, "objects": _objects_column(objects)})
            file.unlink()
        for n, shard in enumerate((rows[:3], rows[3:])):
            table = pyarrow.Table.from_pylist(shard, metadata={"huggingface": described})
            parquet.write_table(table, root / f"data/{split}-{n:05}-of-00002.parquet")
    return root


EXPORTS = {
    "LabelMe": write_labelme,
    "CVAT": write_cvat,
    "Label Studio": write_label_studio,
    "CreateML": write_createml,
    "KITTI": write_kitti,
    "Keras YOLO": write_keras_yolo,
    "Hugging Face": write_hugging_face,
}
