"""`letterbox.py` in NumPy and Pillow, for exports that run without TensorFlow.

It gives the same pixels, but for a rare value that rounds the other way.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from kdet.evaluation.types import Detections, box_areas
from kdet.padding import DARKNET_GREY, FILL
from kdet.pipelines.images.tiles import Size

RESIZE_RULES = ("letterbox", "stretch", "centred")


class Fitted(NamedTuple):
    pixels: np.ndarray  # [H, W, 3] uint8
    extent: Size  # the height and width that the picture covers
    size: Size  # its original height and width
    offset: Size  # its top and left

    def in_picture(self, found: Detections) -> Detections:
        """From the canvas to the original pixels, without the boxes that lie on the padding."""
        extent, size, offset = map(_per_corner, (self.extent, self.size, self.offset))
        boxes = ((found.boxes - offset) * (size / extent)).clip(0, size)
        return found._replace(boxes=boxes).select(box_areas(boxes) > 0)


def fitted(image: np.ndarray, canvas: Size, resize: str) -> Fitted:
    size = np.array(image.shape[:2])
    scales = np.array(canvas, "float32") / size.astype("float32")
    if resize == "centred":
        tight = int(scales.argmin())
        extent = (size * canvas[tight] // size[tight]).clip(1, canvas)
    else:
        extent = size.astype("float32") * (scales if resize == "stretch" else scales.min())
        extent = extent.round().clip(1).astype(int)
    height, width = extent.tolist()
    top, left = ((canvas - extent) // 2).tolist() if resize == "centred" else (0, 0)
    pixels = np.full((*canvas, 3), DARKNET_GREY if resize == "centred" else FILL, "uint8")
    if image.shape[:2] == (height, width):
        pixels[top : top + height, left : left + width] = image
    else:
        exact = (_averaged if scales.min() < 0.5 else _bilinear)(image, height, width)
        pixels[top : top + height, left : left + width] = exact + np.float32(0.5)
    return Fitted(pixels, (height, width), (image.shape[0], image.shape[1]), (top, left))


def _per_corner(size: Size) -> np.ndarray:
    height, width = size
    return np.array([width, height, width, height], "float32")


def _averaged(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear, with a kernel as wide as the reduction. In uint8, Pillow would round twice."""
    bands = (band.convert("F") for band in Image.fromarray(image).split())
    resized = (band.resize((width, height), Image.Resampling.BILINEAR) for band in bands)
    return np.dstack([np.asarray(band) for band in resized])


def _bilinear(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """From the nearest four pixels. Rows are flat, since NumPy is slow on a short last axis."""
    rows = image.reshape(len(image), -1)
    above, below, share = _neighbours(image.shape[0], height)
    rows = _between(rows[above], rows[below], share[:, None])
    left, right, share = _neighbours(image.shape[1], width)
    mixed = _between(_columns(rows, left), _columns(rows, right), share.repeat(3))
    return mixed.reshape(height, width, 3)


def _columns(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The three values of the pixels at `places`, in each flat row."""
    return rows.take((3 * places[:, None] + np.arange(3)).ravel(), axis=1)


def _neighbours(old: int, new: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new pixel, the old ones on either side of its centre, and the second's weight."""
    places = (np.arange(new, dtype="float32") + 0.5) * (np.float32(old) / np.float32(new)) - 0.5
    first = np.floor(places)
    return first.clip(0).astype(int), np.ceil(places).clip(0, old - 1).astype(int), places - first


def _between(first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    mixed = second.astype("float32")
    mixed -= first
    mixed *= share
    mixed += first
    return mixed
