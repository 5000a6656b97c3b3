"""YOLO v1 (Redmon et al., 2016)."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kdet.detectors.base import Channels
from kdet.detectors.yolo.base import Yolo, excused, objects_of, occupied, total
from kdet.networks.darknet.sections import Section, trace_shapes
from kdet.ops.boxes import iou_and_union
from kdet.ops.indexing import gather, last_claimants
from kdet.ops.types import Batch, Tensor


@keras.saving.register_keras_serializable("kdet")
class YoloV1(Yolo):
    """A dense [detection] head: for each of S x S cells, one class vector and a few boxes.

    The network gives them in Darknet's order: all classes, all confidences, all boxes.
    """

    def grid(self, images: Tensor, training: bool = False) -> Tensor:
        """The paper's [B, S, S, 5 * boxes + K]: x, y, w, h and confidence of each, then classes."""
        side, count, classes = (self.head()[key] for key in ("side", "num", "classes"))
        codes, _, confidence, scores = self._forward(images, training)
        boxes = ops.concatenate([codes, confidence[..., None]], axis=-1)
        boxes = ops.reshape(boxes, (-1, side, side, 5 * count))
        return ops.concatenate([boxes, ops.reshape(scores, (-1, side, side, classes))], axis=-1)

    def _forward(self, images: Tensor, training: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Codes and boxes [B, A, 4], confidences [B, A], and class values [B, S * S, K]."""
        side, count, classes = (self.head()[key] for key in ("side", "num", "classes"))
        [flat] = self.raw_outputs(images, training)
        cuts = [side**2 * classes, side**2 * (classes + count)]
        scores, confidence, codes = ops.split(flat, cuts, axis=1)
        codes = ops.reshape(codes, (-1, side**2 * count, 4))
        y, x, _ = np.indices((side, side, count)).reshape(3, -1)
        canvas = np.array(self.image_size[::-1], "float32")
        centre = (codes[..., :2] + np.stack([x, y], axis=1).astype("float32")) * (canvas / side)
        size = ops.square(codes[..., 2:]) if self.head()["sqrt"] else codes[..., 2:]
        boxes = ops.concatenate([centre - size * (canvas / 2), centre + size * (canvas / 2)], -1)
        scores = ops.reshape(scores, (-1, side**2, classes))
        return codes, boxes, confidence, ops.softmax(scores) if self.head()["softmax"] else scores

    def candidates(self, images: Tensor) -> tuple[Tensor, Tensor]:
        _, boxes, confidence, classes = self._forward(images, training=False)
        # Outputs are linear. Two negative ones must not multiply into a detection.
        scores = ops.relu(confidence)[..., None] * ops.repeat(classes, self.head()["num"], axis=1)
        return boxes, ops.clip(scores, 0.0, 1.0)

    def loss_terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        head = self.head()
        side, count = head["side"], head["num"]
        codes, boxes, confidence, classes = self._forward(batch.images, training)

        is_object, truth = objects_of(batch)
        fractions = truth / np.array(self.image_size[::-1] * 2, "float32")
        centre = (fractions[..., :2] + fractions[..., 2:]) * (side / 2)
        size = fractions[..., 2:] - fractions[..., :2]
        cell = ops.clip(ops.floor(centre), 0, side - 1)
        wanted = ops.concatenate([centre - cell, ops.sqrt(size) if head["sqrt"] else size], axis=-1)
        cells = ops.cast(cell[..., 1] * side + cell[..., 0], "int32")
        # A cell holds one object: the first.
        backwards = ops.flip(ops.where(is_object, cells, -1), axis=1)
        from_end = ops.flip(ops.arange(ops.shape(cells)[1], dtype="int32"), axis=0)
        counted = is_object & ops.equal(gather(last_claimants(backwards, side**2), cells), from_end)

        # The box with the best IoU is responsible; if none overlaps, the nearest.
        def merit(rows: Tensor) -> Tensor:
            iou = iou_and_union(truth, gather(boxes, rows))[0]
            return ops.where(iou > 0, iou, -ops.sum(ops.square(wanted - gather(codes, rows)), -1))

        merits = ops.stop_gradient(ops.stack([merit(cells * count + n) for n in range(count)], -1))
        rows = cells * count + ops.argmax(merits, axis=-1)
        iou = ops.relu(ops.max(merits, axis=-1))

        chosen = gather(codes, rows)
        own = head["coord_scale"] * ops.sum(ops.square(wanted - chosen), axis=-1)
        box_error = self.box_term(own, (truth, gather(boxes, rows)), (wanted, chosen))
        missed = ops.square(gather(confidence, rows) - (iou if head["rescore"] else 1.0))
        background = ~occupied(rows, counted, side**2 * count) & ~excused(batch, boxes, 2.0)
        one_hot = ops.one_hot(batch.labels, head["classes"], dtype="float32")
        class_error = ops.sum(ops.square(one_hot - gather(classes, cells)), axis=-1)
        return {
            "class_loss": head["class_scale"] * total(class_error, counted),
            "box_loss": total(box_error, counted),
            "object_loss": head["object_scale"] * total(missed, counted)
            + head["noobject_scale"] * total(ops.square(confidence), background),
        }

    def head_channels(self, head: Section) -> Channels:
        boxes = range(head["num"])
        blocks = (
            self.class_names,
            [(n, 4) for n in boxes],
            [(n, k) for n in boxes for k in range(4)],
        )
        return [
            (cell, part) for block in blocks for cell in range(head["side"] ** 2) for part in block
        ]

    def initialize_heads(self) -> None:
        """Start with small centred boxes. Fed by a map, start each cell on its own position.

        Those weights are the same for every cell, so the layers below learn from all cells at once.
        """
        [(index, name)] = self.output_layers().items()
        layer, side = self.network.get_layer(name), self.head()["side"]
        if layer.bias is None:  # a batch norm follows, and sets the start
            return
        channels: list[Any] = self.head_channels(self.head())
        starts = [
            0.0 if isinstance(part, str) else (0.5, 0.5, 0.3, 0.3, 0.0)[part[1]]
            for _, part in channels
        ]
        layer.bias.assign(np.array(starts, "float32"))
        source = list(trace_shapes(self.sections, self.image_size))[index - 1][0]
        if len(source) == 1:
            layer.kernel.assign(0.1 * layer.kernel)
            return
        height, width, depth = source
        spread = 0.1 / depth**0.5 / self.sections[index - 2].get("gain", 1.0)
        parts = dict.fromkeys(part for _, part in channels)
        shared = dict(zip(parts, np.array(keras.random.normal((len(parts), depth))), strict=True))
        kernel = np.zeros((depth, height, width, len(channels)), "float32")
        for column, (cell, part) in enumerate(channels):
            y, x = (np.array(divmod(cell, side)) + 0.5) * (height, width) / side
            kernel[:, int(y), int(x), column] = shared[part] * spread
        layer.kernel.assign(kernel.reshape(-1, len(channels)))
