"""Sections, and the shapes that follow from them, worked out without allocating anything.

A section is a dict with a "type" and every key that `DEFAULTS` lists for it. References to other
layers are absolute. Convolutions may also have "name", "frozen_norm", "trainable" and "gain" (the
initial gamma), which only kdet knows. Those that start from timm's weights have the activation
"relie", Darknet's name for a leaky ReLU of slope 0.01. The first of them has "pixels": the mean and
standard deviation that standardise its input, which Darknet would only divide by 255.

The type "features" is also kdet's own. It is the map of one "level" of a Keras backbone, with its
"channels". The first such section has that model's "name", and its JSON as "backbone".
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

Section = dict[str, Any]
Shape = tuple[int, ...]  # height, width and channels, or only the length of a vector

ACTIVATIONS = ("linear", "leaky", "relu", "logistic", "tanh", "elu", "swish", "mish")
HEADS = ("detection", "region", "yolo")
FEATURES = "features"
_SCALES = {"coord_scale": 1.0, "object_scale": 1.0, "noobject_scale": 1.0, "class_scale": 1.0}
_LOSS = {"rescore": 0, **_SCALES}
_ANCHORS = {"classes": 20, "num": 1, "anchors": [0.5, 0.5]}
_KERNEL = {"filters": 1, "size": 1, "stride": 1, "activation": "logistic"}

# Darknet's defaults. A cfg's value is read as the type of its default, or of a list's first item.
DEFAULTS: dict[str, Section] = {
    "convolutional": {"batch_normalize": 0, **_KERNEL, "padding": 0, "groups": 1},
    "local": {**_KERNEL, "pad": 0},
    "connected": {"batch_normalize": 0, "output": 1, "activation": "logistic"},
    "maxpool": {"size": 1, "stride": 1, "padding": 0},
    "shortcut": {"from": -1, "activation": "linear"},
    "route": {"layers": [-1], "groups": 1, "group_id": 0},
    "upsample": {"stride": 2},
    "reorg": {"stride": 1},
    "dropout": {"probability": 0.5},
    "detection": {"classes": 1, "side": 7, "num": 1, "softmax": 0, "sqrt": 0, **_LOSS},
    "region": {**_ANCHORS, "softmax": 0, "thresh": 0.5, **_LOSS},
    "yolo": {**_ANCHORS, "mask": [0], "ignore_thresh": 0.5, "scale_x_y": 1.0},
}


class SectionError(ValueError):
    def __init__(self, index: int, section: Section, cause: object) -> None:
        super().__init__(f"layer {index} [{section['type']}]: {cause}")
        self.index = index


class Sections(list[Section]):
    """A list under construction. Each method appends, and returns the new layer's index."""

    def add(self, kind: str, **values: Any) -> int:
        self.append({"type": kind, **DEFAULTS[kind], **values})
        return len(self) - 1

    def conv(self, filters: int, size: int, stride: int = 1, **values: Any) -> int:
        """Darknet's usual block: convolution, batch norm and leaky ReLU."""
        values = {"batch_normalize": 1, "activation": "leaky", "padding": size // 2, **values}
        return self.add("convolutional", filters=filters, size=size, stride=stride, **values)

    def pool(self, size: int = 2, stride: int = 2) -> int:
        return self.add("maxpool", size=size, stride=stride, padding=size - 1)

    def route(self, *layers: int) -> int:
        return self.add("route", layers=list(layers))

    def shortcut(self, source: int, activation: str = "linear") -> int:
        return self.add("shortcut", activation=activation, **{"from": source})


def head_channels(head: Section) -> int:
    """How many values the layer before `head` must give for each cell, or in v1 for all cells."""
    if head["type"] == "detection":
        return head["side"] ** 2 * (5 * head["num"] + head["classes"])
    return (len(head["mask"]) if "mask" in head else head["num"]) * (5 + head["classes"])


def trace_shapes(sections: Sequence[Section], size: Sequence[int]) -> Iterator[tuple[Shape, Shape]]:
    """Each section's input and output shape for images of `size`."""
    outputs: list[Shape] = []
    for index, section in enumerate(sections):
        before = outputs[-1] if outputs else (*size, 3)
        try:
            if section["type"] == FEATURES:
                stride = 2 ** section["level"]
                after = (*(math.ceil(side / stride) for side in size), section["channels"])
            else:
                after = _output_shape(section, before, outputs)
            if min(after) < 1:
                raise ValueError(f"nothing is left of its {_text(before)} input")
        except ValueError as error:
            raise SectionError(index, section, error) from error
        outputs.append(after)
        yield before, after


def _output_shape(section: Section, shape: Shape, earlier: list[Shape]) -> Shape:
    kind = section["type"]
    if kind == "dropout":
        return shape
    if kind == "connected":
        return (section["output"],)
    if kind == "route":
        return _routed_shape(section, [earlier[index] for index in section["layers"]])
    if kind == "detection":
        needed = head_channels(section)
        _require(math.prod(shape) == needed, f"needs {needed} inputs", shape)
        return shape

    _require(len(shape) == 3, "needs a feature map", shape)
    height, width, channels = shape
    stride = section.get("stride", 1)

    def slid(padding: int, filters: int) -> Shape:
        return (*((side + padding - section["size"]) // stride + 1 for side in shape[:2]), filters)

    match kind:
        case "convolutional":
            groups = section["groups"]
            whole = channels % groups == section["filters"] % groups == 0
            _require(whole, f"groups={groups} must divide filters and channels", shape)
            return slid(2 * section["padding"], section["filters"])
        case "local":
            _require(not section["pad"] or section["size"] == 3, "pad=1 needs size=3", shape)
            return slid(2 * section["pad"], section["filters"])
        case "maxpool":
            return slid(section["padding"], channels)
        case "upsample":
            return height * stride, width * stride, channels
        case "reorg":
            whole = height % stride == width % stride == channels % stride**2 == 0
            _require(whole, f"stride={stride} must divide the map", shape)
            return height // stride, width // stride, channels * stride**2
        case "shortcut":
            other = earlier[section["from"]]
            _require(other[:-1] == shape[:-1], f"cannot add a {_text(other)} map", shape)
        case _:
            needed = head_channels(section)
            _require(channels == needed, f"needs filters={needed} in the layer before", shape)
    return shape


def _routed_shape(section: Section, shapes: list[Shape]) -> Shape:
    groups = section["groups"]
    if len({shape[:-1] for shape in shapes}) > 1:
        raise ValueError(f"cannot join maps of {' and '.join(map(_text, shapes))}")
    if section["group_id"] >= groups or any(shape[-1] % groups for shape in shapes):
        raise ValueError(f"there is no part {section['group_id']} of {groups} equal parts")
    return (*shapes[0][:-1], sum(shape[-1] for shape in shapes) // groups)


def _require(holds: bool, rule: str, shape: Shape) -> None:
    if not holds:
        raise ValueError(f"{rule}, and its input is {_text(shape)}")


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape))
