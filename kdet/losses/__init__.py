"""Detection losses, usable in any Keras model."""

import keras  # noqa: F401  (first: see kdet.registration)

from kdet.losses.focal import FocalLoss
from kdet.losses.hierarchical import HierarchicalLoss
from kdet.losses.iou import CIoULoss, DIoULoss, GIoULoss, IoULoss, OverlapLoss
from kdet.losses.multitask import MultiTaskLoss
from kdet.losses.smooth_l1 import SmoothL1Loss
from kdet.losses.softmax import SoftmaxLoss

__all__ = [
    "CIoULoss",
    "DIoULoss",
    "FocalLoss",
    "GIoULoss",
    "HierarchicalLoss",
    "IoULoss",
    "MultiTaskLoss",
    "OverlapLoss",
    "SmoothL1Loss",
    "SoftmaxLoss",
]
