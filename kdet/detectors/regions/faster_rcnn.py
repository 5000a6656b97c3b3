"""Faster R-CNN (Ren et al., 2015), on one map or on a feature pyramid (Lin et al., 2017)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from kdet.anchor_fit import HasAnchors, coverage
from kdet.backend import cpu, loops
from kdet.detectors.regions.pooled import PooledDetector
from kdet.losses.focal import FocalLoss
from kdet.losses.multitask import MultiTaskLoss
from kdet.ops.anchors import anchor_shapes, pyramid_anchors
from kdet.ops.boxes import clip
from kdet.ops.indexing import gather
from kdet.ops.matching import match, matched_truth
from kdet.ops.nms import suppress
from kdet.ops.proposals import propose
from kdet.ops.sampling import sample
from kdet.ops.types import Batch, Tensor, Unmatched, split_inputs

# The released code rounds each shape at 16 px, and then scales it.
PAPER_ANCHORS = [(w * n, h * n) for w, h in ((23, 12), (16, 16), (11, 22)) for n in (8, 16, 32)]
ANCHORS_PER_IMAGE = 256


@keras.saving.register_keras_serializable("kdet")
class FasterRCNN(PooledDetector, HasAnchors):
    """Fast R-CNN on the proposals of an RPN that shares its trunk. Defaults are the paper's.

    It learns both jointly. A part that is not `trainable`, "rpn" or "head", adds no loss. Given
    `x` with "proposals", the head uses those.

    Args:
        anchor_shapes: Widths and heights on the finest map. They double with each further one.
        border_anchors: Whether anchors that cross the image's border are trained.
        min_proposal_side: In pixels.
        candidate_anchors: How many of each map enter suppression: in training, and in inference.
        training_proposals: What `max_proposals` is in training.
        torchvision: Place the anchors as torchvision does.
        **kwargs: See `PooledDetector`, `RegionDetector` and `Detector`.
    """

    saved_settings = (
        *PooledDetector.saved_settings,
        *("anchor_shapes", "border_anchors", "min_proposal_side", "candidate_anchors"),
        *("training_proposals", "torchvision"),
    )
    loss_names = ("class_loss", "box_loss", "object_loss", "proposal_loss")
    object_logits: ClassVar[int] = 2  # a softmax over two, or one sigmoid

    def __init__(
        self,
        class_names: Sequence[str],
        backbone: keras.Model,
        anchor_shapes: Sequence[Sequence[float]] = tuple(PAPER_ANCHORS),
        border_anchors: bool = False,
        min_proposal_side: float = 16.0,
        candidate_anchors: Sequence[int] = (12000, 6000),
        training_proposals: int = 2000,
        torchvision: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs = {"regions_per_image": 128, "max_proposals": 300, **kwargs}
        outputs = (len(anchor_shapes), self.object_logits)
        super().__init__(class_names, backbone, proposal_outputs=outputs, **kwargs)
        self.anchor_shapes = np.array(anchor_shapes, float)
        self.border_anchors = border_anchors
        self.min_proposal_side = min_proposal_side
        self.candidate_anchors = tuple(candidate_anchors)
        self.training_proposals = training_proposals
        self.torchvision = torchvision
        self.rpn_objective = MultiTaskLoss(FocalLoss(alpha=None, gamma=0.0), per="row")

    def keep_up_to(self, detections: int) -> None:
        more = detections > self.max_detections
        super().keep_up_to(detections)
        if more:
            self.training_proposals = max(self.training_proposals, self.max_proposals)
            self.candidate_anchors = tuple(max(n, 4 * detections) for n in self.candidate_anchors)

    def enough_anchor_recall(self) -> float:
        return 0.8

    def anchor_sizes(self) -> np.ndarray:
        return np.concatenate([self.anchor_shapes * 2**n for n in range(len(self.strides))])

    def fit_anchors(self, sizes: np.ndarray) -> None:
        """Scales them all by one factor. 1 comes first and wins ties."""
        current = self.anchor_sizes()
        factors = (1.0, 0.75, 1.5, 0.5, 2.0, 0.375, 3.0, 0.25, 0.125)
        best = max(factors, key=lambda factor: round(coverage(sizes, factor * current).recall, 1))
        self.anchor_shapes = best * self.anchor_shapes
        self.min_proposal_side *= min(best, 1.0)

    def anchors(self, image_size: tuple[int, int]) -> list[np.ndarray]:
        """[A, 4] for each map."""
        return pyramid_anchors(image_size, self.strides, self.anchor_sizes(), self.torchvision)

    def loss_terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        size = tuple(batch.images.shape[1:3])
        maps = self.maps(batch.images, training)
        levels = self._rpn(maps, size)
        terms = dict.fromkeys(self.loss_names, ops.convert_to_tensor(0.0, "float32"))
        if self.network.get_layer("rpn").trainable:
            terms |= self._rpn_terms(levels, batch, training)
        if self.network.get_layer("head").trainable:
            proposals = batch.proposals
            if proposals is None:
                proposals = self._propose(levels, size, training)
            terms |= self.head_terms(maps, batch, proposals, training)
        return terms

    def candidates(self, inputs: Any) -> tuple[Tensor, Tensor]:
        images, proposals = split_inputs(inputs)
        size, maps = tuple(images.shape[1:3]), self.maps(images, training=False)
        if proposals is None:
            proposals = self._propose(self._rpn(maps, size), size, training=False)
        return self.head_candidates(maps, clip(proposals, *size))

    def proposals(self, images: Tensor) -> Tensor:
        """[B, `training_proposals`, 4], best first and padded with 0."""
        size, maps = tuple(images.shape[1:3]), self.maps(ops.cast(images, "float32"), False)
        return self._propose(self._rpn(maps, size), size, training=True)

    def _rpn(self, maps: list[Tensor], size: Any) -> list[tuple[np.ndarray, Tensor, Tensor]]:
        """For each map: anchors [A, 4], logits [B, A] and deltas [B, A, 4]."""
        outputs = self.part("rpn", maps)
        levels = []
        for n, anchors in enumerate(self.anchors(size)):
            logits, deltas = (
                ops.reshape(ops.cast(outputs[key][n], "float32"), (-1, len(anchors), values))
                for key, values in (("object_logits", self.object_logits), ("proposal_deltas", 4))
            )
            odds = logits[..., 1] - logits[..., 0] if self.object_logits == 2 else logits[..., 0]
            levels.append((anchors, odds, deltas))
        return levels

    def _propose(self, levels: Any, size: Any, training: bool) -> Tensor:
        before = self.candidate_anchors[0 if training else 1]
        after = self.training_proposals if training else self.max_proposals
        nms = loops.suppression(suppress)
        return propose(levels, size, before, after, self.min_proposal_side, nms)

    def _rpn_terms(self, levels: Any, batch: Batch, training: bool) -> dict[str, Tensor]:
        grids, logits, deltas = zip(*levels, strict=True)
        anchors = np.concatenate(grids)
        height, width = batch.images.shape[1:3]
        inside = ((anchors >= 0) & (anchors <= (width, height) * 2)).all(axis=1)
        trained = np.asarray(inside | self.border_anchors | ~inside.any())
        matches = cpu.fused(
            lambda: match(anchors * trained[:, None], batch, positive_iou=0.7, background_iou=0.3),
            *(batch.labels.shape[1], len(anchors)),
        )
        matches = ops.where(trained, matches, int(Unmatched.IGNORED))
        keys = self.sampling_keys(matches, training)
        rows, matches = sample(matches, keys, ANCHORS_PER_IMAGE, positive_share=0.5)

        chosen = ops.take(anchors, rows, axis=0)
        logits, deltas = (gather(ops.concatenate(x, axis=1), rows) for x in (logits, deltas))
        labels, truth = matched_truth(matches, batch, chosen)
        terms = self.rpn_objective.batch_terms(
            ops.minimum(labels, 0), logits[..., None], truth, deltas, chosen
        )
        return {"object_loss": terms["class_loss"], "proposal_loss": terms["box_loss"]}


@keras.saving.register_keras_serializable("kdet")
class FasterRCNNFPN(FasterRCNN):
    """One RPN on P2 to P6 and one head on P2 to P5, with RoI align. Defaults are detectron2's."""

    strides = (4, 8, 16, 32, 64)
    size_multiple = 32
    object_logits = 1
    nms_threshold = 0.5

    def __init__(self, class_names: Sequence[str], backbone: keras.Model, **kwargs: Any) -> None:
        defaults: dict[str, Any] = {
            "width": 256,
            "head_width": 1024,
            "dropout": 0.0,
            "pooling": "align",
            "anchor_shapes": anchor_shapes([32], (0.5, 1, 2)),
            "border_anchors": True,
            "min_proposal_side": 1e-3,
            "candidate_anchors": (2000, 1000),
            "training_proposals": 1000,
            "max_proposals": 1000,
            "regions_per_image": 512,
        }
        super().__init__(class_names, backbone, **defaults | kwargs)
