"""Anchor layouts: the boxes at each cell of each map, and how they are fitted to a dataset."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import keras
import numpy as np

from kdet.anchor_fit import coverage
from kdet.ops.anchors import anchor_grid, anchor_shapes, boxes_around, pyramid_anchors
from kdet.ops.part import Part

Size = tuple[int, int]


class Layout(Part):
    enough_recall: ClassVar[float]  # see `HasAnchors`

    def per_cell(self) -> Sequence[int]:
        """How many anchors a cell has, on each map."""
        raise NotImplementedError

    def sizes(self, image_size: Size) -> np.ndarray:
        """Widths and heights [n, 2], of all maps."""
        raise NotImplementedError

    def grids(self, image_size: Size, map_sizes: Sequence[Size]) -> list[np.ndarray]:
        """The anchors [n, 4] of each map. `map_sizes` are known only for a neck of fixed size."""
        raise NotImplementedError

    def fitted(self, boxes: np.ndarray, image_size: Size) -> Self:
        """A layout with as many anchors, for boxes of these widths and heights [n, 2]."""
        return self

    def recall(self, boxes: np.ndarray, image_size: Size) -> float:
        return round(coverage(boxes, self.sizes(image_size)).recall, 2)


@keras.saving.register_keras_serializable("kdet")
@dataclass(frozen=True)
class PyramidAnchors(Layout):
    """RetinaNet's. The side `size` on the finest map doubles with each stride.

    `scales` multiply that side, and `ratios` are height over width. `on_corners` places and
    rounds the anchors as torchvision does.
    """

    enough_recall = 0.98
    size: float = 32.0
    scales: Sequence[float] = (1.0, 2 ** (1 / 3), 2 ** (2 / 3))
    ratios: Sequence[float] = (0.5, 1.0, 2.0)
    strides: Sequence[int] = (8, 16, 32, 64, 128)
    on_corners: bool = False

    def per_cell(self) -> Sequence[int]:
        return [len(self.scales) * len(self.ratios)] * len(self.strides)

    def sizes(self, image_size: Size) -> np.ndarray:
        sides = np.outer(self.strides, self.scales) * self.size / self.strides[0]
        levels = np.floor(sides) if self.on_corners else sides
        return np.concatenate([anchor_shapes(level, self.ratios) for level in levels])

    def grids(self, image_size: Size, map_sizes: Sequence[Size]) -> list[np.ndarray]:
        return pyramid_anchors(image_size, self.strides, self.sizes(image_size), self.on_corners)

    def fitted(self, boxes: np.ndarray, image_size: Size) -> Self:
        """Smaller anchors send every object to a coarser map, where it is learnt more slowly.

        So they shrink to 16 px if nearly all boxes then match, and else only until half do.
        """
        spreads = (np.linspace(tail, 1 - tail, len(self.ratios)) for tail in (0.03, 0.1, 0.2))
        found = (np.quantile(boxes[:, 1] / boxes[:, 0], shares).round(3) for shares in spreads)
        ratios = [self.ratios, *(tuple(values.tolist()) for values in found)]

        def recall(layout: Self) -> float:
            return layout.recall(boxes, image_size)

        sizes = (self.size, 32.0, 24.0, 16.0, 12.0)  # less would leave gaps between the cells
        best = [max((self.changed(size=s, ratios=r) for r in ratios), key=recall) for s in sizes]
        if recall(modest := max(best[:4], key=recall)) >= self.enough_recall:
            return modest
        return next((x for x in (self, *best) if recall(x) >= 0.5), max(best, key=recall))


@keras.saving.register_keras_serializable("kdet")
@dataclass(frozen=True)
class DefaultBoxes(Layout):
    """SSD's. `scales` are shares of the image: each map's least, and then the last's greatest.

    With `capped`, no box is larger than the image, as in torchvision.
    """

    enough_recall = 0.9
    strides: ClassVar = (8, 16, 32, 64)  # coarser maps divide the image evenly
    boxes_per_cell: Sequence[int]
    scales: Sequence[float]
    capped: bool = False

    def per_cell(self) -> Sequence[int]:
        return self.boxes_per_cell

    def sizes(self, image_size: Size) -> np.ndarray:
        return np.concatenate(self._shares(image_size)) * image_size[::-1]

    def grids(self, image_size: Size, map_sizes: Sequence[Size]) -> list[np.ndarray]:
        # Many boxes tie for a small object, and rounding picks the winner. Working in float32
        # shares of the image, as Caffe and torchvision do, picks the same one.
        grids, pixels = [], np.array(image_size[::-1] * 2, "float32")
        for n, (cells, shares) in enumerate(zip(map_sizes, self._shares(image_size), strict=True)):
            spans = np.divide(image_size, self.strides[n]) if n < len(self.strides) else cells
            ys, xs = (
                (np.arange(count, dtype="float32") + 0.5) / np.float32(span)
                for count, span in zip(cells, spans, strict=True)
            )
            grids.append(boxes_around(xs, ys, shares.astype("float32")) * pixels)
        return grids

    def fitted(self, boxes: np.ndarray, image_size: Size) -> Self:
        """Tries scales that grow by one factor, from a smaller least up to the same greatest."""
        grown = np.geomspace((0.06, 0.045, 0.03), self.scales[-1], len(self.scales), axis=1)
        choices = [self, *(self.changed(scales=tuple(row)) for row in grown.round(4).tolist())]
        return max(choices, key=lambda layout: layout.recall(boxes, image_size))

    def _shares(self, image_size: Size) -> list[np.ndarray]:
        """Each map's box widths and heights, as shares of the image's."""
        stretch = math.sqrt(math.prod(image_size)) / np.array(image_size[::-1])
        levels, bounds = [], itertools.pairwise(self.scales)
        for (least, most), count in zip(bounds, self.boxes_per_cell, strict=True):
            shapes = [(least, least), (math.sqrt(least * most),) * 2]
            for ratio in (2, 3)[: count // 2 - 1]:
                long, short = least * math.sqrt(ratio), least / math.sqrt(ratio)
                shapes += [(long, short), (short, long)]
            levels.append(np.minimum(shapes * stretch, 1 if self.capped else np.inf))
        return levels


@keras.saving.register_keras_serializable("kdet")
@dataclass(frozen=True)
class SteadyBoxes(DefaultBoxes):
    """The default boxes of a square image of `side` px, which keep their size in any other.

    The finest map has a stride of 8, which doubles with each map.
    """

    side: int = 300

    def sizes(self, image_size: Size) -> np.ndarray:
        return super().sizes((self.side, self.side))

    def grids(self, image_size: Size, map_sizes: Sequence[Size]) -> list[np.ndarray]:
        levels = enumerate(self._shares((self.side, self.side)))
        return [anchor_grid(image_size, 8 * 2**n, self.side * shares) for n, shares in levels]
