"""For formats in which one file lists many images: from those files to a dataset's splits."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kdet.pipelines.datasets.cleaning import MAX_FRACTION
from kdet.pipelines.datasets.formats import layout
from kdet.pipelines.datasets.formats.shared.box_forms import OpenForm, settle
from kdet.pipelines.datasets.formats.shared.image_finder import locate_images
from kdet.pipelines.datasets.problems import NOT_USED, Problems
from kdet.pipelines.datasets.records import UNSPLIT, Annotations, Entry, Object, Part, ids_from_zero


class Listed(NamedTuple):
    """One image as a file lists it."""

    name: str
    objects: list[Object]
    size: tuple[float, float] = (0, 0)  # height and width, if stated
    line: int | None = None
    split: str | None = None  # if the file gives each image its own
    image: Path | None = None  # if there is no need to look for it


class Listing(NamedTuple):
    """One file."""

    images: list[Listed]
    class_names: Sequence[str] = ()  # that it declares. Others follow, sorted by name
    open_form: OpenForm | None = None  # if the boxes are four numbers of uncertain meaning


Parser = Callable[[Path, Problems], Listing]


def read_listings(
    files: Sequence[Path],
    root: Path,
    parse: Parser,
    problems: Problems,
    fractions: bool | None = False,
    shards: bool = False,
) -> Annotations:
    """`fractions` is None if the values must tell. With `shards`, a split may have many files."""
    if shards:
        groups = layout.group_by_split(files, root, problems)
    else:
        groups = {s: [file] for s, file in layout.file_per_split(files, root, problems).items()}
    splits: dict[str, list[Entry]] = defaultdict(list)
    unsettled: dict[OpenForm, list[Entry]] = defaultdict(list)
    declared: list[str] = []
    for split, group in groups.items():
        for file in group:
            with problems.collecting():
                listing = parse(file, problems)
                declared += listing.class_names
                for name, entries in _entries(file, split, listing.images).items():
                    splits[name] += entries
                    if listing.open_form:
                        unsettled[listing.open_form] += entries
    for question, entries in unsettled.items():
        settle(entries, question, problems)
    if "train" in splits:
        for entry in splits.pop(UNSPLIT, []):
            message = f"{entry.image.name} is not used; it is in no split, as other images are"
            problems.add(NOT_USED, entry.source, message, entry.line)
    return _annotations(splits, declared, fractions)


def _entries(file: Path, split: str, images: list[Listed]) -> dict[str, list[Entry]]:
    groups = defaultdict(list)
    for image in images:
        groups[image.split or split].append(image)
    splits = {}
    for name, group in groups.items():
        wanted = list(dict.fromkeys(image.name for image in group if image.image is None))
        paths = locate_images(file, name, wanted) if wanted else {}
        firsts: dict[Path, Listed] = {}  # a file may spell the path of one image in several ways
        objects: dict[Path, list[Object]] = defaultdict(list)
        for image in group:
            path = image.image or paths[image.name]
            firsts.setdefault(path, image)
            objects[path] += image.objects
        splits[name] = [
            Entry(path, path.stem, file, objects[path], first.size, first.line)
            for path, first in firsts.items()
        ]
    return splits


def _annotations(
    splits: Mapping[str, list[Entry]], declared: list[str], fractions: bool | None
) -> Annotations:
    used = {item.name for entries in splits.values() for e in entries for item in e.objects}
    names = list(dict.fromkeys([*declared, *sorted(used)]))
    parts = {}
    for split, entries in splits.items():
        values = (value for entry in entries for item in entry.objects for value in item[:4])
        own = all(value <= MAX_FRACTION for value in values) if fractions is None else fractions
        parts[split] = Part(entries, ids_from_zero(names), own)
    return Annotations(names, parts)
