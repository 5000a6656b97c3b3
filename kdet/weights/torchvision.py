"""torchvision's RetinaNet, Faster R-CNN and SSD as kdet detectors."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kdet.detectors.base import Detector
from kdet.detectors.dense.retinanet import RetinaNet
from kdet.detectors.dense.ssd import SSD
from kdet.detectors.regions.faster_rcnn import FasterRCNNFPN
from kdet.errors import InputError
from kdet.losses.multitask import MultiTaskLoss
from kdet.networks.backbones.imagenet import PixelStatistics
from kdet.networks.backbones.resnet import resnet
from kdet.networks.backbones.stages import freeze_stages
from kdet.networks.backbones.vgg import vgg16
from kdet.networks.conv_norm import EPSILON
from kdet.storage.reading import StrPath
from kdet.weights.coco_checkpoints import CATEGORIES, fetch_checkpoint
from kdet.weights.tensors import Tensors
from kdet.weights.torch_files import read_checkpoint
from kdet.weights.wordtree import read_names

log = logging.getLogger(__name__)

IMAGE_SIZE = 1088  # a 4:3 photo gets about the 800 px that torchvision gives its shorter side
BACKGROUND = "__background__"


def _resnet50(tensors: Tensors, epsilon: float) -> Any:
    backbone = resnet("resnet50", frozen_norm=True)
    freeze_stages(backbone, 2)
    tensors.load_backbone(backbone, "backbone.body.{}".format, epsilon)
    return backbone


def _load_pyramid(tensors: Tensors, network: Any, lowest: int) -> None:
    for n, level in enumerate(range(lowest, 6)):
        tensors.load(network.get_layer(f"lateral{level}"), f"backbone.fpn.inner_blocks.{n}.0")
        tensors.load(network.get_layer(f"p{level}"), f"backbone.fpn.layer_blocks.{n}.0")


def _retinanet(tensors: Tensors, names: list[str], epsilon: float, **options: Any) -> Detector:
    loss = MultiTaskLoss(box_loss="l1", per="image_positive")
    options |= {"torchvision": True, "max_detections": 300, "max_candidates": 5000}
    model = RetinaNet(names, _resnet50(tensors, epsilon), loss, **options)
    layer = model.network.get_layer
    _load_pyramid(tensors, model.network, lowest=3)
    for name in ("p6", "p7"):
        tensors.load(layer(name), f"backbone.fpn.extra_blocks.{name}")
    for ours, head, last in (
        ("class_logits", "classification_head", "cls_logits"),
        ("box_deltas", "regression_head", "bbox_reg"),
    ):
        for n in range(4):
            tensors.load(layer(f"{ours}_conv{n}"), f"head.{head}.conv.{n}.0")
        tensors.load(layer(f"{ours}_output"), f"head.{head}.{last}")
    return model


def _faster_rcnn(tensors: Tensors, names: list[str], epsilon: float, **options: Any) -> Detector:
    options |= {"torchvision": True, "pooling": "unaligned", "max_candidates": 5000}
    model = FasterRCNNFPN(names, _resnet50(tensors, epsilon), **options)
    layer = model.network.get_layer
    _load_pyramid(tensors, layer("trunk"), lowest=2)
    rpn, head = layer("rpn").get_layer, layer("head").get_layer
    tensors.load(rpn("conv"), "rpn.head.conv.0.0")
    tensors.load(rpn("object_logits"), "rpn.head.cls_logits")
    tensors.load(rpn("proposal_deltas"), "rpn.head.bbox_pred")
    tensors.load(head("fc6"), "roi_heads.box_head.fc6")
    tensors.load(head("fc7"), "roi_heads.box_head.fc7")
    tensors.load(layer("class_logits"), "roi_heads.box_predictor.cls_score")
    tensors.load(layer("box_deltas"), "roi_heads.box_predictor.bbox_pred")
    # PyTorch flattens a region with its channels first, and Keras with its channels last.
    by_channel = head("fc6").kernel.numpy().reshape(model.width, -1, model.head_width)
    head("fc6").kernel.assign(by_channel.swapaxes(0, 1).reshape(-1, model.head_width))
    return model


def _ssd(tensors: Tensors, names: list[str], _: float, **options: Any) -> Detector:
    def rename(name: str) -> str:
        after_conv4 = int(name.rpartition(".")[2]) - 23
        return f"backbone.{name}" if after_conv4 < 0 else f"backbone.extra.0.{after_conv4}"

    mean = [255 * share for share in (0.48235, 0.45882, 0.40784)]
    backbone = vgg16(PixelStatistics(mean, (1, 1, 1)))
    freeze_stages(backbone, 1)
    tensors.load_backbone(backbone, rename)
    model = SSD(names, backbone, torchvision=True, max_candidates=5000, **options)
    layer = model.network.get_layer
    layer("l2_norm").gamma.assign(tensors.take("backbone.scale_weight", (512,)))
    tensors.load(layer("conv6"), "backbone.extra.0.7.1")
    tensors.load(layer("conv7"), "backbone.extra.0.7.3")
    for n in range(1, 5):
        tensors.load(layer(f"conv{n + 7}_1"), f"backbone.extra.{n}.0")
        tensors.load(layer(f"conv{n + 7}_2"), f"backbone.extra.{n}.2")
    for n in range(6):
        tensors.load(layer(f"class_logits{n}"), f"head.classification_head.module_list.{n}")
        tensors.load(layer(f"box_deltas{n}"), f"head.regression_head.module_list.{n}")
    return model


class Source(NamedTuple):
    name: str  # torchvision's
    convert: Callable[..., Detector]
    class_bias: str  # the key of the tensor whose length tells the number of classes
    rows: int  # of that tensor for each class
    image_size: int = IMAGE_SIZE


SOURCES = {
    "retinanet": Source(
        "retinanet_resnet50_fpn", _retinanet, "head.classification_head.cls_logits.bias", rows=9
    ),
    "faster-rcnn-fpn": Source(
        "fasterrcnn_resnet50_fpn", _faster_rcnn, "roi_heads.box_predictor.cls_score.bias", rows=1
    ),
    "ssd300": Source("ssd300_vgg16", _ssd, "head.classification_head.module_list.0.bias", 4, 300),
}


def import_torchvision(
    checkpoint: StrPath,
    model: str,
    names: StrPath | None = None,
    image_size: int | Sequence[int] | None = None,
    norm_epsilon: float | None = None,
) -> Detector:
    """A detector from a file with the `state_dict` of one of torchvision's.

    Args:
        model: kdet's name for it, or torchvision's.
        names: A file with one class name on each line. Default: COCO's for 91 outputs, else
            torchvision's labels "1", "2", ...
        norm_epsilon: Of batch norm, which a checkpoint does not store. Default: 0 if it has the
            key names of the published files, which were trained so, else 1e-5.
    """
    model = _kdet_name(model)
    stored = read_checkpoint(checkpoint)
    return _convert(stored, str(checkpoint), model, names, image_size, norm_epsilon)


def published_detector(model: str) -> Detector:
    """torchvision's COCO checkpoint of `model`, downloaded from PyTorch's server."""
    name = SOURCES[_kdet_name(model)].name
    return _convert(fetch_checkpoint(name), name, model, None, None, 0.0)


def _kdet_name(model: str) -> str:
    for ours, source in SOURCES.items():
        if model in (ours, source.name):
            return ours
    raise InputError(f"torchvision's checkpoints are for {', '.join(SOURCES)}, not {model!r}")


def _convert(
    stored: dict[str, Any],
    where: str,
    model: str,
    names: StrPath | None,
    image_size: int | Sequence[int] | None,
    epsilon: float | None,
) -> Detector:
    source = SOURCES[model]
    current = {_current_key(key, stored): value for key, value in stored.items()}
    tensors = Tensors(current, f"{where}: not a checkpoint of {source.name}")
    if epsilon is None:
        live_norm = any(key.endswith("num_batches_tracked") for key in stored)
        epsilon = EPSILON if live_norm or current.keys() == stored.keys() else 0.0
        if model != "ssd300":
            log.info("Batch norm takes an epsilon of %g", epsilon)
    labels = _labels(max(tensors.peek(source.class_bias).size // source.rows, 1), names)
    # RetinaNet has a sigmoid for label 0 like any other. In a softmax it is the background.
    class_names = labels if model == "retinanet" else labels[1:]
    size = image_size or source.image_size
    detector = source.convert(tensors, class_names, epsilon, image_size=size, name=model)
    tensors.finish()
    return detector


def _current_key(key: str, stored: dict[str, Any]) -> str:
    """Before torchvision 0.13, these convolutions were not wrapped in a block."""
    if tower := re.fullmatch(r"(head\.\w+_head\.conv)\.([0246])\.(weight|bias)", key):
        new = f"{tower[1]}.{int(tower[2]) // 2}.0.{tower[3]}"
    else:
        new = re.sub(r"^(backbone\.fpn\.(inner|layer)_blocks\.\d)\.(?=[wb])", r"\1.0.", key)
        new = re.sub(r"^rpn\.head\.conv\.(?=[wb])", "rpn.head.conv.0.0.", new)
    return key if new in stored else new


def _labels(outputs: int, file: StrPath | None) -> list[str]:
    """A name for each of torchvision's labels. Unused ones stay, since they share the softmax."""
    if file is None and outputs == 1 + len(CATEGORIES):
        coco = enumerate(CATEGORIES, start=1)
        return [BACKGROUND, *(name or f"N/A {label}" for label, name in coco)]
    if file is None:
        return [str(label) for label in range(outputs)]
    names = read_names(file)
    if len(names) not in (outputs - 1, outputs):
        raise InputError(
            f"{file}: has {len(names)} classes, and the checkpoint has {outputs} with its label 0"
        )
    return [BACKGROUND, *names][-outputs:]
