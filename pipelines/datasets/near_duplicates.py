"""Finding pictures that show nearly the same, such as the frames of a clip, by their thumbnails.

All sums are of small whole numbers, so every machine finds the same groups.
"""

import base64
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from kdet.pipelines.images.pillow_files import stored_pixels

SIDE = 16  # of a thumbnail
SAMPLES = 8  # along each side of a thumbnail's pixel
MAX_STEP = 8  # grey levels. Stronger edges count no more, so one moving object changes little
MIN_LIKENESS = 0.6  # the cosine between the edges of two pictures; unrelated photos are under 0.5
MIN_TEXTURE = 0.3  # the share of a picture that must be neither flat nor a smooth ramp

BLOCK = 128  # pictures that are compared with each other
OVERLAP = 16  # between blocks
HASHED_ORDERS = 6
HASH_BITS = 16


def thumbnail(image: Image.Image) -> str:
    """A decoded image's grey levels, as text for the scan's cache."""
    small = image.resize((SIDE * SAMPLES, SIDE * SAMPLES), Image.Resampling.NEAREST)
    if small.mode not in ("L", "RGB"):
        small = Image.fromarray(stored_pixels(small))
    return base64.b64encode(small.convert("L").reduce(SAMPLES).tobytes()).decode()


def look_alike_groups(keys: Sequence[str], thumbnails: Sequence[str]) -> list[list[str]]:
    """Each key once, in groups that chains of likeness join.

    List the pictures in name order. Several may share a key.
    """
    rows, edges = _edges(thumbnails)
    first_rows: dict[str, int] = {}
    leaders = [first_rows.setdefault(key, row) for row, key in enumerate(keys)]

    def leader(row: int) -> int:
        while leaders[row] != row:
            leaders[row] = leaders[leaders[row]]
            row = leaders[row]
        return row

    for order in _orders(edges):
        for start in range(0, len(order), BLOCK - OVERLAP):
            block = order[start : start + BLOCK]
            firsts = block[_first_of_group(edges[block])]
            for one, other in rows[np.stack([block, firsts], axis=1)[block != firsts]].tolist():
                leaders[leader(one)] = leader(other)
    groups: dict[int, list[str]] = {}
    for key, row in first_rows.items():
        groups.setdefault(leader(row), []).append(key)
    return list(groups.values())


def _edges(thumbnails: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the pictures that have enough texture to compare, and their edges [n, 480]."""
    rows = np.flatnonzero([bool(text) for text in thumbnails])
    pixels = np.frombuffer(b"".join(map(base64.b64decode, thumbnails)), np.uint8)
    grey = pixels.reshape(-1, SIDE, SIDE).astype(np.int16)
    down, across = np.diff(grey, axis=1), np.diff(grey, axis=2)
    textured = (np.abs(np.diff(down, axis=2)) >= 2).mean(axis=(1, 2)) >= MIN_TEXTURE
    steps = np.hstack([side.reshape(-1, SIDE * (SIDE - 1)) for side in (down, across)])
    return rows[textured], steps.clip(-MAX_STEP, MAX_STEP).astype(np.int8)[textured]


def _orders(edges: np.ndarray) -> Iterator[np.ndarray]:
    """Orders in which look-alikes tend to be close, since comparing all pairs takes too long.

    The first is by name. The others are by a hash that similar pictures are likely to share.
    """
    yield np.arange(len(edges))
    if len(edges) <= BLOCK:
        return
    shape = (edges.shape[1], HASHED_ORDERS * HASH_BITS)
    noise = np.frombuffer(hashlib.shake_128(b"kdet").digest(shape[0] * shape[1]), np.int8)
    planes = np.sign(noise).reshape(shape).astype(np.float32)
    blocks = (edges[start : start + BLOCK] for start in range(0, len(edges), BLOCK))
    sides = np.concatenate([block.astype(np.float32) @ planes > 0 for block in blocks])
    for bits in np.hsplit(sides, HASHED_ORDERS):
        yield np.lexsort(bits.T)


def _first_of_group(edges: np.ndarray) -> np.ndarray:
    """For each row, the first row that a chain of likeness joins it to."""
    edges = edges.astype(np.float32)
    products = edges @ edges.T
    lengths = np.sqrt(products.diagonal())
    alike = products >= MIN_LIKENESS * np.outer(lengths, lengths)
    firsts = alike.argmax(axis=1)
    while True:
        reached = firsts[np.where(alike, firsts, len(firsts)).min(axis=1)]
        if (reached == firsts).all():
            return firsts
        firsts = reached
