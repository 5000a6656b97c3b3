"""Labelled boxes on a picture."""

import colorsys
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from kdet.evaluation.types import Detections
from kdet.pipelines.images.fonts import runs_of
from kdet.storage.atomic import replacing
from kdet.storage.paths import unused_path

LONGEST_JPEG_SIDE = 65_500
_GOLDEN_RATIO = 0.618034  # steps of this keep the hues of any number of classes apart


def draw_detections(
    picture: Image.Image, detections: Detections, names: Sequence[str]
) -> Image.Image:
    """Draw onto `picture`. `names` holds each detection's class name."""
    texts = [f"{name} {score:.2f}" for name, score in zip(names, detections.scores, strict=True)]
    return draw_boxes(picture, detections.boxes, detections.labels, texts)


def draw_boxes(
    picture: Image.Image, boxes: np.ndarray, labels: np.ndarray, texts: Sequence[str]
) -> Image.Image:
    side = float(min(max(picture.size), 10 * min(picture.size)))  # text must fit in a thin strip
    if len(boxes):  # lines and text that suit a large picture would hide small objects
        side = min(side, 20 * float(np.median((boxes[:, 2:] - boxes[:, :2]).max(axis=1))))
    size = max(9, side / 50)
    canvas = ImageDraw.Draw(picture)
    rows = zip(boxes.tolist(), labels.tolist(), texts, strict=True)
    for box, label, text in reversed(list(rows)):  # the best end up on top
        rgb = colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.65, 1.0)
        color = tuple(round(255 * channel) for channel in rgb)
        canvas.rectangle(box, outline=color, width=max(1, round(side / 320)))
        runs = runs_of(text, size, f"#{label}")
        lengths = [canvas.textlength(run, font) for run, font in runs]
        width, height = sum(lengths) + 1, 1.15 * size
        x, y = max(min(box[0], picture.width - width), 0), max(box[1] - height, 0)
        canvas.rectangle((x, y, x + width, y + height), fill=color)
        for (run, font), length in zip(runs, lengths, strict=True):
            canvas.text((x + 1, y + 0.9 * size), run, fill="black", font=font, anchor="ls")
            x += length
    return picture


def save_picture(picture: Image.Image, folder: Path, stem: str) -> Path:
    """A JPEG, or a PNG if it is too long for one. The name is numbered if it is taken."""
    # Pillow does not notice when a full disk cuts its last write short.
    encoded, fits = io.BytesIO(), max(picture.size) <= LONGEST_JPEG_SIDE
    picture.save(encoded, "JPEG" if fits else "PNG", quality=92)
    path = unused_path(folder / f"{stem}.{'jpg' if fits else 'png'}")
    with replacing(path) as place:
        place.write_bytes(encoded.getvalue())
    return path
