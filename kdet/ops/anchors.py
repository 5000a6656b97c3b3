"""Anchor grids. They depend only on static shapes, so they are NumPy constants."""

import math
from collections.abc import Sequence

import numpy as np


def anchor_shapes(sides: Sequence[float], ratios: Sequence[float]) -> np.ndarray:
    """Width and height for each height/width ratio at the area of each side, ratio-major."""
    return np.array([(s / math.sqrt(r), s * math.sqrt(r)) for r in ratios for s in sides])


def anchor_grid(
    image_size: tuple[int, int], stride: int, shapes: np.ndarray, on_corners: bool = False
) -> np.ndarray:
    """`shapes` centred on every cell, as [A, 4] in the order row, column, shape.

    `on_corners` puts them on the cells' corners, and rounds spacing and sizes, as torchvision does.
    """
    cells = [math.ceil(side / stride) for side in image_size]
    if on_corners:
        ys, xs = (np.arange(n) * (side // n) for n, side in zip(cells, image_size, strict=True))
        return boxes_around(xs, ys, 2 * np.round(shapes / 2))
    ys, xs = ((np.arange(n) + 0.5) * stride for n in cells)
    return boxes_around(xs, ys, shapes)


def pyramid_anchors(
    image_size: tuple[int, int], strides: Sequence[int], shapes: np.ndarray, on_corners: bool
) -> list[np.ndarray]:
    """A grid for each stride, with an equal part of `shapes`."""
    levels = zip(strides, np.split(shapes, len(strides)), strict=True)
    return [anchor_grid(image_size, *level, on_corners) for level in levels]


def boxes_around(xs: np.ndarray, ys: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    centres = np.stack(np.meshgrid(xs, ys), axis=-1)[:, :, None, :]
    boxes = np.concatenate([centres - shapes / 2, centres + shapes / 2], axis=-1)
    return boxes.reshape(-1, 4).astype(np.float32)
