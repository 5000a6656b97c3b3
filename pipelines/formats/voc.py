"""PASCAL VOC: Annotations/*.xml, JPEGImages/ and optionally ImageSets/Main/."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from kdet.errors import InputError
from kdet.pipelines.files import visible_files
from kdet.pipelines.formats.records import (
    UNSPLIT,
    Annotations,
    Notes,
    Object,
    Record,
    ids_from_zero,
    make_truth,
)
from kdet.pipelines.image_files import find_images, upright_size
from kdet.reading import numbered_lines, reading


class _File(NamedTuple):
    size: tuple[float, float]
    objects: list[tuple[str, list[float], bool]]  # name, box, difficult


def recognises(path: Path) -> bool:
    return bool(_annotation_files(path))


def read(root: Path, notes: Notes, need_images: bool) -> Annotations:
    xml_files = _annotation_files(root)
    images = _by_stem(_subfolder(root, "jpegimages", "images"), find_images)
    stems = _splits(root / "ImageSets" / "Main") or {UNSPLIT: sorted({*xml_files, *images})}
    listed = {stem for split in stems.values() for stem in split}
    for stem in sorted(xml_files.keys() - listed):
        notes.add("Annotated images left out because no split lists them", xml_files[stem])

    files = {stem: _parse(xml_files[stem]) for stem in sorted(listed & xml_files.keys())}
    class_names = sorted({name for file in files.values() for name, _, _ in file.objects})
    labels = {name: label for label, name in enumerate(class_names)}
    category_ids = ids_from_zero(class_names)

    def record(stem: str) -> Record:
        where = xml_files.get(stem, root / "ImageSets" / "Main")
        if stem not in images:
            raise InputError(f"{where}: there is no image named {stem} in {root / 'JPEGImages'}")
        size = upright_size(images[stem])
        if stem not in files:
            notes.add("Images with no annotation file, taken as background", images[stem])
        file = files.get(stem, _File(size, []))
        notes.check_size(file.size, size, where)
        objects = [Object(box, labels[name], difficult=hard) for name, box, hard in file.objects]
        truth = make_truth(objects, size, where, notes)
        return Record(images[stem], size, truth, stem, category_ids)

    return Annotations(class_names, {name: [*map(record, split)] for name, split in stems.items()})


def _subfolder(root: Path, *names: str) -> Path | None:
    present = {p.name.lower(): p for p in root.iterdir() if p.is_dir()} if root.is_dir() else {}
    return next((present[name] for name in names if name in present), None)


def _annotation_files(root: Path) -> dict[str, Path]:
    return _by_stem(_subfolder(root, "annotations"), lambda path: visible_files(path, {".xml"}))


def _by_stem(folder: Path | None, find: Callable[[Path], list[Path]]) -> dict[str, Path]:
    if folder is None:
        return {}
    found: dict[str, Path] = {}
    for path in find(folder):
        first = found.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)
        if first != path:
            raise InputError(f"{path}: {first.name} has the same stem, so annotations fit both")
    return found


def _splits(folder: Path) -> dict[str, list[str]]:
    lists = {
        name: [line for _, line in numbered_lines(path)]
        for name in ("train", "val", "test", "trainval")
        if (path := folder / f"{name}.txt").is_file()
    }
    trainval = lists.pop("trainval", [])
    for name, other in (("train", "val"), ("val", "train")):
        if not lists.get(name):
            taken = set(lists.get(other, []))
            lists[name] = [stem for stem in trainval if stem not in taken]
    return {name: stems for name, stems in lists.items() if stems}


def _parse(path: Path) -> _File:
    with reading(path, "VOC XML"):
        root = ElementTree.parse(path).getroot()
        if root.tag != "annotation":
            raise ValueError(f"the root element is <{root.tag}>, not <annotation>")
        height, width = (float(_text(root, f"size/{side}", "0")) for side in ("height", "width"))
        objects = []
        for item in root.findall("object"):
            corners = (f"bndbox/{key}" for key in ("xmin", "ymin", "xmax", "ymax"))
            x1, y1, x2, y2 = (float(_text(item, key)) for key in corners)
            # Corners count from 1 and are inclusive. Two that coincide are a stray click.
            box = [x1, y1, x2, y2] if (x1, y1) == (x2, y2) else [x1 - 1, y1 - 1, x2, y2]
            difficult = _text(item, "difficult", "0").lower() in ("1", "true")
            objects.append((_text(item, "name"), box, difficult))
    return _File((height, width), objects)


def _text(element: ElementTree.Element, key: str, default: str | None = None) -> str:
    text = element.findtext(key, "").strip() or default
    if text is None:
        raise ValueError(f"an <{element.tag}> has no <{key}>")
    return text
