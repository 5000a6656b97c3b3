"""What all YOLO versions share: a network made of sections, and the choice of box loss."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from kdet.backend import cpu
from kdet.detectors.base import Channels, Detector
from kdet.detectors.multi_scale import scaled_size
from kdet.errors import InputError
from kdet.losses.iou import OverlapLoss
from kdet.losses.multitask import box_loss_named
from kdet.networks.backbones.stages import freeze_stages
from kdet.networks.darknet.graph import darknet_graph, layer_name
from kdet.networks.darknet.sections import (
    FEATURES,
    HEADS,
    Section,
    SectionError,
    head_channels,
    trace_shapes,
)
from kdet.ops.boxes import area
from kdet.ops.indexing import last_claimants
from kdet.ops.matching import overlaps
from kdet.ops.types import Batch, Tensor

OWN_BOX_LOSS = "yolo"


class Yolo(Detector):
    """Its network gives the raw input of each head, keyed by the head's name.

    Losses are summed over each image and averaged over the batch.

    Args:
        sections: The layers, heads included, as `networks.darknet.sections` describes them.
        box_loss: "yolo" for the version's own, a name from `BOX_LOSSES`, or a loss object.
        **kwargs: See `Detector`.
    """

    saved_settings = (*Detector.saved_settings, "sections", "box_loss", "box_weight")
    loss_names = ("class_loss", "box_loss", "object_loss")
    resize_modes = (*Detector.resize_modes, "centred")  # the last is how Darknet letterboxes
    boxes_need_a_kept_class = True
    score_threshold, nms_threshold = 0.005, 0.45  # Darknet's, for evaluation

    def __init__(
        self,
        class_names: Sequence[str],
        sections: Sequence[Section],
        box_loss: keras.losses.Loss | str = OWN_BOX_LOSS,
        box_weight: float = 1.0,
        image_size: int | Sequence[int] = 416,
        **kwargs: Any,
    ) -> None:
        sections = _sized_for(len(class_names), sections)
        size = self._checked_size(image_size)
        for height, width in (size, *(scaled_size(size, n) for n in kwargs.get("multi_scale", ()))):
            try:
                list(trace_shapes(sections, (height, width)))
            except SectionError as error:
                raise InputError(f"the network cannot take {height}x{width} px: {error}") from error
        fixed = any(section["type"] in ("connected", "local", "detection") for section in sections)
        if fixed and kwargs.get("multi_scale"):
            raise InputError("a network with dense layers has one size, so it has no multi-scale")
        images = keras.Input((*size, 3) if fixed else (None, None, 3), name="images")
        outputs = zip(sections, darknet_graph(images, sections), strict=True)
        raw = {layer_name(n, s): x for n, (s, x) in enumerate(outputs) if s["type"] in HEADS}
        network = keras.Model(images, raw, name="network")
        super().__init__(network, class_names, image_size=size, **kwargs)
        self.sections = sections
        if isinstance(box_loss, str) and box_loss != OWN_BOX_LOSS:
            box_loss = box_loss_named(box_loss)
        self.box_loss = box_loss
        self.box_weight = box_weight

    @classmethod
    def box_loss_options(
        cls, box_loss: keras.losses.Loss | str, weight: float, like: Any = None
    ) -> dict[str, Any]:
        return {"box_loss": box_loss, "box_weight": weight}

    @property
    def sections(self) -> list[Section]:
        """A copy. They are kept as text, which Keras does not search for layers."""
        return json.loads(self._sections)

    @sections.setter
    def sections(self, sections: Sequence[Section]) -> None:
        self._sections = json.dumps(sections)

    def successor(self, class_names: Sequence[str], **changes: Any) -> Self:
        (successor := super().successor(class_names, **changes)).initialize_heads()
        return successor

    def freeze_stages(self, stages: int) -> None:
        sections = self.sections
        if sections[0]["type"] == FEATURES:
            backbone = self.network.get_layer(sections[0]["name"])
            freeze_stages(backbone, stages)
            sections[0]["backbone"] = backbone.to_json()
        elif stages > 4:
            raise InputError("Darknet layers do not mark where the backbone ends; freeze at most 4")
        else:
            frozen, least_height = stages > 0, self.image_size[0] / 2**stages
            for index, (_, shape) in enumerate(trace_shapes(sections, self.image_size)):
                frozen = frozen and shape[0] >= least_height
                if (section := sections[index])["type"] == "convolutional":
                    section["trainable"] = not frozen
                    self.network.get_layer(layer_name(index, section)).trainable = not frozen
        self.sections = sections

    def heads(self) -> dict[int, Section]:
        return {n: section for n, section in enumerate(self.sections) if section["type"] in HEADS}

    def head(self) -> Section:
        """The first head. Before v3 there is only one."""
        return next(iter(self.heads().values()))

    def output_layers(self) -> dict[int, str]:
        """For each head, the name of the layer that feeds it."""
        sections = self.sections
        return {n: layer_name(n - 1, sections[n - 1]) for n in self.heads()}

    def output_channels(self) -> dict[str, Channels]:
        heads = self.heads()
        return {name: self.head_channels(heads[n]) for n, name in self.output_layers().items()}

    def head_channels(self, head: Section) -> Channels:
        raise NotImplementedError

    def initialize_heads(self) -> None:
        """Give new output layers a start that trains quickly."""
        raise NotImplementedError

    def raw_outputs(self, images: Tensor, training: bool) -> list[Tensor]:
        outputs = self.network(images, training=training)
        names = (layer_name(*head) for head in self.heads().items())
        return [ops.cast(outputs[name], "float32") for name in names]

    def box_term(
        self, own: Tensor, boxes: tuple[Tensor, Tensor], codes: tuple[Tensor, Tensor]
    ) -> Tensor:
        """The chosen box loss for each row. `boxes` and `codes` are pairs of truth, prediction."""
        if isinstance(self.box_loss, str):
            return self.box_weight * own
        compared = boxes if isinstance(self.box_loss, OverlapLoss) else codes
        return self.box_weight * self.box_loss.call(*compared)


def _sized_for(classes: int, sections: Sequence[Section]) -> list[Section]:
    """A copy whose heads, and the layers that feed them, fit this many classes."""
    sized = [dict(section) for section in sections]
    for feeder, head in itertools.pairwise(sized):
        if head["type"] in HEADS and head["classes"] != classes:
            head["classes"] = classes
            feeder["output" if "output" in feeder else "filters"] = head_channels(head)
    return sized


def objects_of(batch: Batch) -> tuple[Tensor, Tensor]:
    """Which rows [B, M] are objects, and boxes with a harmless one in every other row."""
    is_object = (batch.labels >= 0) & ~batch.ignore & (area(batch.boxes) > 0)
    return is_object, ops.where(is_object[..., None], batch.boxes, ops.array([0.0, 0.0, 8.0, 8.0]))


def excused(batch: Batch, boxes: Tensor, iou_threshold: Tensor) -> Tensor:
    """Which predictions [B, A] are not background, though no object is theirs.

    They overlap an object by more than `iou_threshold`, or lie mostly in an ignored region.
    """
    boxes = ops.stop_gradient(boxes)

    def by_overlap() -> Tensor:
        iou, ignored = overlaps(boxes, batch)
        return (ops.max(iou, axis=1) > iou_threshold) | (ignored > 0.5)

    return cpu.fused(by_overlap, batch.labels.shape[1], boxes.shape[1])


def occupied(rows: Tensor, used: Tensor, count: int) -> Tensor:
    """[B, count]: whether each prediction is among the `used` `rows` [B, M]."""
    return last_claimants(ops.where(used, rows, -1), count) >= 0


def total(values: Tensor, counted: Tensor) -> Tensor:
    """The sum of the `counted` `values` [B, N] in each image, averaged over the batch."""
    return ops.mean(ops.sum(ops.where(counted, values, 0.0), axis=1))
