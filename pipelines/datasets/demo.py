"""The built-in dataset: shapes of many sizes that overlap, among clutter of the same colours."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

CLASS_NAMES = ("disc", "ring", "triangle", "square", "star", "cross")
IMAGE_SIZE = 384
SPLIT_SIZES = {"train": 480, "val": 80}
RADII = (20, 90)
MAX_HIDDEN = 0.35  # the most of a shape that later ones may cover


def write_demo_dataset(
    root: Path, split_sizes: dict[str, int] = SPLIT_SIZES, seed: int = 0
) -> Path:
    """Generate the dataset in COCO's layout under `root`, and return `root`."""
    rng = np.random.default_rng(seed)
    (root / "annotations").mkdir(parents=True)
    for split, count in split_sizes.items():
        (root / split).mkdir()
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id in range(1, count + 1):
            picture, objects = _scene(rng)
            name = f"{split}{image_id:04}.jpg"
            picture.save(root / split / name, quality=90)
            size = {"height": picture.height, "width": picture.width}
            images.append({"id": image_id, "file_name": name, **size})
            for label, (x1, y1, x2, y2) in objects:
                ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
                box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
                annotations.append({**ids, **box, "iscrowd": 0})
        categories = [{"id": n, "name": name} for n, name in enumerate(CLASS_NAMES, start=1)]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))
    return root


def _scene(rng: np.random.Generator) -> tuple[Image.Image, list[tuple[int, tuple[int, ...]]]]:
    wash = Image.fromarray(rng.integers(20, 130, (5, 5, 3), dtype=np.uint8))
    picture = wash.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC)
    _add_clutter(picture, rng)

    objects: list[tuple[int, tuple[int, ...]]] = []
    owner = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)  # which shape shows at each pixel, from 1
    areas: list[int] = []
    for _ in range(rng.integers(0, 10)):
        label = int(rng.integers(len(CLASS_NAMES)))
        mask = _shape_mask(CLASS_NAMES[label], rng)
        covered = np.asarray(mask) > 0
        showing = np.bincount(owner[~covered & (owner > 0)], minlength=len(areas) + 1)[1:]
        if (showing < (1 - MAX_HIDDEN) * np.array(areas)).any():
            continue
        picture.paste(_color(rng), mask=mask)
        areas.append(int(covered.sum()))
        owner[covered] = len(areas)
        objects.append((label, mask.getbbox() or ()))

    noise = rng.integers(-12, 13, (IMAGE_SIZE, IMAGE_SIZE, 1), dtype=np.int16)
    return Image.fromarray(np.clip(np.asarray(picture) + noise, 0, 255).astype(np.uint8)), objects


def _color(rng: np.random.Generator) -> tuple[int, ...]:
    return tuple(rng.permutation([rng.integers(190, 256), *rng.integers(0, 256, 2)]).tolist())


def _add_clutter(picture: Image.Image, rng: np.random.Generator) -> None:
    canvas = ImageDraw.Draw(picture)
    for _ in range(rng.integers(6, 14)):
        start = rng.uniform(0, IMAGE_SIZE, 2)
        width = int(rng.integers(2, 7))
        if rng.random() < 0.5:
            path = start + np.cumsum(rng.normal(0, 40, (4, 2)), axis=0)
            canvas.line(path.ravel().tolist(), _color(rng), width)
        else:
            angle = rng.uniform(0, 360)
            bounds = [*start, *start + rng.uniform(30, 140, 2)]
            canvas.arc(bounds, angle, angle + rng.uniform(60, 170), _color(rng), width)


def _shape_mask(name: str, rng: np.random.Generator) -> Image.Image:
    radius = np.exp(rng.uniform(*np.log(RADII)))
    stretch = np.array([1.0, rng.uniform(0.7, 1.0)])[rng.permutation(2)]
    centre = rng.uniform(radius, IMAGE_SIZE - radius, 2)
    turn = np.exp(2j * np.pi * rng.random())
    mask = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))

    def fill(outline: np.ndarray, value: int) -> None:
        points = outline * turn * radius
        xy = np.stack([points.real, points.imag], axis=1) * stretch + centre
        ImageDraw.Draw(mask).polygon(xy.ravel().tolist(), value)

    fill(_OUTLINES[name], 255)
    if name == "ring":
        fill(0.55 * _OUTLINES[name], 0)
    return mask


def _regular(corners: int) -> np.ndarray:
    return np.exp(2j * np.pi * np.arange(corners) / corners)


# Corners as complex numbers within the unit circle.
_OUTLINES = {
    "disc": _regular(48),
    "ring": _regular(48),
    "triangle": _regular(3),
    "square": _regular(4),
    "star": _regular(10) * np.tile([1.0, 0.45], 5),
    "cross": np.outer(_regular(4), [0.95 - 0.28j, 0.95 + 0.28j, 0.28 + 0.28j]).ravel(),
}
