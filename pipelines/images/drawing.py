"""Labelled boxes on a picture."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from kdet.evaluation.types import Detections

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
    side = float(max(picture.size))
    if len(boxes):  # lines and text that suit a large picture would hide small objects
        side = min(side, 20 * float(np.median((boxes[:, 2:] - boxes[:, :2]).max(axis=1))))
    font = ImageFont.load_default(size=max(9, side / 50))
    canvas = ImageDraw.Draw(picture)
    rows = zip(boxes.tolist(), labels.tolist(), texts, strict=True)
    for box, label, text in reversed(list(rows)):  # the best end up on top
        rgb = colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.65, 1.0)
        color = tuple(round(255 * channel) for channel in rgb)
        canvas.rectangle(box, outline=color, width=max(1, round(side / 320)))
        _, _, width, height = canvas.textbbox((1, 0), text, font=font)
        x, y = max(min(box[0], picture.width - width), 0), max(box[1] - height, 0)
        canvas.rectangle((x, y, x + width, y + height), fill=color)
        canvas.text((x + 1, y - 1), text, fill="black", font=font)
    return picture
