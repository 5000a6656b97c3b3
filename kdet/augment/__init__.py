"""Batched augmentation that runs inside the training step."""

import keras  # noqa: F401  (first: see kdet.registration)

from kdet.augment.base import Augmentation
from kdet.augment.color import ColorJitter
from kdet.augment.geometry import FlipScaleCrop
from kdet.augment.mosaic import Mosaic
from kdet.augment.zoom_out_crop import ZoomOutCrop

__all__ = ["Augmentation", "ColorJitter", "FlipScaleCrop", "Mosaic", "ZoomOutCrop"]
