"""An anchor-free detector in the manner of FCOS, from kdet's public parts and two of its own."""

from dataclasses import dataclass

import keras
import numpy as np
from keras import ops

import kdet
from kdet import parts


def centres(boxes):
    return (boxes[..., :2] + boxes[..., 2:]) / 2


@keras.saving.register_keras_serializable("example")
@dataclass(frozen=True)
class Distances(parts.Coder):
    """From the middle of a cell to the four sides, as logarithms in units of the cell's side."""

    def decode(self, deltas, anchors):
        reach = ops.exp(ops.minimum(deltas, 8.0)) * (anchors[..., 2:3] - anchors[..., :1])
        middle = centres(anchors)
        return ops.concatenate([middle - reach[..., :2], middle + reach[..., 2:]], axis=-1)


@keras.saving.register_keras_serializable("example")
@dataclass(frozen=True)
class NearestCells(parts.Assigner):
    """A cell learns the object whose centre is nearest, and scores it by how well its box fits."""

    radius: float = 12.0  # pixels

    def __call__(self, grids, batch, found):
        offsets = centres(batch.boxes)[:, :, None] - centres(np.concatenate(grids))  # [B, M, A, 2]
        is_object = (batch.labels >= 0) & ~batch.ignore
        distances = ops.where(is_object[..., None], ops.max(ops.abs(offsets), axis=-1), np.inf)
        rows = ops.argmin(distances, axis=1)
        truth = ops.take_along_axis(batch.boxes, rows[..., None], axis=1)
        fit, _ = parts.iou_and_union(truth, found.boxes)
        near = ops.min(distances, axis=1) <= self.radius
        matches = ops.where(near, rows, int(parts.Unmatched.BACKGROUND))
        return parts.Assignment(matches, quality=ops.maximum(fit, 0.1))


def anchor_free(class_names, backbone, **options):
    return kdet.DenseDetector(
        class_names,
        backbone,
        neck=parts.FeaturePyramid(width=32),
        head=parts.SharedTowers(depth=2, norm=True),
        anchors=parts.PyramidAnchors(size=8, scales=[1], ratios=[1]),  # the cells themselves
        assigner=NearestCells(),
        coder=Distances(),
        loss=kdet.losses.MultiTaskLoss(kdet.losses.FocalLoss(alpha=None), "giou", box_weight=2.0),
        **options,
    )
