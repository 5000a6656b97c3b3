"""The usual layers in their order."""

from typing import Any

from kdet.augment.base import Augmentation
from kdet.augment.color import ColorJitter
from kdet.augment.geometry import FlipScaleCrop
from kdet.augment.mosaic import Mosaic
from kdet.augment.zoom_out_crop import ZoomOutCrop


def augmentation_layers(
    mosaic: float = 0.0,
    color_jitter: bool = True,
    flip: float = 0.5,
    ssd: bool = False,
    **geometry: Any,
) -> list[Augmentation]:
    """`geometry` has arguments of `FlipScaleCrop`. If there are any, it replaces SSD's crop."""
    layers: list[Augmentation] = []
    if color_jitter:
        strong = {"brightness": 0.125, "contrast": 0.5, "saturation": 0.5, "hue": 0.05}
        layers.append(ColorJitter(**strong, probability=0.5) if ssd else ColorJitter())
    layers.append(ZoomOutCrop(flip) if ssd and not geometry else FlipScaleCrop(flip, **geometry))
    if geometry.get("crop"):  # cropping first leaves fewer pixels to jitter
        layers.reverse()
    return [*layers, Mosaic(mosaic)] if mosaic else layers
