"""The named YOLO networks. Each function appends a neck and heads to a backbone's sections."""

from collections.abc import Callable, Sequence
from functools import partial

from kdet.networks.darknet.backbones import Backbone
from kdet.networks.darknet.sections import DEFAULTS, Section, Sections, head_channels

Design = Callable[[Backbone, int, int], Sections]  # from a backbone, classes and the longer side

# Widths and heights. Those of [region] heads are in cells, the others in pixels.
V2_ANCHORS = [
    *(1.3221, 1.73145, 3.19275, 4.00944, 5.05587, 8.09892),
    *(9.47112, 4.84053, 11.2364, 10.0071),
]
V9000_ANCHORS = [0.77871, 1.14074, 3.00525, 4.31277, 9.22725, 9.61974]
V3_ANCHORS = [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326]
TINY_ANCHORS = [10, 14, 23, 27, 37, 58, 81, 82, 135, 169, 344, 319]


def _add_head(net: Sections, kind: str, **values: object) -> None:
    head: Section = {"type": kind, **DEFAULTS[kind], **values}
    if kind == "detection":
        net.add("connected", output=head_channels(head), activation="linear")
    else:
        net.conv(head_channels(head), 1, batch_normalize=0, activation="linear")
    net.append(head)


def _add_detection(net: Sections, classes: int, side: int) -> None:
    scales = {"coord_scale": 5.0, "noobject_scale": 0.5}
    _add_head(net, "detection", classes=classes, side=side, num=2, sqrt=1, rescore=1, **scales)


def _add_region(net: Sections, classes: int, anchors: list[float]) -> None:
    rules = {"softmax": 1, "rescore": 1, "thresh": 0.6, "object_scale": 5.0}
    _add_head(net, "region", classes=classes, num=len(anchors) // 2, anchors=anchors, **rules)


def v1(backbone: Backbone, classes: int, side: int) -> Sections:
    net, _ = backbone
    for stride in (1, 2, 1, 1):
        net.conv(1024, 3, stride, batch_normalize=0)
    net.add("connected", output=4096, activation="leaky")
    net.add("dropout", probability=0.5)
    _add_detection(net, classes, -(-side // 64))
    return net


def v1_light(backbone: Backbone, classes: int, side: int) -> Sections:
    net, _ = backbone
    net.conv(128, 1)
    net.conv(256, 3)
    # Adam moves each of a dense layer's thousands of weights by the whole learning rate. Small
    # inputs with no mean keep that from swamping its outputs.
    net.conv(32, 1, activation="linear", gain=0.03)
    _add_detection(net, classes, side // 32)
    return net


def v2(backbone: Backbone, classes: int, side: int, light: bool = False) -> Sections:
    net, taps = backbone
    width = 192 if light else 1024
    net.conv(width, 3)
    main = net.conv(width, 3)
    net.route(taps[16])
    net.conv(64, 1)
    # Darknet's reorg also moves values between positions, differently at each image size, and a
    # short run cannot learn around that. This convolution stacks each 2x2 block where it is.
    passthrough = net.conv(256, 2, 2, padding=0) if light else net.add("reorg", stride=2)
    net.route(passthrough, main)
    net.conv(width, 3)
    _add_region(net, classes, V2_ANCHORS)
    return net


def v9000(backbone: Backbone, classes: int, side: int, width: int = 0) -> Sections:
    """With a `width`, one more block, for a backbone that does not end in one."""
    net, _ = backbone
    if width:
        net.conv(width, 3)
    _add_region(net, classes, V9000_ANCHORS)
    return net


def v3(
    backbone: Backbone,
    classes: int,
    side: int,
    widths: Sequence[int] = (512, 256, 128),
    blocks: Sequence[int] = (5, 5, 5),
    anchors: Sequence[float] = V3_ANCHORS,
    spp: bool = False,
) -> Sections:
    """One head for each of `widths`, from stride 32 down, after that many alternating `blocks`."""
    net, taps = backbone
    for level, (width, count) in enumerate(zip(widths, blocks, strict=True)):
        for block in range(count):
            trunk = net.conv(2 * width, 3) if block % 2 else net.conv(width, 1)
            if spp and level == 0 and block == count - 3:
                _add_spp(net, trunk)
                net.conv(width, 1)
        net.conv(2 * width, 3)
        first = 3 * (len(widths) - 1 - level)
        mask = list(range(first, first + 3))
        shapes = {"num": len(anchors) // 2, "anchors": list(anchors), "mask": mask}
        _add_head(net, "yolo", classes=classes, ignore_thresh=0.7, **shapes)
        if first:
            net.route(trunk)
            net.conv(width // 2, 1)
            net.route(net.add("upsample"), taps[16 >> level])
    return net


def _add_spp(net: Sections, source: int) -> None:
    pooled = [source]
    for size in (5, 9, 13):
        if len(pooled) > 1:
            net.route(source)
        pooled.insert(0, net.pool(size, 1))
    net.route(*pooled)


v2_light = partial(v2, light=True)
v9000_light = partial(v9000, width=256)
v3_light = partial(v3, widths=(128, 64, 32), blocks=(3, 3, 3))
tiny = partial(v3, widths=(256, 128), blocks=(1, 0), anchors=TINY_ANCHORS)
tiny_light = partial(tiny, widths=(128, 64))
spp = partial(v3, spp=True)
spp_light = partial(v3_light, spp=True)
