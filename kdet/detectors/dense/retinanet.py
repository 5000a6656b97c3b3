"""RetinaNet (Lin et al., 2017)."""

from collections.abc import Sequence
from typing import Any

import keras

from kdet.detectors.dense.assigners import AdaptiveAssigner, OverlapAssigner
from kdet.detectors.dense.base import DenseDetector
from kdet.detectors.dense.layouts import PyramidAnchors
from kdet.losses.multitask import MultiTaskLoss
from kdet.networks.heads import SharedTowers
from kdet.networks.necks import FeaturePyramid


@keras.saving.register_keras_serializable("kdet")
class RetinaNet(DenseDetector):
    """A feature pyramid from P3 to P7 with two shared towers. The default parts are the paper's.

    One departure: candidates for suppression are the best of all levels together, where the paper
    takes 1,000 from each.

    Args:
        backbone: Gives "C3", "C4" and "C5".
        width: Sets that of the `FeaturePyramid`.
        depth, tower_norm: Set `depth` and `norm` of the `SharedTowers`.
        anchor_size, anchor_scales, anchor_ratios: Set those of the `PyramidAnchors`.
        atss: Chooses between `AdaptiveAssigner` and `OverlapAssigner`.
        torchvision: Chooses its P6, its placing of anchors, and 1,000 candidates from a level.
        **kwargs: See `DenseDetector`.
    """

    def __init__(
        self,
        class_names: Sequence[str],
        backbone: keras.Model,
        loss: MultiTaskLoss | None = None,
        width: int | None = None,
        depth: int | None = None,
        anchor_size: float | None = None,
        anchor_scales: Sequence[float] | None = None,
        anchor_ratios: Sequence[float] | None = None,
        torchvision: bool = False,
        tower_norm: bool | None = None,
        atss: bool | None = None,
        **kwargs: Any,
    ) -> None:
        neck = kwargs.pop("neck", FeaturePyramid()).changed(width=width)
        head = kwargs.pop("head", SharedTowers()).changed(depth=depth, norm=tower_norm)
        anchors = kwargs.pop("anchors", PyramidAnchors())
        anchors = anchors.changed(size=anchor_size, scales=anchor_scales, ratios=anchor_ratios)
        if atss is not None or "assigner" not in kwargs:
            kwargs["assigner"] = AdaptiveAssigner() if atss else OverlapAssigner()
        if torchvision:
            neck, anchors = neck.changed(p6_from="P5"), anchors.changed(on_corners=True)
            kwargs["level_cap"] = 1000
        super().__init__(class_names, backbone, neck, head, anchors, loss=loss, **kwargs)
