"""What the anchor and region families share: a backbone, and a class loss plus a box loss."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.losses.multitask import MultiTaskLoss
from kdet.losses.smooth_l1 import SmoothL1Loss
from kdet.networks.backbones.stages import freeze_stages
from kdet.ops.types import Tensor


class MultiTaskDetector(Detector):
    """Its network has a layer named `backbone_name`, and gives class logits and box deltas."""

    loss_names: ClassVar[tuple[str, ...]] = ("class_loss", "box_loss")
    smooth_l1_beta: ClassVar[float] = 1 / 9
    has_background: ClassVar[bool] = False  # a softmax with it in column 0, and not sigmoids

    def __init__(
        self,
        network: keras.Model,
        class_names: Sequence[str],
        backbone_name: str,
        loss: MultiTaskLoss | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, class_names, **kwargs)
        self.backbone_name = backbone_name
        # Keras owns the attribute `loss`.
        self.objective = loss or self.default_loss(SmoothL1Loss(self.smooth_l1_beta), 1.0)
        if self.objective.has_background != self.has_background:
            must = "must" if self.has_background else "cannot"
            raise InputError(f"the class loss of {type(self).__name__} {must} be a SoftmaxLoss")

    @classmethod
    def default_loss(cls, box_loss: keras.losses.Loss | str, weight: float) -> MultiTaskLoss:
        return MultiTaskLoss(box_loss=box_loss, box_weight=weight)

    @classmethod
    def box_loss_options(
        cls, box_loss: keras.losses.Loss | str, weight: float, like: Any = None
    ) -> dict[str, Any]:
        if box_loss == "smooth_l1":
            box_loss = SmoothL1Loss(cls.smooth_l1_beta)
        loss = cls.default_loss(box_loss, weight)
        if like is not None:
            box_loss, loss = loss.box_loss, type(like).from_config(like.get_config())
            loss.box_loss, loss.box_weight = box_loss, weight
        return {"loss": loss}

    def loss_settings(self) -> MultiTaskLoss:
        return self.objective

    def get_backbone(self) -> keras.Model:
        return self.network.get_layer(self.backbone_name)

    def freeze_stages(self, stages: int) -> None:
        freeze_stages(self.get_backbone(), stages)

    def class_scores(self, logits: Tensor) -> Tensor:
        return ops.softmax(logits)[..., 1:] if self.has_background else ops.sigmoid(logits)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "backbone": keras.saving.serialize_keras_object(self.get_backbone()),
            "loss": keras.saving.serialize_keras_object(self.objective),
        }
