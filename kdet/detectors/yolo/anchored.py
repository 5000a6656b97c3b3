"""Decoding and assignment for the YOLO versions with anchors: v2, YOLO9000 and v3."""

import math
from typing import NamedTuple

import numpy as np
from keras import ops

from kdet.anchor_fit import HasAnchors, cluster, coverage
from kdet.detectors.base import Channels
from kdet.detectors.yolo.base import Yolo, excused, objects_of
from kdet.networks.conv_norm import ConvNorm
from kdet.networks.darknet.sections import Section, trace_shapes
from kdet.ops.boxes import iou_and_union
from kdet.ops.indexing import gather, last_claimants
from kdet.ops.types import Batch, Tensor

OBJECT_PRIOR = 0.01
SIMILAR_IOU = 0.213  # of shapes, from which YOLO v4 gives an object further anchors
MAX_LOG_SIZE = 10.0  # keeps exp() and areas finite; far past any real box


class Slots(NamedTuple):
    """Constants of predictions, or of a head's anchors in its first cell. Pairs are x, y."""

    cell: Tensor  # [..., 2] column and row
    stride: Tensor  # [..., 2]
    anchor: Tensor  # [..., 2] in pixels
    reach: Tensor  # [..., 1] `scale_x_y`
    ignore_iou: Tensor  # [...]
    per_cell: Tensor  # [...] anchors of this head
    index: Tensor  # [...] row among all predictions

    def take(self, rows: Tensor) -> "Slots":
        return Slots(*(ops.take(field, rows, axis=0) for field in self))


class Assigned(NamedTuple):
    """Each row of truth [B, M] beside the one prediction that answers for it."""

    counted: Tensor  # [B, M] objects, less those that lost their prediction to a later one
    raw: Tensor  # [B, M, 5 + K]
    labels: Tensor  # [B, M, K] if counted, the classes of all objects at that prediction
    own_label: Tensor  # [B, M, K] one-hot
    boxes: tuple[Tensor, Tensor]  # truth and prediction, [B, M, 4]
    codes: tuple[Tensor, Tensor]  # the same as sigmoid(tx), sigmoid(ty), tw, th
    size_weight: Tensor  # [B, M] 2 - the box's share of the image
    iou: Tensor  # [B, M] held constant
    free: Tensor  # [B, A] predictions that answer for nothing
    background: Tensor  # [B, A] those of them that must say so


class AnchoredYolo(Yolo, HasAnchors):
    """A member supplies `class_scores` and `loss_from`."""

    anchors_per_object = 1

    def class_scores(self, logits: Tensor) -> Tensor:
        """P(class | object) [..., K]."""
        raise NotImplementedError

    def loss_from(
        self, raw: Tensor, assigned: Assigned, batch: Batch, training: bool
    ) -> dict[str, Tensor]:
        raise NotImplementedError

    def candidates(self, images: Tensor) -> tuple[Tensor, Tensor]:
        raw, slots = self._forward(images, training=False)
        return _decode(raw, slots), ops.sigmoid(raw[..., 4:5]) * self.class_scores(raw[..., 5:])

    def loss_terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        raw, slots = self._forward(batch.images, training)
        assigned = _assign(raw, slots, batch, self.anchors_per_object)
        return self.loss_from(raw, assigned, batch, training)

    def _forward(self, images: Tensor, training: bool) -> tuple[Tensor, Slots]:
        """All heads as rows [B, A, 5 + K] of tx, ty, tw, th, objectness and classes."""
        heads = self._slots(tuple(images.shape[1:3]))
        rows = [
            ops.reshape(raw, (-1, len(slots.index), 5 + len(self.class_names)))
            for raw, slots in zip(self.raw_outputs(images, training), heads, strict=True)
        ]
        return ops.concatenate(rows, axis=1), Slots(*map(np.concatenate, zip(*heads, strict=True)))

    def _slots(self, size: tuple[int, int]) -> list[Slots]:
        shapes = [after for _, after in trace_shapes(self.sections, size)]
        heads, start = [], 0
        for index, head in self.heads().items():
            height, width, _ = shapes[index]
            stride = np.array([size[1] / width, size[0] / height])
            anchors = np.reshape(head["anchors"], (-1, 2))
            anchors = anchors[head["mask"]] if "mask" in head else anchors * stride
            y, x, kind = np.indices((height, width, len(anchors))).reshape(3, -1)
            ones = np.ones(len(kind), "float32")
            heads.append(
                Slots(
                    cell=np.stack([x, y], axis=1).astype("float32"),
                    stride=np.outer(ones, stride).astype("float32"),
                    anchor=anchors[kind].astype("float32"),
                    reach=ones[:, None] * head.get("scale_x_y", 1.0),
                    ignore_iou=ones * head.get("ignore_thresh", head.get("thresh")),
                    per_cell=np.full(len(kind), len(anchors), "int32"),
                    index=np.arange(start, start + len(kind), dtype="int32"),
                )
            )
            start += len(kind)
        return heads

    def anchor_sizes(self) -> np.ndarray:
        heads = self._slots(self.image_size)
        return np.concatenate([slots.anchor[: slots.per_cell[0]] for slots in heads])

    def fit_anchors(self, sizes: np.ndarray) -> None:
        heads = list(zip(self.heads(), self._slots(self.image_size), strict=True))
        fitted = cluster(sizes, sum(int(slots.per_cell[0]) for _, slots in heads))
        if coverage(sizes, fitted).recall <= coverage(sizes, self.anchor_sizes()).recall:
            return
        sections, start = self.sections, 0
        for index, slots in sorted(heads, key=lambda head: head[1].stride[0, 0]):  # finest first
            head, mask = sections[index], list(range(start, start + slots.per_cell[0]))
            if "mask" in head:
                head.update(anchors=fitted.round(2).ravel().tolist(), num=len(fitted), mask=mask)
            else:
                head.update(anchors=(fitted[mask] / slots.stride[0]).round(4).ravel().tolist())
            start += len(mask)
        self.sections = sections

    def head_channels(self, head: Section) -> Channels:
        count = len(head["mask"]) if "mask" in head else head["num"]
        return [
            (anchor, part) for anchor in range(count) for part in (*range(5), *self.class_names)
        ]

    def initialize_heads(self) -> None:
        # Darknet starts objectness at 0.5, and spends its first steps unlearning that.
        for name in self.output_layers().values():
            layer = self.network.get_layer(name)
            if isinstance(layer, ConvNorm):  # its norm sets the start
                continue
            bias = np.zeros(layer.bias.shape, "float32").reshape(-1, 5 + len(self.class_names))
            bias[:, 4] = math.log(OBJECT_PRIOR / (1 - OBJECT_PRIOR))
            layer.bias.assign(bias.ravel())
            layer.kernel.assign(0.1 * layer.kernel)


def _decode(raw: Tensor, slots: Slots) -> Tensor:
    offset = ops.sigmoid(raw[..., :2]) * slots.reach - (slots.reach - 1) / 2
    centre = (offset + slots.cell) * slots.stride
    half = ops.exp(ops.minimum(raw[..., 2:4], MAX_LOG_SIZE)) * (slots.anchor / 2)
    return ops.concatenate([centre - half, centre + half], axis=-1)


def _similar_anchors(size: Tensor, anchors: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """For widths and heights [B, M, 2], which `anchors` they get, and whether: [B, most * M].

    The most similar anchors come last, so that they win a collision.
    """
    shared = ops.prod(ops.minimum(size[:, :, None, :], anchors), axis=-1)
    iou = shared / (ops.prod(size, axis=-1)[..., None] + ops.prod(anchors, axis=-1) - shared)
    chosen: list[Tensor] = []
    similar: list[Tensor] = []
    for rank in range(most):
        chosen.insert(0, ops.argmax(iou, axis=-1))
        similar.insert(0, ops.max(iou, axis=-1) >= (SIMILAR_IOU if rank else 0.0))
        iou -= ops.one_hot(chosen[0], iou.shape[-1], dtype="float32")
    return ops.concatenate(chosen, axis=1), ops.concatenate(similar, axis=1)


def _assign(raw: Tensor, slots: Slots, batch: Batch, copies: int) -> Assigned:
    """An object goes to the anchors of the most similar shapes, in the cell of its centre.

    The truth is repeated, so that each of up to `copies` anchors has a row of its own.
    """
    height, width = batch.images.shape[1:3]
    canvas = np.array([width, height], "float32")
    is_object, truth = objects_of(batch)
    kinds = slots.take(slots.index[~slots.cell.any(axis=1)])  # every anchor of every head
    chosen_kinds, similar = _similar_anchors(truth[..., 2:] - truth[..., :2], kinds.anchor, copies)
    is_object, truth, labels = (
        ops.concatenate([rows] * copies, axis=1) for rows in (is_object, truth, batch.labels)
    )
    is_object, kind = is_object & similar, kinds.take(chosen_kinds)
    centre, size = (truth[..., :2] + truth[..., 2:]) / 2, truth[..., 2:] - truth[..., :2]
    grid = ops.round(canvas / kind.stride)
    cell = ops.minimum(ops.relu(ops.floor(centre / kind.stride)), grid - 1)
    rows = kind.index + kind.per_cell * ops.cast(
        cell[..., 1] * grid[..., 0] + cell[..., 0], "int32"
    )

    # On a collision the later object's box wins, and both classes stay on.
    owners = last_claimants(ops.where(is_object, rows, -1), raw.shape[1])
    winners = ops.maximum(gather(owners, rows), 0)
    counted = is_object & ops.equal(winners, ops.arange(ops.shape(rows)[1], dtype="int32"))
    one_hot = ops.one_hot(labels, raw.shape[-1] - 5, dtype="float32")
    one_hot = ops.where(is_object[..., None], one_hot, 0.0)

    chosen, chosen_slots = gather(raw, rows), kind._replace(cell=cell)
    boxes = _decode(chosen, chosen_slots)
    offset = (centre / kind.stride - cell + (kind.reach - 1) / 2) / kind.reach
    free = owners < 0
    return Assigned(
        counted=counted,
        raw=chosen,
        labels=_united(one_hot, winners),
        own_label=one_hot,
        boxes=(truth, boxes),
        codes=(ops.concatenate([offset, ops.log(size / kind.anchor)], axis=-1), box_codes(chosen)),
        size_weight=2 - ops.prod(size / canvas, axis=-1),
        iou=ops.stop_gradient(iou_and_union(truth, boxes)[0]),
        free=free,
        background=free & ~excused(batch, _decode(raw, slots), slots.ignore_iou),
    )


def _united(one_hot: Tensor, winners: Tensor) -> Tensor:
    """For each row, the union of the rows of `one_hot` [B, M, K] that name it in `winners`."""
    images, rows, classes = ops.shape(one_hot)
    places = ops.reshape(ops.arange(images, dtype="int32")[:, None] * rows + winners, (-1,))
    counts = ops.segment_sum(ops.reshape(one_hot, (-1, classes)), places, images * rows)
    return ops.reshape(ops.minimum(counts, 1.0), (-1, rows, classes))


def box_codes(raw: Tensor) -> Tensor:
    return ops.concatenate([ops.sigmoid(raw[..., :2]), raw[..., 2:4]], axis=-1)
