"""SSD (Liu et al., 2016)."""

from collections.abc import Sequence
from typing import Any

import keras

from kdet.augment.recipes import augmentation_layers
from kdet.detectors.dense.assigners import TwoStepAssigner
from kdet.detectors.dense.base import DenseDetector
from kdet.detectors.dense.layouts import DefaultBoxes
from kdet.errors import InputError
from kdet.losses.multitask import MultiTaskLoss
from kdet.losses.softmax import SoftmaxLoss
from kdet.networks.heads import Predictors
from kdet.networks.necks import ExtraLayers
from kdet.ops.coding import WEIGHTED_DELTAS

BOXES_PER_CELL = {300: (4, 6, 6, 6, 4, 4), 512: (4, 6, 6, 6, 6, 4, 4)}
# The released models' box sizes, in image sizes: each map's least, and then the last's greatest.
SCALES = {
    (300, "voc"): (0.1, 0.2, 0.37, 0.54, 0.71, 0.88, 1.05),
    (300, "coco"): (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05),
    (512, "voc"): (0.07, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.05),
    (512, "coco"): (0.04, 0.1, 0.26, 0.42, 0.58, 0.74, 0.9, 1.06),
}


@keras.saving.register_keras_serializable("kdet")
class SSD(DenseDetector):
    """Convolutional predictors on maps of falling size. The default parts are the paper's.

    Args:
        backbone: Gives "C3" and "C4" and, unless it is named "vgg16", "C5".
        loss: Default: softmax with three hard negatives per positive, and smooth L1.
        design: 300 or 512: the extra layers, and the default `image_size`.
        scales: Of the default boxes: "coco" or "voc" for the released tables, "formula" for the
            paper's 0.2 to 0.9, or one more share of the image size than there are maps.
        width: Sets that of the neck.
        torchvision: Chooses its capped default boxes, its matching, and 400 candidates of a class.
        **kwargs: See `DenseDetector`.
    """

    saved_settings = (*DenseDetector.saved_settings, "design")
    size_multiple = 1
    smooth_l1_beta = 1.0
    has_background = True
    score_threshold, nms_threshold, max_detections = 0.01, 0.45, 200

    def __init__(
        self,
        class_names: Sequence[str],
        backbone: keras.Model,
        loss: MultiTaskLoss | None = None,
        design: int = 300,
        scales: str | Sequence[float] | None = None,
        width: float | None = None,
        torchvision: bool = False,
        image_size: int | Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        if design not in BOXES_PER_CELL:
            raise InputError(f"SSD's design must be 300 or 512, not {design!r}")
        neck = kwargs.pop("neck", ExtraLayers(design)).changed(width=width)
        anchors = kwargs.pop(
            "anchors", DefaultBoxes(BOXES_PER_CELL[design], SCALES[design, "coco"])
        )
        if scales is not None:
            anchors = anchors.changed(scales=_scales(design, scales))
        defaults = {"head": Predictors(), "assigner": TwoStepAssigner(), "coder": WEIGHTED_DELTAS}
        kwargs = {**defaults, "resize": "stretch", "image_size": image_size or design, **kwargs}
        if torchvision:
            anchors = anchors.changed(capped=True)
            kwargs |= {"assigner": TwoStepAssigner(one_to_one=False), "class_cap": 400}
        if kwargs.get("augmentation") is None:
            kwargs["augmentation"] = augmentation_layers(ssd=True)
        super().__init__(class_names, backbone, neck, anchors=anchors, loss=loss, **kwargs)
        self.design = design

    @classmethod
    def default_loss(cls, box_loss: keras.losses.Loss | str, weight: float) -> MultiTaskLoss:
        return MultiTaskLoss(SoftmaxLoss(), box_loss, box_weight=weight, negatives_per_positive=3)


def _scales(design: int, scales: str | Sequence[float]) -> tuple[float, ...]:
    maps = len(BOXES_PER_CELL[design])
    if scales == "formula":
        return tuple(0.2 + 0.7 * k / (maps - 1) for k in range(maps + 1))
    if isinstance(scales, str) and (design, scales) in SCALES:
        return SCALES[design, scales]
    if isinstance(scales, str) or len(scales) != maps + 1 or min(scales) <= 0:
        raise InputError(f"scales must be coco, voc, formula or {maps + 1} numbers above 0")
    return tuple(scales)
