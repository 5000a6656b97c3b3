"""The detector that scores and refines a fixed set of anchors."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kdet.anchor_fit import HasAnchors
from kdet.backend import cpu
from kdet.detectors.base import Channels
from kdet.detectors.dense.assigners import Assigner, Predictions
from kdet.detectors.dense.layouts import Layout
from kdet.detectors.multitask import MultiTaskDetector
from kdet.errors import InputError
from kdet.losses.multitask import MultiTaskLoss
from kdet.networks.heads import Head
from kdet.networks.necks import Neck
from kdet.ops.coding import PLAIN_DELTAS, Coder
from kdet.ops.matching import matched_truth
from kdet.ops.nms import best_of_each_class, best_of_each_level
from kdet.ops.types import Batch, Tensor


@keras.saving.register_keras_serializable("kdet")
class DenseDetector(MultiTaskDetector, HasAnchors):
    """A detector from the parts in `kdet.parts`, or from your own.

    Args:
        backbone: From RGB in 0 to 255 to a dict of maps, such as "C3" of stride 8.
        loss: Default: focal loss and smooth L1.
        level_cap, class_cap: How many candidates of one map, or of one class, enter suppression.
        **kwargs: See `Detector`.
    """

    saved_settings = (
        *MultiTaskDetector.saved_settings,
        *("neck", "head", "anchors", "assigner", "coder", "level_cap", "class_cap"),
    )

    def __init__(
        self,
        class_names: Sequence[str],
        backbone: keras.Model,
        neck: Neck,
        head: Head,
        anchors: Layout,
        assigner: Assigner,
        coder: Coder = PLAIN_DELTAS,
        loss: MultiTaskLoss | None = None,
        level_cap: int | None = None,
        class_cap: int | None = None,
        image_size: int | Sequence[int] = 640,
        **kwargs: Any,
    ) -> None:
        if neck.has_fixed_size and kwargs.get("multi_scale"):
            raise InputError(f"{type(self).__name__} is built for one size, so has no multi-scale")
        size = self._checked_size(image_size)
        images = keras.Input((*size, 3) if neck.has_fixed_size else (None, None, 3), name="images")
        maps = neck(backbone, images)
        columns = {"class_logits": len(class_names) + self.has_background}
        columns["box_deltas"] = coder.values
        outputs = {name: head(maps, anchors.per_cell(), n, name) for name, n in columns.items()}
        network = keras.Model(images, outputs, name="network")
        super().__init__(network, class_names, backbone.name, loss, image_size=size, **kwargs)
        self.neck, self.head, self.anchors = neck, head, anchors
        self.assigner, self.coder = assigner, coder
        self.level_cap, self.class_cap = level_cap, class_cap
        self.map_sizes = tuple(tuple(x.shape[1:3]) for x in maps)

    def loss_terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        grids, anchors, logits, deltas = self._forward(batch.images, training)
        boxes, scores = self.coder.decode(deltas, anchors), self.class_scores(logits)
        found = Predictions(ops.stop_gradient(boxes), ops.stop_gradient(scores))
        matches, quality = self._fused(
            lambda: self.assigner(grids, batch, found), batch.labels.shape[1], logits.shape[1]
        )
        labels, truth = matched_truth(matches, batch, anchors)
        arguments = (labels, logits, truth, deltas, anchors, self.coder, quality)
        return self._fused(lambda: self.objective.batch_terms(*arguments), *logits.shape[1:])

    def candidates(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        grids, anchors, logits, deltas = self._forward(inputs, training=False)
        scores = self.class_scores(logits)
        if self.level_cap:
            scores = best_of_each_level(scores, [len(grid) for grid in grids], self.level_cap)
        if self.class_cap:
            scores = best_of_each_class(scores, self.class_cap)
        return self.coder.decode(deltas, anchors), scores

    def anchor_grids(self, image_size: tuple[int, int]) -> list[np.ndarray]:
        if self.neck.has_fixed_size and image_size != self.image_size:
            raise InputError(f"this model was built for {self.image_size} px, not {image_size}")
        return self.anchors.grids(image_size, self.map_sizes)

    def enough_anchor_recall(self) -> float:
        return self.anchors.enough_recall if self.assigner.needs_like_anchors else 0.0

    def anchor_sizes(self) -> np.ndarray:
        return self.anchors.sizes(self.image_size)

    def fit_anchors(self, sizes: np.ndarray) -> None:
        self.anchors = self.anchors.fitted(sizes, self.image_size)

    def output_channels(self) -> dict[str, Channels]:
        columns = (0, *self.class_names) if self.has_background else self.class_names
        return {
            layer: [(row, column) for row in range(rows) for column in columns]
            for layer, rows in self.head.class_layers(self.anchors.per_cell()).items()
        }

    def _forward(self, images: Tensor, training: bool) -> tuple[Any, Tensor, Tensor, Tensor]:
        """The anchors of each map and of all together, class logits [B, A, K] and deltas."""
        grids = self.anchor_grids(tuple(images.shape[1:3]))
        anchors, outputs = np.concatenate(grids), self.network(images, training=training)
        if outputs["box_deltas"].shape[1] not in (None, len(anchors)):
            raise InputError(
                "the backbone's maps do not fit the anchors; if it rounds its sizes down, "
                "the sides of the image must be multiples of 32"
            )
        # The reshape restores the static row count, which a free batch size hides.
        logits, deltas = (
            ops.reshape(ops.cast(rows, "float32"), (-1, len(anchors), rows.shape[-1]))
            for rows in (outputs["class_logits"], outputs["box_deltas"])
        )
        return grids, ops.convert_to_tensor(anchors), logits, deltas

    def _fused(self, function: Callable[[], Any], *sizes: int | None) -> Any:
        """Only with kdet's own parts, since XLA may not know the operations in a user's."""
        loss = self.objective
        parts = (self.assigner, self.coder, loss, loss.class_loss, loss.box_loss)
        if all(type(part).__module__.startswith("kdet.") for part in parts):
            return cpu.fused(function, *sizes)
        return function()
