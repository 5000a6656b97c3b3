"""The one table from model names to classes and presets."""

from dataclasses import dataclass, field, replace
from typing import Any

from kdet.augment.base import Augmentation
from kdet.augment.recipes import augmentation_layers
from kdet.detectors.base import Detector
from kdet.detectors.dense.assigners import AdaptiveAssigner
from kdet.detectors.dense.base import DenseDetector
from kdet.detectors.dense.layouts import PyramidAnchors, SteadyBoxes
from kdet.detectors.dense.retinanet import RetinaNet
from kdet.detectors.dense.ssd import BOXES_PER_CELL, SCALES, SSD
from kdet.detectors.regions.fast_rcnn import FastRCNN
from kdet.detectors.regions.faster_rcnn import PAPER_ANCHORS, FasterRCNN, FasterRCNNFPN
from kdet.detectors.regions.rcnn import RCNN, RIDGE
from kdet.detectors.yolo import designs
from kdet.detectors.yolo.base import OWN_BOX_LOSS
from kdet.detectors.yolo.v1 import YoloV1
from kdet.detectors.yolo.v2 import YoloV2
from kdet.detectors.yolo.v3 import YoloV3
from kdet.detectors.yolo.v9000 import Yolo9000
from kdet.errors import InputError
from kdet.losses.focal import FocalLoss
from kdet.losses.multitask import MultiTaskLoss
from kdet.networks.heads import SharedTowers
from kdet.networks.necks import FeaturePyramid, HalvingLayers, SimplePyramid
from kdet.ops.anchors import anchor_shapes

FINE_TUNING_RATE = 5e-4  # at most, since a detector given as weights may lack the preset's norms


@dataclass(frozen=True)
class Preset:
    detector: type[Detector]
    summary: str
    backbone: str
    image_size: int
    learning_rate: float  # for its `optimizer` at batch 8
    optimizer: str = field(default="adamw", kw_only=True)
    design: designs.Design | None = None  # for a network made of Darknet sections
    box_loss: str = OWN_BOX_LOSS
    box_weight: float = 1.0
    loss: MultiTaskLoss | None = None  # in place of the detector's default, but for the box term
    crop: int = 0  # the side of training crops, with which `kdet train` may enlarge the images
    mosaic: float = 0.0  # its probability
    multi_scale: bool = False
    scale_range: tuple[float, float] = (320 / 416, 608 / 416)  # of multi-scale, in image sizes
    # The size that pretrained kernels get, except under SGD. Smaller ones learn faster. This is
    # about that of every layer in timm's `a1` ResNets.
    kernel_rms: float = 0.24
    options: dict[str, Any] = field(default_factory=dict)  # for the detector's constructor
    defining: tuple[str, ...] = ()  # those of them that a detector given as weights must share
    augmenting: dict[str, Any] = field(default_factory=dict)  # for `augmentation_layers`
    recipes: tuple[str, ...] = ("one stage",)  # how `kdet train` can train it, the default first

    def augmentation(self, **changes: Any) -> list[Augmentation]:
        changes.setdefault("mosaic", self.mosaic)
        return augmentation_layers(**self.augmenting | changes)

    def can_start_from(self, start: Detector) -> bool:
        if type(start) is not self.detector:
            return False
        return all(getattr(start, key) == self.options[key] for key in self.defining)


def _presets(paper: Preset, summary: str, **changes: Any) -> dict[str, Preset]:
    light: dict[str, Any] = {
        "backbone": "resnet18",
        "image_size": 320,
        "learning_rate": 5e-4,
        "multi_scale": False,
    }
    small = replace(paper, summary=summary, scale_range=(0.9, 1.1), **light | changes)
    return {"paper": paper, "small": small}


_V3 = Preset(YoloV3, "three scales", "darknet53", 416, 5e-4, designs.v3, multi_scale=True)
_V2 = Preset(
    YoloV2, "passthrough, five anchors", "darknet19", 416, 5e-4, designs.v2, multi_scale=True
)
_V1 = Preset(YoloV1, "7x7 grid, two dense layers", "extraction", 448, 5e-5, designs.v1)
_FAST = Preset(FastRCNN, "RoI max pooling, 4,096 wide", "vgg16", 800, 5e-5, box_loss="smooth_l1")
_FASTER = replace(
    _FAST,
    detector=FasterRCNN,
    summary="RPN with nine anchors",
    recipes=("one stage", "alternating"),
)
_FPN = replace(_FASTER, detector=FasterRCNNFPN, summary="P2 to P6, RoI align", backbone="resnet50")
_RCNN = Preset(RCNN, "227 px crops, SVMs, ridge regression", "alexnet", 512, 5e-5, box_loss=RIDGE)
_RETINANET = Preset(RetinaNet, "256 wide, four-layer towers", "resnet50", 640, 2e-4)
_QUICK_RECIPE: dict[str, Any] = {"optimizer": "muon", "learning_rate": 1.5e-3, "crop": 256}
_QUICK_V3 = _QUICK_RECIPE | {
    "box_loss": "ciou",
    "box_weight": 3.0,
    "options": {"anchors_per_object": 4, "iou_targets": True},
}
_LIGHT_HEAD = {"width": 128, "head_width": 256, "dropout": 0.0, "regions_per_image": 64}
_LIGHT_RPN = {"training_proposals": 256, "max_proposals": 128}
_LIGHT_SEARCH = {"search_size": 320, "max_proposals": 600}


def _ssd(size: int) -> dict[str, Preset]:
    options = {"design": size, "resize": "stretch"}
    paper = Preset(SSD, "dilated conv6, extra layers", "vgg16", size, 1e-4, box_loss="smooth_l1")
    return _presets(
        replace(paper, options=options, defining=("design",), augmenting={"ssd": True}),
        "maps 64 wide, any image size",
        **_QUICK_RECIPE,
        image_size=max(size, 320),
        box_loss="giou",
        box_weight=2.0,
        augmenting={},
        options={
            "design": size,
            "resize": "letterbox",
            "neck": HalvingLayers(len(BOXES_PER_CELL[size])),
            "anchors": SteadyBoxes(BOXES_PER_CELL[size], SCALES[size, "coco"], side=size),
        },
    )


def _retinanet() -> dict[str, Preset]:
    presets = _presets(
        replace(_RETINANET, kernel_rms=0.06, box_loss="smooth_l1"),
        "64 wide, two-layer towers, ATSS",
        **_QUICK_RECIPE,
        kernel_rms=0.24,
        box_loss="giou",
        box_weight=2.0,
        loss=MultiTaskLoss(FocalLoss(alpha=None), iou_targets=True),
        options={
            "neck": FeaturePyramid(width=64),
            "head": SharedTowers(depth=2, norm=True),
            "anchors": PyramidAnchors(size=40.0, scales=(1.0,), ratios=(1.0,)),
            "assigner": AdaptiveAssigner(),
            "nms_threshold": 0.6,
        },
    )
    small = presets["small"]
    nano = replace(
        small,
        summary="32 wide, two-layer towers, ATSS",
        backbone="mobilenetv3-small",
        learning_rate=3e-3,
        kernel_rms=0.6,
        options=small.options
        | {
            "neck": FeaturePyramid(32, "P5", norm=True),
            "head": SharedTowers(depth=2, light=True),
            "max_candidates": 1000,
        },
    )
    large = replace(
        small,
        summary="a transformer, 128 wide, two-layer towers, ATSS",
        backbone="dinov2",
        image_size=384,
        crop=320,
        learning_rate=7e-4,
        options=small.options | {"neck": SimplePyramid(128)},
    )
    return presets | {"nano": nano, "large": large}


MODELS: dict[str, dict[str, Preset]] = {
    "retinanet": _retinanet(),
    "ssd300": _ssd(300),
    "ssd512": _ssd(512),
    "yolov1": _presets(
        replace(_V1, options={"resize": "stretch"}),
        "10x10 grid, one dense layer",
        design=designs.v1_light,
    ),
    "yolov2": _presets(
        _V2,
        "the same, 192 wide",
        design=designs.v2_light,
        image_size=352,
        multi_scale=True,
        box_weight=5.0,
    ),
    "yolo9000": _presets(
        replace(
            _V2,
            detector=Yolo9000,
            summary="class tree, three anchors",
            image_size=544,
            design=designs.v9000,
            scale_range=(320 / 544, 608 / 544),
        ),
        "the same, 256 wide",
        design=designs.v9000_light,
        box_weight=5.0,
    ),
    "yolov3": _presets(_V3, "the same, a quarter as wide", design=designs.v3_light, **_QUICK_V3),
    "yolov3-tiny": _presets(
        replace(_V3, summary="two scales", backbone="darknet-tiny", design=designs.tiny),
        "the same, half as wide",
        design=designs.tiny_light,
    ),
    "yolov3-spp": _presets(
        replace(
            _V3,
            summary="three scales, SPP, mosaic",
            design=designs.spp,
            box_loss="ciou",
            box_weight=3.0,
            mosaic=0.5,
        ),
        "the same, a quarter as wide",
        design=designs.spp_light,
        **_QUICK_V3,
    ),
    "rcnn": _presets(
        replace(_RCNN, recipes=("linear heads",)),
        "the same, 64 px crops, 256 wide",
        options=_LIGHT_HEAD
        | _LIGHT_SEARCH
        | {"level": "C4", "crop_size": 64, "regions_per_image": 16},
    ),
    "fast-rcnn": _presets(
        _FAST,
        "the same, 256 wide",
        image_size=480,
        options=_LIGHT_HEAD | _LIGHT_SEARCH | {"max_proposals": 1200},
    ),
    "faster-rcnn": _presets(
        _FASTER,
        "the same, 256 wide",
        image_size=480,
        options=_LIGHT_HEAD
        | _LIGHT_RPN
        | {
            "anchor_shapes": [(w / 3, h / 3) for w, h in PAPER_ANCHORS],
            "min_proposal_side": 8.0,
            "candidate_anchors": (1000, 1000),
        },
    ),
    "faster-rcnn-fpn": _presets(
        replace(_FPN, image_size=640, learning_rate=2e-4),
        "64 wide, with a head of 256",
        **_QUICK_RECIPE,
        options=_LIGHT_HEAD
        | _LIGHT_RPN
        | {
            "width": 64,
            "anchor_shapes": anchor_shapes([16], (0.5, 1, 2)).tolist(),
            "candidate_anchors": (500, 300),
        },
    ),
}


def find_preset(model: str, preset: str) -> Preset:
    if model not in MODELS:
        raise InputError(f"unknown model {model!r}; use {', '.join(MODELS)}")
    if preset not in MODELS[model]:
        raise InputError(f"unknown preset {preset!r}; use {', '.join(MODELS[model])}")
    return MODELS[model][preset]


def preset_for(model: str, preset: str, start: Detector | None) -> Preset:
    """A network of one size that is given as weights keeps the paper's size and augmentation."""
    chosen, paper = find_preset(model, preset), find_preset(model, "paper")
    if isinstance(start, DenseDetector) and start.neck.has_fixed_size:
        kept = {key: getattr(paper, key) for key in ("image_size", "augmenting", "options")}
        return replace(chosen, **kept)
    return chosen


def pace_for(model: str, preset: str, start: Detector | None) -> Preset:
    """A preset with the `optimizer`, `learning_rate` and `kernel_rms` to train with."""
    chosen, paper, small = (find_preset(model, name) for name in (preset, "paper", "small"))
    if start is None:
        return chosen
    # A detector given as weights brings its own network, whatever the preset.
    if start.backbone_name == paper.backbone:
        return paper
    return replace(small, learning_rate=min(chosen.learning_rate, FINE_TUNING_RATE))
