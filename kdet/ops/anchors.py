"""Anchor grids. They depend only on static shapes, so they are NumPy constants."""

import math
from collections.abc import Sequence

import numpy as np


def anchor_shapes(sides: Sequence[float], ratios: Sequence[float]) -> np.ndarray:
    """Width and height for each height/width ratio at the area of each side, ratio-major."""
    return np.array([(s / math.sqrt(r), s * math.sqrt(r)) for r in ratios for s in sides])


def anchor_grid(image_size: tuple[int, int], stride: int, shapes: np.ndarray) -> np.ndarray:
    """`shapes` centred on every cell, as [A, 4] in the order row, column, shape."""
    ys, xs = ((np.arange(math.ceil(side / stride)) + 0.5) * stride for side in image_size)
    centres = np.stack(np.meshgrid(xs, ys), axis=-1)[:, :, None, :]
    boxes = np.concatenate([centres - shapes / 2, centres + shapes / 2], axis=-1)
    return boxes.reshape(-1, 4).astype(np.float32)
