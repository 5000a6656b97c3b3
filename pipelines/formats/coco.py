"""COCO JSON: one file, or a folder with a file for each split."""

import math
import re
from pathlib import Path
from typing import Any

from kdet.errors import InputError
from kdet.pipelines.files import read_json
from kdet.pipelines.formats.records import UNSPLIT, Annotations, Notes, Object, Record, make_truth
from kdet.pipelines.image_files import upright_size
from kdet.reading import reading

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def recognises(path: Path) -> bool:
    return bool(_json_files(path))


def read(path: Path, notes: Notes, need_images: bool) -> Annotations:
    documents = {file: read_json(file) for file in _json_files(path)}
    documents = {f: d for f, d in documents.items() if isinstance(d, dict) and "images" in d}
    if not documents:
        raise InputError(f'{path}: no COCO annotations: expected a JSON object with "images"')
    files: dict[str, Path] = {}
    for file in documents:
        first = files.setdefault(_split_name(file, path), file)
        if first != file or (UNSPLIT in files and len(files) > 1):
            other = first if first != file else next(iter(files.values()))
            raise InputError(
                f"{path}: cannot tell which splits {other} and {file} are; "
                "put train, val or test in their names, or pass one file"
            )

    labels: dict[str, int] = {}  # grows with each file, so that ids may differ between them
    splits = {}
    for name in sorted(files, key=lambda name: name != "train"):
        if name == "test" and len(files) > 1 and not documents[files[name]].get("annotations"):
            notes.add("Test splits passed over for having no annotations", files[name])
            continue
        with reading(files[name], "COCO JSON"):
            splits[name] = _records(files[name], documents[files[name]], labels, notes, need_images)
    return Annotations(list(labels), splits)


def _json_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() == ".json" else []
    files = [*path.glob("*.json"), *path.glob("[Aa]nnotations/*.json")]
    files += [f for f in path.glob("*/*.json") if f.parent.name.lower() in _SPLIT_WORDS]
    files = [file for file in files if not file.name.startswith(".")]
    # COCO's own download has captions and keypoints beside the instances.
    return sorted([file for file in files if file.name.startswith("instances")] or files)


def _split_name(file: Path, root: Path) -> str:
    place = file.name if file == root else str(file.relative_to(root))
    words = re.findall("[a-z]+", place.lower())
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), UNSPLIT)


def _records(
    file: Path, document: dict[str, Any], labels: dict[str, int], notes: Notes, need_images: bool
) -> list[Record]:
    category_ids = {
        category["id"]: labels.setdefault(str(category["name"]), len(labels))
        for category in sorted(document["categories"], key=lambda category: category["id"])
    }
    images = document["images"]
    objects: dict[int | str, list[Object]] = {image["id"]: [] for image in images}
    if len(objects) < len(images):
        raise InputError(f"{file}: two images have the same id")
    for item in document["annotations"]:
        for key, known in (("image_id", objects), ("category_id", category_ids)):
            if item[key] not in known:
                raise InputError(
                    f"{file}: annotation {item.get('id')} has the unknown {key} {item[key]!r}"
                )
        if len(item["bbox"]) != 4:
            raise InputError(f"{file}: the bbox of annotation {item.get('id')} is not 4 numbers")
        x, y, width, height = map(float, item["bbox"])
        objects[item["image_id"]].append(
            Object(
                (x, y, x + width, y + height),
                category_ids[item["category_id"]],
                crowd=bool(int(item.get("iscrowd") or 0)),
                area=item.get("area"),
            )
        )

    folder = _image_folder(file, images[0]["file_name"]) if need_images and images else file.parent
    records = []
    for image in images:
        path = folder / image.get("file_name", "")
        where = f"{file}, image {image['id']}"
        size = (int(image.get("height") or 0), int(image.get("width") or 0))
        if need_images:
            stated, size = size, upright_size(path)
            notes.check_size(stated, size, where)
        limits = (size[0] or math.inf, size[1] or math.inf)
        truth = make_truth(objects[image["id"]], limits, where, notes)
        records.append(Record(path, size, truth, image["id"], category_ids))
    return records


def _image_folder(file: Path, first_image: str) -> Path:
    own_name = file.stem.removeprefix("instances_")  # val2017
    roots = (file.parent, file.parent.resolve().parent)
    places = (own_name, f"images/{own_name}", f"{own_name}/images", "", "images", "data")
    for folder in (root / place for root in roots for place in places):
        if (folder / first_image).is_file():
            return folder
    raise InputError(
        f"{file}: cannot find its image {first_image}; expected it beside the file, "
        f"or in a folder named {own_name} or images there or one level up"
    )
