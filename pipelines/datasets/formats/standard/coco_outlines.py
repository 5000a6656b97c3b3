"""The box around a COCO annotation's polygons or run-length mask."""

from collections.abc import Iterator
from typing import Any

from kdet.pipelines.datasets.formats.shared.objects import Box, enclosing

_NOTHING = (0.0, 0.0, 0.0, 0.0)
_MAX_BITS = 64  # of one length


def around_outline(outline: Any) -> Box:
    """An empty outline gives a box without area."""
    if not outline:
        return _NOTHING
    if isinstance(outline, dict):
        points = _run_ends(outline["counts"], int(outline["size"][0]))
    else:
        polygons = outline if isinstance(outline[0], list) else [outline]
        points = [float(value) for polygon in polygons for value in polygon]
    return enclosing(points) if points else _NOTHING


def _run_ends(counts: list[int] | str, height: int) -> list[float]:
    """Corners that span the mask. Runs go down the columns, and every second one is inside it."""
    if height < 1:
        raise ValueError("the mask has no height")
    points: list[float] = []
    start = 0
    for n, length in enumerate(_decompressed(counts) if isinstance(counts, str) else counts):
        if n % 2 and length > 0:
            (left, top), (right, bottom) = divmod(start, height), divmod(start + length - 1, height)
            if right > left:
                top, bottom = 0, height - 1
            points += [float(left), float(top), float(right + 1), float(bottom + 1)]
        start += length
    return points


def _decompressed(text: str) -> Iterator[int]:
    """Each character has five bits of a signed number, and a sixth that says more follow.

    From the fourth on, a number is the difference from the length two places before.
    """
    lengths: list[int] = []
    value = bits = 0
    for character in text:
        code = ord(character) - ord("0")
        value, bits = value | (code & 31) << bits, bits + 5
        if bits > _MAX_BITS:
            raise ValueError("a run is too long")
        if not code & 32:
            signed = value - (1 << bits) if code & 16 else value
            lengths.append(signed + (lengths[-2] if len(lengths) > 2 else 0))
            yield lengths[-1]
            value = bits = 0
