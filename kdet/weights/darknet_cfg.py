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
_MAY_BE_ZERO = {
    *("batch_normalize", "padding", "pad", "group_id", "softmax", "sqrt", "rescore", "mask"),
    *("probability", "thresh", "ignore_thresh"),
    *("coord_scale", "object_scale", "noobject_scale", "class_scale"),
}
# These steer only Darknet's own training or bookkeeping.
_IGNORED = {
    *("absolute", "beta_nms", "bias_match", "burnin_update", "classfix", "cls_normalizer"),
    *("counters_per_class", "delta_normalizer", "dont_update", "dropblock", "dropblock_size_abs"),
    *("dropblock_size_rel", "focal_loss", "forced", "iou_loss", "iou_normalizer", "iou_thresh"),
    *("iou_thresh_kind", "jitter", "label_smooth_eps", "learning_rate", "map", "max", "max_delta"),
    *("obj_normalizer", "objectness_smooth", "onlyforward", "random", "reorg", "resize", "smooth"),
    *("stopbackward", "train_only_bn", "truth_thresh"),
}
# These change the output, so they are accepted only with the value that does nothing.
_NEUTRAL = {
    **dict.fromkeys(("antialiasing", "assisted_excitation", "background", "binary", "extra"), "0"),
    **dict.fromkeys(("flatten", "flipped", "log", "maxpool_depth", "new_coords", "reverse"), "0"),
    **dict.fromkeys(("dontload", "dontloadscales", "xnor"), "0"),
    **dict.fromkeys(("alpha", "beta", "dilation", "scale"), "1"),
    "coords": "4",
    "nms_kind": "default greedynms",
    "weights_type": "none",
}


class Cfg(NamedTuple):
    size: tuple[int, int]  # height, width
    letterbox: bool
    sections: list[Section]
    tree: str | None = None  # the path of a WordTree file, as the cfg gives it


class _Block(NamedTuple):
    kind: str
    line: int
    values: dict[str, tuple[int, str]]  # key: line, text


def read_cfg(path: Path) -> Cfg:
    """Parse and check a detector's cfg. Nothing is allocated for the sizes that it claims."""
    net, *blocks = _blocks(path)

    def setting(key: str, default: int) -> int:
        return _value(path, key, *net.values[key], like=0) if key in net.values else default

    size = setting("height", 0), setting("width", 0)
    if not all(side > 0 and side % 32 == 0 and side <= MAX_SIDE for side in size):
        raise InputError(
            f"{path}, line {net.line}: height and width must be multiples of 32 up to {MAX_SIDE}"
        )
    if setting("channels", 3) != 3:
        raise InputError(f"{path}, line {net.values['channels'][0]}: only channels=3 is supported")
    trees = [
        block.values.pop("tree")[1]
        for block in blocks
        if block.kind == "region" and "tree" in block.values
    ]
    sections = [_section(path, index, block) for index, block in enumerate(blocks)]
    try:
        _check_heads(sections)
        values = 0
        for index, (_, after) in enumerate(trace_shapes(sections, size)):
            if (values := values + math.prod(after)) > MAX_VALUES:
                raise SectionError(index, sections[index], f"the outputs pass {MAX_VALUES} values")
    except SectionError as error:
        raise InputError(f"{path}, line {blocks[error.index].line}: {error}") from error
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
            if kind not in (DEFAULTS if blocks else ["net"]):
                raise InputError(
                    f"{where}: " + (f"unknown section {text}" if blocks else "expected [net]")
                )
            if len(blocks) > MAX_LAYERS:
                raise InputError(f"{where}: more than {MAX_LAYERS} layers")
            blocks.append(_Block(kind, number, {}))
        elif text:
            key, equals, value = text.partition("=")
            if not equals or not blocks:
                raise InputError(f"{where}: expected {'key=value' if blocks else '[net]'}")
            blocks[-1].values.setdefault(key, (number, value))  # the first one wins
    if not blocks:
        raise InputError(f"{path}: the file has no sections")
    return blocks


def _value(path: Path, key: str, line: int, text: str, like: Any) -> Any:
    """`text` as the type of `like`. As in Darknet, whatever follows a number is ignored."""
    if isinstance(like, list):
        return [_value(path, key, line, item, like[0]) for item in text.rstrip(",").split(",")]
    if isinstance(like, str):
        if text not in ACTIVATIONS:
            raise InputError(f"{path}, line {line}: {key}={text} is not supported")
        return text
    if key == "from" and "," in text:
        raise InputError(f"{path}, line {line}: a shortcut from several layers is not supported")
    found = _NUMBER.match(text)
    if not found or not abs(float(found[0])) < 2**31:
        raise InputError(f"{path}, line {line}: {key}={text[:20]} is not a usable number")
    return type(like)(float(found[0]))


def _section(path: Path, index: int, block: _Block) -> Section:
    known = DEFAULTS[block.kind] | ({"pad": 0} if block.kind == "convolutional" else {})
    given = {}
    for key, (line, text) in block.values.items():
        if key in known:
            given[key] = _checked(
                _value(path, key, line, text, known[key]), key, index, f"{path}, line {line}"
            )
        elif (
            key not in _IGNORED and re.sub(r"\.0*$", "", text) not in _NEUTRAL.get(key, "").split()
        ):
            raise InputError(
                f"{path}, line {line}: {key}={text} is not supported in [{block.kind}]"
            )

    where = f"{path}, line {block.line}"
    for key in known.keys() & {"from", "layers"} - given.keys():
        raise InputError(f"{where}: [{block.kind}] needs {key}")
    section = {"type": block.kind, **DEFAULTS[block.kind], **given}
    if block.kind == "convolutional" and section.pop("pad", 0):
        section["padding"] = section["size"] // 2
    elif block.kind == "maxpool":
        section["size"] = given.get("size", section["stride"])
        section["padding"] = given.get("padding", section["size"] - 1)
    elif "anchors" in section:
        count = section["num"]
        if len(section["anchors"]) != 2 * count:
            raise InputError(f"{where}: num={count} needs {2 * count} values in anchors")
        if block.kind == "yolo":
            section["mask"] = given.get("mask", list(range(count)))
            if max(section["mask"]) >= count:
                raise InputError(f"{where}: mask names an anchor past num={count}")
    return section


def _checked(value: Any, key: str, index: int, where: str) -> Any:
    """`value` if it is in range, with references to layers made absolute."""
    if isinstance(value, list):
        return [_checked(item, key, index, where) for item in value]
    if key in ("from", "layers"):
        if not 0 <= (target := value + index * (value < 0)) < index:
            raise InputError(f"{where}: {key}={value} is not an earlier layer")
        return target
    most = (
        MAX_SIDE
        if key in ("size", "stride", "padding")
        else 0.99
        if key == "probability"
        else math.inf
    )
    if not isinstance(value, str) and not (
        0 < value <= most or (value == 0 and key in _MAY_BE_ZERO)
    ):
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
            values |= {"bias_match": 1} | ({"tree": cfg.tree} if cfg.tree else {})
        blocks.append(_block_text(kind, values))
    return "\n".join(blocks)


def _block_text(kind: str, values: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    return f"[{kind}]\n" + "".join(f"{key}={text(value)}\n" for key, value in values.items())
