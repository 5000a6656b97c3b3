"""Classic object detectors for TensorFlow and Keras 3.

Names load on first use, so importing kdet does not start Keras or TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kdet.errors import InputError as InputError
from kdet.registration import register_with_keras

if TYPE_CHECKING:
    from kdet import augment as augment
    from kdet import losses as losses
    from kdet.detectors.base import Detector as Detector
    from kdet.detectors.regions.fast_rcnn import FastRCNN as FastRCNN
    from kdet.detectors.regions.faster_rcnn import FasterRCNN as FasterRCNN
    from kdet.detectors.regions.faster_rcnn import FasterRCNNFPN as FasterRCNNFPN
    from kdet.detectors.regions.rcnn import RCNN as RCNN
    from kdet.detectors.retinanet import RetinaNet as RetinaNet
    from kdet.detectors.ssd import SSD as SSD
    from kdet.evaluation.callback import MeanAveragePrecision as MeanAveragePrecision
    from kdet.factory import build as build
    from kdet.factory import load_model as load_model
    from kdet.networks.darknet.backbones import darknet_classifier as darknet_classifier
    from kdet.pipelines.anchors import check_anchors as check_anchors
    from kdet.pipelines.anchors import find_anchors as find_anchors
    from kdet.pipelines.check import check_dataset as check_dataset
    from kdet.pipelines.convert import convert_dataset as convert_dataset
    from kdet.pipelines.evaluate import evaluate as evaluate
    from kdet.pipelines.export import export as export
    from kdet.pipelines.formats import load_dataset as load_dataset
    from kdet.pipelines.inputs import batches as batches
    from kdet.pipelines.linear_heads import fit_linear_heads as fit_linear_heads
    from kdet.pipelines.predict import predict as predict
    from kdet.pipelines.predict import stream_predictions as stream_predictions
    from kdet.pipelines.results import evaluate_results as evaluate_results
    from kdet.pipelines.selective_search import propose as propose
    from kdet.pipelines.train import train as train
    from kdet.weights.backbones import build_backbone as build_backbone
    from kdet.weights.darknet import import_darknet as import_darknet
    from kdet.weights.torchvision import import_torchvision as import_torchvision
    from kdet.weights.wordtree import read_tree as read_tree

__version__ = "0.1.0"

_SUBPACKAGES = ("augment", "losses")
_HOMES = {
    "Detector": "detectors.base",
    "FastRCNN": "detectors.regions.fast_rcnn",
    "FasterRCNN": "detectors.regions.faster_rcnn",
    "FasterRCNNFPN": "detectors.regions.faster_rcnn",
    "MeanAveragePrecision": "evaluation.callback",
    "RCNN": "detectors.regions.rcnn",
    "RetinaNet": "detectors.retinanet",
    "SSD": "detectors.ssd",
    "batches": "pipelines.inputs",
    "build": "factory",
    "build_backbone": "weights.backbones",
    "check_anchors": "pipelines.anchors",
    "check_dataset": "pipelines.check",
    "convert_dataset": "pipelines.convert",
    "darknet_classifier": "networks.darknet.backbones",
    "evaluate": "pipelines.evaluate",
    "evaluate_results": "pipelines.results",
    "export": "pipelines.export",
    "find_anchors": "pipelines.anchors",
    "fit_linear_heads": "pipelines.linear_heads",
    "import_darknet": "weights.darknet",
    "import_torchvision": "weights.torchvision",
    "load_dataset": "pipelines.formats",
    "load_model": "factory",
    "predict": "pipelines.predict",
    "propose": "pipelines.selective_search",
    "read_tree": "weights.wordtree",
    "stream_predictions": "pipelines.predict",
    "train": "pipelines.train",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"kdet.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"kdet.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'kdet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBPACKAGES, *_HOMES})


register_with_keras()
