"""What Fast and Faster R-CNN share: one pass over the image, and a head on pooled features."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops

from kdet.detectors.regions.base import RegionDetector, narrowed, output_layer
from kdet.detectors.regions.layers import RoIPooling
from kdet.losses.multitask import MultiTaskLoss
from kdet.networks.backbones.stages import features_of
from kdet.networks.heads import dense_head, proposal_head
from kdet.networks.necks import feature_pyramid
from kdet.ops.indexing import gather
from kdet.ops.types import Batch, Tensor


class PooledDetector(RegionDetector):
    """Its network has the parts "trunk", "pool", "head" and, with `proposal_outputs`, "rpn".

    Args:
        backbone: Gives "C4", or for a pyramid "C2" to "C5".
        width: Channels in the maps, at most.
        head_width: Units in fc6 and fc7.
        dropout: After each of them.
        pooling: "max", "align", or "unaligned" for torchvision's first form of RoI align.
        proposal_outputs: The RPN's anchors in each cell, and its logits for each.
    """

    saved_settings = (*RegionDetector.saved_settings, "width", "head_width", "dropout", "pooling")
    strides: tuple[int, ...] = (16,)

    def __init__(
        self,
        class_names: Sequence[str],
        backbone: keras.Model,
        loss: MultiTaskLoss | None = None,
        width: int = 512,
        head_width: int = 4096,
        dropout: float = 0.5,
        pooling: str = "max",
        proposal_outputs: tuple[int, int] | None = None,
        **kwargs: Any,
    ) -> None:
        trunk = _trunk(backbone, width, pyramid=len(self.strides) > 1)
        images = keras.Input((None, None, 3), name="images")
        proposals = keras.Input((None, 4), dtype="float32", name="proposals")
        maps = keras.tree.flatten(trunk(images))
        pooled = RoIPooling(pooling, self.strides[:4], name="pool")(maps, proposals)
        features = dense_head(pooled.shape[-1], head_width, dropout)(pooled)
        columns = len(class_names) + 1
        outputs = {
            name: output_layer(name, units, spread)(features)
            for name, units, spread in (
                ("class_logits", columns, 0.01),
                ("box_deltas", 4 * columns, 0.001),
            )
        }
        if proposal_outputs:
            outputs |= proposal_head(maps[0].shape[-1], len(maps), *proposal_outputs)(maps)
        network = keras.Model({"images": images, "proposals": proposals}, outputs, name="network")
        super().__init__(network, class_names, backbone.name, loss, **kwargs)
        self.width = width
        self.head_width = head_width
        self.dropout = dropout
        self.pooling = pooling

    def maps(self, images: Tensor, training: bool) -> list[Tensor]:
        return keras.tree.flatten(self.part("trunk", images, training=training))

    def head_rows(self, maps: list[Tensor], regions: Tensor, training: bool) -> dict[str, Tensor]:
        pooled = self.part("pool", maps, regions, training=training)
        features = self.part("head", pooled, training=training)
        return {name: self.part(name, features) for name in ("class_logits", "box_deltas")}

    def head_terms(
        self, maps: list[Tensor], batch: Batch, proposals: Tensor, training: bool
    ) -> dict[str, Tensor]:
        regions, labels, truth = self.sampled_regions(batch, proposals, training)
        rows = self.head_rows(maps, regions, training)
        logits, deltas = (
            self.by_image(rows[key], regions) for key in ("class_logits", "box_deltas")
        )
        own = ops.reshape(ops.maximum(labels + 1, 0), (-1, 1))  # each region's class's deltas
        deltas = gather(ops.reshape(deltas, (-1, logits.shape[-1], 4)), own)
        deltas = ops.reshape(deltas, (-1, regions.shape[1], 4))
        return self.objective.batch_terms(labels, logits, truth, deltas, regions, self.coder)

    def head_candidates(self, maps: list[Tensor], regions: Tensor) -> tuple[Tensor, Tensor]:
        found = self.in_chunks(lambda some: self.head_rows(maps, some, False), regions)
        return self.decoded(regions, self.class_scores(found["class_logits"]), found["box_deltas"])


def _trunk(backbone: keras.Model, width: int, pyramid: bool) -> keras.Model:
    images = keras.Input((None, None, 3), name="images")
    if pyramid:
        features = features_of(backbone, images, ("C2", "C3", "C4", "C5"))
        maps = list(feature_pyramid(features, width, lowest=2).values())
        maps.append(layers.MaxPooling2D(1, 2)(maps[-1]))  # P6, for the RPN alone
    else:
        maps = [narrowed(features_of(backbone, images, ("C4",))["C4"], width)]
    return keras.Model(images, maps, name="trunk")
