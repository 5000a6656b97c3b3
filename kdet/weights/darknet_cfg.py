"""Darknet's cfg files, read into sections and written from them."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from kdet.errors import InputError
from kdet.networks.darknet.sections import (
    ACTIVATIONS,
    DEFAULTS,
    HEADS,
    Section,
    SectionError,
    trace_shapes,
)
from kdet.storage.reading import numbered_lines, reading

MAX_BYTES = 1 << 20
MAX_LAYERS = 1000
MAX_SIDE = 8192  # of the input, and of any window, stride or padding
MAX_VALUES = 1 << 31  # in all layers' outputs together, for one image

_ALIASES = {"conv": "convolutional", "conn": "connected", "max": "maxpool", "network": "net"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GREATEST = {"size": MAX_SIDE, "stride": MAX_SIDE, "padding": MAX_SIDE, "probability": 0.99}
_MAY_BE_ZERO = {
    "batch_normalize", "padding", "pad", "group_id", "softmax", "sqrt", "rescore", "mask", "thresh",
    "probability", "ignore_thresh", "coord_scale", "object_scale", "noobject_scale", "class_scale",
}  # fmt: skip
# These steer only Darknet's own training or bookkeeping.
_IGNORED = {
    "absolute", "beta_nms", "bias_match", "burnin_update", "classfix", "cls_normalizer",
    "counters_per_class", "delta_normalizer", "dont_update", "dropblock", "dropblock_size_abs",
    "dropblock_size_rel", "focal_loss", "forced", "iou_loss", "iou_normalizer", "iou_thresh",
    "iou_thresh_kind", "jitter", "label_smooth_eps", "learning_rate", "map", "max", "max_delta",
    "obj_normalizer", "objectness_smooth", "onlyforward", "random", "reorg", "resize", "smooth",
    "stopbackward", "train_only_bn", "truth_thresh",
}  # fmt: skip
# These change the output, so they are accepted only with a value that does nothing.
_NEUTRAL = {
    **dict.fromkeys(("antialiasing", "assisted_excitation", "background", "binary"), ("0",)),
    **dict.fromkeys(("dontload", "dontloadscales", "extra", "flatten", "flipped"), ("0",)),
    **dict.fromkeys(("log", "maxpool_depth", "new_coords", "reverse", "xnor"), ("0",)),
    **dict.fromkeys(("alpha", "beta", "dilation", "scale"), ("1",)),
    "coords": ("4",),
    "nms_kind": ("default", "greedynms"),
    "weights_type": ("none",),
}


class Cfg(NamedTuple):
    size: tuple[int, int]  # height, width
    letterbox: bool
    sections: list[Section]
    tree: str | None = None  # the path of a WordTree file, as the cfg gives it


class _Block(NamedTuple):
    kind: str
    where: str  # the file and line, for messages
    values: dict[str, tuple[str, str]]  # for each key, its own file and line, and its text


def read_cfg(path: Path) -> Cfg:
    """Parse and check a detector's cfg. Nothing is allocated for the sizes that it claims."""
    net, *blocks = _blocks(path)

    def setting(key: str, default: int) -> int:
        return _value(key, *net.values[key], like=0) if key in net.values else default

    size = setting("height", 0), setting("width", 0)
    if not all(side > 0 and side % 32 == 0 and side <= MAX_SIDE for side in size):
        raise InputError(f"{net.where}: height and width must be multiples of 32 up to {MAX_SIDE}")
    if setting("channels", 3) != 3:
        raise InputError(f"{net.values['channels'][0]}: only channels=3 is supported")
    regions = [block.values for block in blocks if block.kind == "region"]
    trees = [region.pop("tree")[1] for region in regions if "tree" in region]
    sections = [_section(index, block) for index, block in enumerate(blocks)]
    try:
        _check_heads(sections)
        values = 0
        for index, (_, after) in enumerate(trace_shapes(sections, size)):
            values += math.prod(after)
            if values > MAX_VALUES:
                raise SectionError(index, sections[index], f"the outputs pass {MAX_VALUES} values")
    except SectionError as error:
        raise InputError(f"{blocks[error.index].where}: {error}") from error
    if not any(section["type"] in HEADS for section in sections):
        raise InputError(f"{path}: not a detector: no [yolo], [region] or [detection] section")
    return Cfg(size, bool(setting("letter_box", 0)), sections, trees[0] if trees else None)


def _blocks(path: Path) -> list[_Block]:
    with reading(path, "cfg"):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: too large for a cfg file, which has at most 1 MiB")
    blocks: list[_Block] = []
    for number, line in numbered_lines(path):
        where, text = f"{path}, line {number}", re.split("[#;]", "".join(line.split()))[0]
        if text.startswith("["):
            kind = _ALIASES.get(text.strip("[]"), text.strip("[]"))
            if not blocks and kind != "net":
                raise InputError(f"{where}: expected [net]")
            if blocks and kind not in DEFAULTS:
                raise InputError(f"{where}: unknown section {text}")
            if len(blocks) > MAX_LAYERS:
                raise InputError(f"{where}: more than {MAX_LAYERS} layers")
            blocks.append(_Block(kind, where, {}))
        elif text:
            key, equals, value = text.partition("=")
            if not equals or not blocks:
                raise InputError(f"{where}: expected {'key=value' if blocks else '[net]'}")
            blocks[-1].values.setdefault(key, (where, value))  # the first one wins
    if not blocks:
        raise InputError(f"{path}: the file has no sections")
    return blocks


def _value(key: str, where: str, text: str, like: Any) -> Any:
    """`text` as the type of `like`. As in Darknet, whatever follows a number is ignored."""
    if isinstance(like, list):
        return [_value(key, where, item, like[0]) for item in text.rstrip(",").split(",")]
    if isinstance(like, str):
        if text not in ACTIVATIONS:
            raise InputError(f"{where}: {key}={text} is not supported")
        return text
    if key == "from" and "," in text:
        raise InputError(f"{where}: a shortcut from several layers is not supported")
    found = _NUMBER.match(text)
    if not found or not abs(float(found[0])) < 2**31:
        raise InputError(f"{where}: {key}={text[:20]} is not a usable number")
    return type(like)(float(found[0]))


def _section(index: int, block: _Block) -> Section:
    known = DEFAULTS[block.kind] | ({"pad": 0} if block.kind == "convolutional" else {})
    given = {}
    for key, (where, text) in block.values.items():
        if key in known:
            given[key] = _checked(_value(key, where, text, known[key]), key, index, where)
        elif key not in _IGNORED and re.sub(r"\.0*$", "", text) not in _NEUTRAL.get(key, ()):
            raise InputError(f"{where}: {key}={text} is not supported in [{block.kind}]")

    for key in ("from", "layers"):
        if key in known and key not in given:
            raise InputError(f"{block.where}: [{block.kind}] needs {key}")
    section = {"type": block.kind, **DEFAULTS[block.kind], **given}
    if block.kind == "convolutional" and section.pop("pad", 0):
        section["padding"] = section["size"] // 2
    elif block.kind == "maxpool":
        section["size"] = given.get("size", section["stride"])
        section["padding"] = given.get("padding", section["size"] - 1)
    elif "anchors" in section:
        count = section["num"]
        if len(section["anchors"]) != 2 * count:
            raise InputError(f"{block.where}: num={count} needs {2 * count} values in anchors")
        if block.kind == "yolo":
            section["mask"] = given.get("mask", list(range(count)))
            if max(section["mask"]) >= count:
                raise InputError(f"{block.where}: mask names an anchor past num={count}")
    return section


def _checked(value: Any, key: str, index: int, where: str) -> Any:
    """`value` if it is in range, with references to layers made absolute."""
    if isinstance(value, list):
        return [_checked(item, key, index, where) for item in value]
    if key in ("from", "layers"):
        target = index + value if value < 0 else value
        if not 0 <= target < index:
            raise InputError(f"{where}: {key}={value} is not an earlier layer")
        return target
    if isinstance(value, str) or (value == 0 and key in _MAY_BE_ZERO):
        return value
    if not 0 < value <= _GREATEST.get(key, math.inf):
        raise InputError(f"{where}: {key}={value} is out of range")
    return value


def _check_heads(sections: list[Section]) -> None:
    heads = [index for index, section in enumerate(sections) if section["type"] in HEADS]
    for index in heads:
        head, first = sections[index], sections[heads[0]]
        feeder = "connected" if head["type"] == "detection" else "convolutional"
        if not index or sections[index - 1]["type"] != feeder:
            raise SectionError(index, head, f"must follow a [{feeder}] layer")
        if head is not first and not head["type"] == first["type"] == "yolo":
            raise SectionError(index, head, "only [yolo] heads can be several")
        if head["classes"] != first["classes"]:
            raise SectionError(index, head, f"the first head has classes={first['classes']}")
        after = sections[index + 1 : index + 2]
        if after and (after[0]["type"] != "route" or set(after[0]["layers"]) & set(heads)):
            raise SectionError(index, head, "only a [route] to another layer can follow a head")


def cfg_text(cfg: Cfg) -> str:
    height, width = cfg.size
    net = {"batch": 1, "subdivisions": 1, "width": width, "height": height, "channels": 3}
    blocks = [_block_text("net", net | ({"letter_box": 1} if cfg.letterbox else {}))]
    for section in cfg.sections:
        kind = section["type"]
        values = {key: section[key] for key in DEFAULTS[kind]}
        # Leave out what the original Darknet does not know, unless it matters.
        for key in values.keys() & {"groups", "group_id", "scale_x_y"}:
            if values[key] == DEFAULTS[kind][key]:
                del values[key]
        if kind == "convolutional" and values["padding"] == values["size"] // 2:
            del values["padding"]
            values["pad"] = 1
        elif kind in ("region", "detection"):
            values["coords"] = 4
        if kind == "region":
            values["bias_match"] = 1
            if cfg.tree:
                values["tree"] = cfg.tree
        blocks.append(_block_text(kind, values))
    return "\n".join(blocks)


def _block_text(kind: str, values: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    return f"[{kind}]\n" + "".join(f"{key}={text(value)}\n" for key, value in values.items())
