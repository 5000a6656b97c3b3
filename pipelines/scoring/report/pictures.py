"""An image with its truth and detections: the whole of it, and close-ups of its errors."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from kdet.evaluation.mistakes import ERRORS, NEAR_IOU, Findings, Outcome
from kdet.evaluation.types import overlaps
from kdet.pipelines.datasets.records import Record
from kdet.pipelines.images.pillow_files import (
    FULL_DEPTH,
    open_image,
    orientation,
    stored_pixels,
    with_end_marker,
)
from kdet.storage.reading import FileError, read_bytes

WHOLE_PIXELS, CLOSE_UP_PIXELS = 1024, 256  # the longer side, at most
CLOSE_UPS = 6


class Box(NamedTuple):
    corners: list[float]  # xyxy in the image's pixels
    kind: str  # an outcome's name, "truth" or "optional"
    text: str


class View(NamedTuple):
    window: list[float]  # xyxy in the image's pixels
    jpeg: bytes | None
    boxes: list[Box]


def illustrate(record: Record, findings: Findings, names: Sequence[str]) -> dict[str, Any]:
    """`findings` are the image's own. Without its file, the boxes are shown alone."""
    truth = record.truth
    notes = np.select([truth.crowd, truth.difficult], [" (crowd)", " (difficult)"], "")
    objects = [
        Box(box, "optional" if note else "truth", names[label] + note)
        for box, label, note in zip(truth.boxes.tolist(), truth.labels, notes, strict=True)
    ]
    found = [_box(names, *row) for row in zip(*(f.tolist() for f in findings[:-1]), strict=True)]
    corners = np.concatenate([truth.boxes, findings.boxes])
    picture = _picture(record)
    stated = record.size[::-1] if all(record.size) else corners[:, 2:].max(axis=0).clip(1)
    size = np.array(picture.size if picture else stated, float)

    def close_up(row: int) -> View:
        """The error and the objects that it overlaps, without other detections."""
        window = _around(findings.boxes[row], size)
        seen = np.flatnonzero(overlaps(findings.boxes[[row]], truth.boxes)[1] >= NEAR_IOU)
        return _view(picture, window, CLOSE_UP_PIXELS, [*(objects[n] for n in seen), found[row]])

    return {
        "whole": _view(picture, np.append([0, 0], size), WHOLE_PIXELS, objects + found),
        "close_ups": [close_up(row) for row in _examples(findings)],
        "counts": np.bincount(findings.outcomes, minlength=len(Outcome)),
    }


def _box(
    names: Sequence[str], box: list[float], score: float, label: int, true_label: int, outcome: int
) -> Box:
    text = names[label] if outcome == Outcome.MISSED else f"{names[label]} {score:.2f}"
    if outcome == Outcome.WRONG_CLASS:
        text += f", labelled {names[true_label]}"
    return Box(box, Outcome(outcome).name.lower(), text)


def _examples(findings: Findings) -> list[int]:
    """The most confident error of each kind, then the second of each, and so on."""
    ranked = np.argsort(-findings.scores, kind="stable")
    kinds = (ranked[findings.outcomes[ranked] == kind][:CLOSE_UPS] for kind in ERRORS)
    turns = sorted((turn, row) for rows in kinds for turn, row in enumerate(rows.tolist()))
    return [row for _, row in turns[:CLOSE_UPS]]


def _around(box: np.ndarray, size: np.ndarray) -> np.ndarray:
    """A window on `box` and its surroundings: a square, as far as the image allows."""
    sides = np.minimum(max(2 * (box[2:] - box[:2]).max(), 48), size)
    corner = np.clip((box[:2] + box[2:] - sides) / 2, 0, size - sides)
    return np.append(corner, np.minimum(corner + sides, size))


def _view(picture: Image.Image | None, window: np.ndarray, most: int, boxes: list[Box]) -> View:
    if picture is None:
        return View(window.tolist(), None, boxes)
    sides = window[2:] - window[:2]
    shape = np.ceil(sides * min(most / sides.max(), 1)).astype(int)
    part = picture.resize(tuple(shape), box=tuple(window), reducing_gap=2)
    jpeg = io.BytesIO()
    part.save(jpeg, "JPEG", quality=80)
    return View(window.tolist(), jpeg.getvalue(), boxes)


def _picture(record: Record) -> Image.Image | None:
    try:
        encoded = with_end_marker(read_bytes(record.path))
        with open_image(record.path, encoded) as image:
            picture = Image.fromarray(stored_pixels(image, record.bit_depth or FULL_DEPTH, encoded))
            picture.getexif()[ExifTags.Base.Orientation] = orientation(image)
    except FileError:  # results on COCO annotations need no images
        return None
    return ImageOps.exif_transpose(picture)
