"""Assigners: which object each anchor learns."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import keras
import numpy as np
from keras import ops

from kdet.ops.matching import match, match_adaptively, match_in_two_steps
from kdet.ops.part import Part
from kdet.ops.types import Batch, Tensor


class Predictions(NamedTuple):
    """What the network now says at each anchor. No gradient flows through these."""

    boxes: Tensor  # [B, A, 4]
    scores: Tensor  # [B, A, K]


class Assignment(NamedTuple):
    matches: Tensor  # [B, A] int32: the row of the anchor's object, or an `Unmatched` value
    quality: Tensor = None  # [B, A]: a positive's class target and weight, in place of 1


class Assigner(Part):
    needs_like_anchors: ClassVar[bool] = False  # whether anchors must have the objects' shapes

    def __call__(self, grids: list[np.ndarray], batch: Batch, found: Predictions) -> Assignment:
        """`grids` has the anchors [n, 4] of each map."""
        raise NotImplementedError


@keras.saving.register_keras_serializable("kdet")
@dataclass(frozen=True)
class OverlapAssigner(Assigner):
    """By two fixed IoUs, as in RetinaNet. Every object also keeps its best anchors."""

    needs_like_anchors = True
    positive_iou: float = 0.5
    background_iou: float = 0.4

    def __call__(self, grids: list[np.ndarray], batch: Batch, found: Predictions) -> Assignment:
        anchors = ops.convert_to_tensor(np.concatenate(grids))
        return Assignment(match(anchors, batch, self.positive_iou, self.background_iou))


@keras.saving.register_keras_serializable("kdet")
@dataclass(frozen=True)
class TwoStepAssigner(Assigner):
    """SSD's, which `match_in_two_steps` describes."""

    needs_like_anchors = True
    positive_iou: float = 0.5
    one_to_one: bool = True

    def __call__(self, grids: list[np.ndarray], batch: Batch, found: Predictions) -> Assignment:
        anchors = ops.convert_to_tensor(np.concatenate(grids))
        return Assignment(match_in_two_steps(anchors, batch, self.positive_iou, self.one_to_one))


@keras.saving.register_keras_serializable("kdet")
@dataclass(frozen=True)
class AdaptiveAssigner(Assigner):
    """ATSS, which needs only one anchor in each cell. `least_side` is the finest stride."""

    least_side: float = 8

    def __call__(self, grids: list[np.ndarray], batch: Batch, found: Predictions) -> Assignment:
        return Assignment(match_adaptively(grids, batch, self.least_side))
