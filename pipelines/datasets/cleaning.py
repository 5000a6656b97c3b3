"""From a reader's entries to records: the checks that every image and box goes through.

Boxes are checked a split at a time, as columns, since a split can hold a million.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kdet.evaluation.types import Truth, box_areas
from kdet.pipelines.datasets.problems import LEFT_OUT, REFUSED, Problems
from kdet.pipelines.datasets.records import MAX_BOXES, TOO_MANY_BOXES, Entry, Object, Part, Record
from kdet.pipelines.datasets.scan import Scan
from kdet.pipelines.images.pillow_files import TOO_LARGE, TOO_LONG, turned_size

CLIPPED = "Boxes clipped to the image"
NO_AREA = "Boxes dropped for having no area in the image"
DUPLICATE = "Boxes dropped as exact duplicates"
WRONG_SIZE = "Images whose stated size is wrong; the real size is used"
SIDEWAYS = "Images whose stated size ignores their EXIF orientation; check their boxes"
TURNED = "Images labelled without their EXIF orientation; the boxes are turned with them"

ROUNDING = 0.1  # pixels past the edge that are not worth a word
MAX_FRACTION = 1.5  # a little over 1 is a box that overhangs; far over is a pixel value

_TYPES = (float, float, float, float, object, object, bool, bool, float)
_COLUMNS = np.dtype(list(zip(Object._fields, _TYPES, strict=True)))


def check_part(
    part: Part, labels: Mapping[str, int], scans: Mapping[Path, Scan] | None, problems: Problems
) -> tuple[list[Record], list[Entry]]:
    """The records, and the entries that are left out. Without `scans`, stated sizes are used."""
    entries, found, left_out = [], [], []
    for entry in part.entries:
        scan = scans[entry.image] if scans else Scan("", int(entry.size[0]), int(entry.size[1]))
        if len(entry.objects) > MAX_BOXES:
            problems.refuse(entry.source, f"{entry.image.name}: {TOO_MANY_BOXES}", entry.line)
        elif scan.fault:
            named_by = f" (labels: {entry.source.name})" if entry.objects else ""
            kind = REFUSED if scan.fault in (TOO_LARGE, TOO_LONG) else LEFT_OUT
            problems.add(kind, entry.image, scan.fault + named_by)
            left_out.append(entry)
        else:
            entries.append(entry)
            found.append(scan)

    owners = np.repeat(np.arange(len(entries)), [len(entry.objects) for entry in entries])
    truth = _truth(part._replace(entries=entries), found, owners, labels, problems)
    kept = truth.areas > 0
    truth, ends = truth.select(kept), np.bincount(owners[kept], minlength=len(entries)).cumsum()
    spans = itertools.pairwise([0, *ends.tolist()])
    ids = {key: labels[name] for key, name in part.categories.items()}
    records = []
    for entry, scan, (start, end) in zip(entries, found, spans, strict=True):
        size, own = (scan.height, scan.width), Truth(*[column[start:end] for column in truth])
        record = Record(
            entry.image,
            size,
            own,
            entry.image_id,
            ids,
            digest=scan.digest,
            thumbnail=scan.thumbnail,
            bit_depth=scan.bit_depth,
        )
        records.append(record)
    return records, left_out


def _truth(
    part: Part, scans: list[Scan], owners: np.ndarray, labels: Mapping[str, int], problems: Problems
) -> Truth:
    """Every box, clipped, with area 0 if it is to be dropped. `owners` indexes each box's entry."""
    objects = [item for entry in part.entries for item in entry.objects]
    table = np.fromiter(objects, _COLUMNS, len(objects))

    def note(kind: str, rows: np.ndarray, cause: str) -> None:
        for row in np.flatnonzero(rows):
            item, entry = objects[row], part.entries[owners[row]]
            box = ", ".join(f"{value:.6g}" for value in stated[row])
            message = f"the {item.name} box [{box}] in {entry.image.name} {cause}"
            problems.add(kind, entry.source, message, item.line)

    stated = np.stack([table[corner] for corner in Object._fields[:4]], axis=1)
    finite = np.isfinite(stated).all(axis=1)
    note(REFUSED, ~finite, "is not finite; was it divided by an image size of 0?")
    stated[~finite] = 0
    if part.fractions:
        in_pixels = np.abs(stated).max(axis=1) > MAX_FRACTION + 1
        note(REFUSED, in_pixels, "is not in fractions of the image; are these pixels?")
        finite &= ~in_pixels
    elif stated.any() and stated.max() <= MAX_FRACTION:
        cause = "and all others are fractions of the image; this format needs pixels"
        note(REFUSED, np.arange(len(stated)) == 0, cause)

    sizes = np.array([(scan.width, scan.height) * 2 for scan in scans], float).reshape(-1, 4)
    limits = np.where(sizes > 0, sizes, np.inf)[owners]
    stated = _upright(stated, limits, part, scans, owners, problems)
    boxes = np.clip(stated, 0, limits)
    classes = np.fromiter(map(labels.__getitem__, table["name"]), np.int32, len(table))
    crowd, difficult, mask_areas = table["crowd"], table["difficult"], table["area"]

    areas = box_areas(boxes)
    empty = finite & (areas == 0)
    reversed_ = (stated[:, 2:] < stated[:, :2]).any(axis=1)
    outside = box_areas(stated) > 0
    note(NO_AREA, empty & reversed_, "has no area: its corners are the wrong way round; dropped")
    note(NO_AREA, empty & outside, "lies outside the image, so has no area in it; dropped")
    note(NO_AREA, empty & ~reversed_ & ~outside, "has no area; dropped")
    repeated = (areas > 0) & _repeats(np.column_stack([owners, classes, crowd, difficult, stated]))
    note(DUPLICATE, repeated, "is an exact duplicate; dropped")
    kept = finite & (areas > 0) & ~repeated
    overhanging = (np.abs(boxes - stated) > ROUNDING).any(axis=1)
    note(CLIPPED, kept & overhanging, "reaches outside the image; clipped")
    areas = np.where(mask_areas > 0, mask_areas, areas)
    return Truth(boxes, classes, crowd, difficult, np.where(kept, areas, 0))


def _repeats(rows: np.ndarray) -> np.ndarray:
    """Which rows equal an earlier one."""
    keys = np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}")[:, 0]
    repeats = np.ones(len(rows), bool)
    repeats[np.unique(keys, return_index=True)[1]] = False
    return repeats


def _upright(
    boxes: np.ndarray,
    limits: np.ndarray,
    part: Part,
    scans: list[Scan],
    owners: np.ndarray,
    problems: Problems,
) -> np.ndarray:
    """`boxes` in upright pixels, and a note for each stated size that is not the upright one."""
    suspect = np.zeros(len(scans), bool)  # images that may have been labelled before being turned
    for n, (entry, scan) in enumerate(zip(part.entries, scans, strict=True)):
        real = (scan.height, scan.width)
        stored = turned_size(real, scan.orientation)
        if stored != real and entry.size in (real, stored):
            suspect[n] = entry.size == stored
        else:
            suspect[n] = part.ignores_exif and scan.orientation > 1
            if all(entry.size) and entry.size != real:
                sizes = f"{entry.size[1]:g}x{entry.size[0]:g}, but is {real[1]}x{real[0]}"
                message = f"{entry.image.name} has the stated size {sizes}; the real size is used"
                problems.add(WRONG_SIZE, entry.source, message, entry.line)

    rows = suspect[owners]
    turns = np.array([scan.orientation for scan in scans], int)[owners[rows], None]
    frames = np.where(turns >= 5, limits[rows, ::-1], limits[rows])
    # Of the tools that state the stored size, some show the stored image and some the upright one.
    # Boxes that fit only the stored image must have been drawn on it.
    fit_stored, fit_upright = ((boxes[rows] <= f + 1).all() for f in (frames, limits[rows]))
    turn = part.ignores_exif or (fit_stored and not fit_upright)
    for entry in itertools.compress(part.entries, suspect):
        how = "turned with it" if turn else "taken to be in the upright image, so check them"
        message = f"the labels of {entry.image.name} ignore its EXIF orientation; boxes are {how}"
        problems.add(TURNED if turn else SIDEWAYS, entry.source, message, entry.line)

    upright = boxes * limits if part.fractions else boxes.copy()
    if turn:
        moved = boxes[rows] if part.fractions else boxes[rows] / frames
        moved = np.where(turns >= 5, moved[:, [1, 0, 3, 2]], moved)
        flips = np.tile(np.hstack([np.isin(turns, (2, 3, 6, 7)), np.isin(turns, (3, 4, 7, 8))]), 2)
        upright[rows] = np.where(flips, 1 - moved[:, [2, 3, 0, 1]], moved) * limits[rows]
    return upright
