"""Fast R-CNN (Girshick, 2015)."""

from collections.abc import Sequence
from typing import Any

import keras

from kdet.detectors.regions.pooled import PooledDetector
from kdet.ops.boxes import clip
from kdet.ops.types import Batch, Tensor, split_inputs


@keras.saving.register_keras_serializable("kdet")
class FastRCNN(PooledDetector):
    """RoI pooling and a multi-task head on given proposals. Defaults are the paper's.

    Args:
        search_size: The longer side at which selective search sees a picture.
        **kwargs: See `PooledDetector`, `RegionDetector` and `Detector`.
    """

    saved_settings = (*PooledDetector.saved_settings, "search_size")
    background_iou = 0.1

    def __init__(
        self,
        class_names: Sequence[str],
        backbone: keras.Model,
        search_size: int = 500,
        **kwargs: Any,
    ) -> None:
        kwargs = {"regions_per_image": 64, "max_proposals": 2000, **kwargs}
        super().__init__(class_names, backbone, **kwargs)
        self.use_selective_search(search_size)

    def loss_terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        proposals = self.given_proposals(batch.proposals)
        return self.head_terms(self.maps(batch.images, training), batch, proposals, training)

    def candidates(self, inputs: Any) -> tuple[Tensor, Tensor]:
        images, proposals = split_inputs(inputs)
        regions = clip(self.given_proposals(proposals), *images.shape[1:3])
        return self.head_candidates(self.maps(images, training=False), regions)
