"""What four numbers mean where a file does not say, judged by which reading fits the images."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kdet.pipelines.datasets.cleaning import MAX_FRACTION
from kdet.pipelines.datasets.formats.shared.objects import Box, from_centre, from_corner
from kdet.pipelines.datasets.problems import ASSUMED, Problems
from kdet.pipelines.datasets.records import Entry, Object
from kdet.pipelines.images.pillow_files import upright_size
from kdet.storage.reading import FileError

SAMPLE = 300  # images
SLACK = 0.02  # of an image's side, by which a box may overhang and still fit


class Form(NamedTuple):
    meaning: str
    corners: Callable[[float, float, float, float], Box]


CORNERS = Form("two corners", lambda x1, y1, x2, y2: (x1, y1, x2, y2))
CORNER_AND_SIZE = Form("top left corner, width and height", from_corner)
CENTRE_AND_SIZE = Form("centre, width and height", from_centre)


class OpenForm(NamedTuple):
    """The forms that some numbers may have."""

    subject: str  # what holds them
    options: tuple[Form, ...]
    usual: Form | None  # taken if it fits as well as any
    remedy: str  # what would settle it


def settle(entries: Sequence[Entry], question: OpenForm, problems: Problems) -> None:
    """The entries' objects hold the four numbers as stated. This turns them into corners."""
    boxed = [entry for entry in entries if entry.objects]
    if not boxed:
        return
    misfits = _misfits(boxed[:: len(boxed) // SAMPLE + 1], question.options)
    likely = [form for form in question.options if misfits[form] <= 2 * min(misfits.values())]
    form = question.usual if question.usual in likely else likely[0]
    assert form is not None
    if len(likely) > 1 and form != question.usual:
        options = "; or ".join(option.meaning for option in likely)
        raise FileError(boxed[0].source, f"{question.subject} may be {options}. {question.remedy}")
    if len(likely) > 1 or form != (question.usual or question.options[0]):
        why = "as is usual" if len(likely) > 1 else "which alone fits the images"
        message = f"{question.subject} is read as {form.meaning}, {why}. {question.remedy}"
        problems.add(ASSUMED, boxed[0].source, message)
    for entry in boxed:
        assert isinstance(entry.objects, list)
        entry.objects[:] = [Object(*form.corners(*item[:4]), *item[4:]) for item in entry.objects]


def _misfits(entries: Sequence[Entry], forms: Sequence[Form]) -> dict[Form, int]:
    """How many boxes each form leaves without area or past the image's edge."""
    values = [item[:4] for entry in entries for item in entry.objects]
    limits = np.ones((len(values), 2))
    if max(map(max, values)) > MAX_FRACTION:
        limits = np.repeat([*map(_sides, entries)], [len(e.objects) for e in entries], axis=0)
    slack = np.where(np.isfinite(limits), SLACK * limits, 1)
    counts = {}
    for form in forms:
        low, high = np.hsplit(np.array([form.corners(*row) for row in values]), 2)
        misfit = (high <= low) | (low < -slack) | (high > limits + slack)
        counts[form] = int(misfit.any(axis=1).sum())
    return counts


def _sides(entry: Entry) -> tuple[float, float]:
    """Width and height, which are infinite if nothing tells them."""
    try:
        height, width = entry.size if all(entry.size) else upright_size(entry.image)
    except FileError:
        return np.inf, np.inf
    return width, height
