"""Sampling, scoring and decoding regions, wherever they come from."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import keras
from keras import initializers, layers, ops

from kdet.backend import loops
from kdet.detectors.base import Channels
from kdet.detectors.multitask import MultiTaskDetector
from kdet.errors import InputError
from kdet.losses.multitask import MultiTaskLoss
from kdet.losses.softmax import SoftmaxLoss
from kdet.ops.boxes import area, clip
from kdet.ops.coding import WEIGHTED_DELTAS
from kdet.ops.indexing import gather
from kdet.ops.matching import match_by_overlap, matched_truth, overlaps
from kdet.ops.replicas import uniform_rows
from kdet.ops.sampling import sample, spread_keys
from kdet.ops.types import ANY_BOX, PADDING, Batch, Tensor, Unmatched

FOREGROUND_IOU, FOREGROUND_SHARE = 0.5, 0.25


class RegionDetector(MultiTaskDetector):
    """Its network takes "images" and "proposals" [B, R, 4], and gives a row for each proposal of
    "class_logits" [K + 1] and "box_deltas" [4 * (K + 1)], with the background first.

    Args:
        regions_per_image: How many proposals are sampled for the loss.
        max_proposals: How many are kept of those found for an image.
    """

    saved_settings = (*MultiTaskDetector.saved_settings, "regions_per_image", "max_proposals")
    size_multiple = 8
    nms_threshold = 0.3
    coder = WEIGHTED_DELTAS
    smooth_l1_beta = 1.0
    has_background = True
    background_iou: ClassVar[float] = 0.0  # below it, a region only fills a sample that is short
    regions_at_once: ClassVar[int] = 256  # of each image in inference, which bounds the memory

    def __init__(
        self,
        network: keras.Model,
        class_names: Sequence[str],
        backbone_name: str,
        loss: MultiTaskLoss | None,
        regions_per_image: int,
        max_proposals: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, class_names, backbone_name, loss, **kwargs)
        self.regions_per_image = regions_per_image
        self.max_proposals = max_proposals
        self.generator = keras.random.SeedGenerator()

    @classmethod
    def default_loss(cls, box_loss: keras.losses.Loss | str, weight: float) -> MultiTaskLoss:
        return MultiTaskLoss(SoftmaxLoss(), box_loss, box_weight=weight, per="row")

    def get_backbone(self) -> keras.Model:
        return self.network.get_layer("trunk").get_layer(self.backbone_name)

    def output_channels(self) -> dict[str, Channels]:
        names = (0, *self.class_names)
        return {
            "class_logits": [(0, name) for name in names],
            "box_deltas": [(n, name) for name in names for n in range(4)],
        }

    def keep_up_to(self, detections: int) -> None:
        more = detections > self.max_detections
        super().keep_up_to(detections)
        if more:
            self.max_proposals = max(self.max_proposals, 2 * detections)

    def use_selective_search(self, side: int) -> None:
        if self.tile:
            raise InputError("tiles are not for models that need selective search")
        self.search_size = side

    def part(self, name: str, *inputs: Any, training: bool = False) -> Any:
        return self.network.get_layer(name)(*inputs, training=training)

    def given_proposals(self, proposals: Tensor | None) -> Tensor:
        if proposals is None:
            raise InputError(
                f'{self.name} needs x = {{"images", "proposals"}}. kdet.batches and kdet.predict '
                "find the proposals, and kdet.propose does for your own images"
            )
        return proposals

    def augmented(self, batch: Batch) -> Batch:
        """Proposals travel as boxes of one more class, so that any layer moves them too."""
        if batch.proposals is None:
            return super().augmented(batch)
        mark, real = len(self.class_names), area(batch.proposals) > 0
        joined = batch._replace(
            boxes=ops.concatenate([batch.boxes, batch.proposals], axis=1),
            labels=ops.concatenate([batch.labels, ops.where(real, mark, PADDING)], axis=1),
            ignore=ops.concatenate([batch.ignore, ops.zeros_like(real)], axis=1),
            proposals=None,
        )
        moved = super().augmented(joined)
        marked = ops.equal(moved.labels, mark)
        labels = ops.where(marked, PADDING, moved.labels)
        truth, before, after = (ops.shape(b.labels)[1] for b in (batch, joined, moved))
        copies = -(-after // before)  # mosaic makes four
        rows = ops.argsort(-labels, axis=1)[:, : copies * truth]
        return moved._replace(
            boxes=gather(moved.boxes, rows),
            labels=gather(labels, rows),
            ignore=gather(moved.ignore & ~marked, rows),
            proposals=ops.where((marked & ~moved.ignore)[..., None], moved.boxes, 0.0),
        )

    def sampling_keys(self, matches: Tensor, training: bool) -> Tensor:
        """Outside training they are fixed, so that a validation loss can be repeated."""
        if not training:
            return spread_keys(matches)
        return uniform_rows(ops.shape(matches), self.generator)

    def sampled_regions(
        self, batch: Batch, proposals: Tensor, training: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Regions [B, R, 4] from the proposals and the objects, their labels and their truth."""
        objects = ops.where(((batch.labels >= 0) & ~batch.ignore)[..., None], batch.boxes, 0.0)
        regions = clip(ops.concatenate([proposals, objects], axis=1), *batch.images.shape[1:3])
        iou, ignored = overlaps(regions, batch)
        matches = match_by_overlap(iou, ignored, FOREGROUND_IOU, FOREGROUND_IOU)
        matches = ops.where(area(regions) > 0, matches, int(Unmatched.IGNORED))
        keys = self.sampling_keys(matches, training)
        keys += ops.cast(ops.relu(ops.max(iou, axis=1)) >= self.background_iou, "float32")
        rows, matches = sample(matches, keys, self.regions_per_image, FOREGROUND_SHARE)
        used = (matches > int(Unmatched.IGNORED))[..., None]
        regions = ops.where(used, gather(regions, rows), ANY_BOX)
        return regions, *matched_truth(matches, batch, regions)

    def by_image(self, rows: Tensor, regions: Tensor) -> Tensor:
        """The network's rows [B * R, n] as float32 [B, R, n]."""
        return ops.reshape(ops.cast(rows, "float32"), (-1, regions.shape[1], rows.shape[-1]))

    def in_chunks(
        self, function: Callable[[Tensor], Mapping[str, Tensor]], regions: Tensor
    ) -> dict[str, Tensor]:
        """`function` gives rows for regions. Applies it to a few at a time, giving [B, R, n]."""
        if (count := regions.shape[1]) is None:
            raise InputError("pad proposals to one number, or call compile() again for another")
        chunks = -(-count // self.regions_at_once)
        size = -(-count // chunks)

        def apply(some: Tensor) -> dict[str, Tensor]:
            return {key: self.by_image(rows, some) for key, rows in function(some).items()}

        if chunks == 1:
            return apply(regions)
        regions = ops.pad(regions, ((0, 0), (0, chunks * size - count), (0, 0)))
        regions = ops.swapaxes(ops.reshape(regions, (-1, chunks, size, 4)), 0, 1)
        results = loops.mapped(apply, regions)
        return {
            key: ops.reshape(ops.swapaxes(x, 0, 1), (-1, chunks * size, x.shape[-1]))[:, :count]
            for key, x in results.items()
        }

    def decoded(self, regions: Tensor, scores: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes [B, R, K, 4] and `scores` [B, R, K], which become 0 for padding."""
        deltas = ops.reshape(deltas[..., 4:], (-1, *scores.shape[1:], 4))
        boxes = self.coder.decode(deltas, regions[:, :, None])
        return boxes, ops.where((area(regions) > 0)[..., None], scores, 0.0)


def output_layer(name: str, units: int, spread: float) -> layers.Dense:
    return layers.Dense(units, kernel_initializer=initializers.RandomNormal(0, spread), name=name)


def narrowed(x: Tensor, width: int) -> Tensor:
    """A wider map is projected first, since a dense layer follows."""
    return (
        x if x.shape[-1] <= width else layers.Conv2D(width, 1, activation="relu", name="narrow")(x)
    )
