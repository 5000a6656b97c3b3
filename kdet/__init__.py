"""Classic object detectors for TensorFlow and Keras 3.

Names load on first use, so importing kdet does not start Keras or TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kdet.backend.processor import avoid_slow_kernels
from kdet.errors import InputError as InputError
from kdet.registration import register_with_keras

if TYPE_CHECKING:
    from kdet import augment as augment
    from kdet import losses as losses
    from kdet import parts as parts
    from kdet.detectors.base import Detector as Detector
    from kdet.detectors.dense.base import DenseDetector as DenseDetector
    from kdet.detectors.dense.retinanet import RetinaNet as RetinaNet
    from kdet.detectors.dense.ssd import SSD as SSD
    from kdet.detectors.regions.fast_rcnn import FastRCNN as FastRCNN
    from kdet.detectors.regions.faster_rcnn import FasterRCNN as FasterRCNN
    from kdet.detectors.regions.faster_rcnn import FasterRCNNFPN as FasterRCNNFPN
    from kdet.detectors.regions.rcnn import RCNN as RCNN
    from kdet.evaluation.callback import MeanAveragePrecision as MeanAveragePrecision
    from kdet.factory import build as build
    from kdet.factory import load_model as load_model
    from kdet.networks.backbones.applications import as_backbone as as_backbone
    from kdet.networks.darknet.backbones import darknet_classifier as darknet_classifier
    from kdet.pipelines.datasets.anchor_check import check_anchors as check_anchors
    from kdet.pipelines.datasets.anchor_check import find_anchors as find_anchors
    from kdet.pipelines.datasets.check import check_dataset as check_dataset
    from kdet.pipelines.datasets.convert import convert_dataset as convert_dataset
    from kdet.pipelines.datasets.loading import load_dataset as load_dataset
    from kdet.pipelines.exporting.export import export as export
    from kdet.pipelines.feeding.batches import batches as batches
    from kdet.pipelines.inference.opening import open_model as open_model
    from kdet.pipelines.inference.predict import predict as predict
    from kdet.pipelines.inference.predict import propose as propose
    from kdet.pipelines.inference.predict import stream_predictions as stream_predictions
    from kdet.pipelines.scoring.evaluate import evaluate as evaluate
    from kdet.pipelines.scoring.run_comparison import compare_runs as compare_runs
    from kdet.pipelines.scoring.saved_results import evaluate_results as evaluate_results
    from kdet.pipelines.training.fit_recipe import prepare_fit as prepare_fit
    from kdet.pipelines.training.linear_heads import fit_linear_heads as fit_linear_heads
    from kdet.pipelines.training.train import train as train
    from kdet.weights.darknet import import_darknet as import_darknet
    from kdet.weights.pretrained import build_backbone as build_backbone
    from kdet.weights.torchvision import import_torchvision as import_torchvision
    from kdet.weights.wordtree import read_tree as read_tree

__version__ = "0.2.0"

_SUBPACKAGES = ("augment", "losses", "parts")
_HOMES = {
    "DenseDetector": "detectors.dense.base",
    "Detector": "detectors.base",
    "FastRCNN": "detectors.regions.fast_rcnn",
    "FasterRCNN": "detectors.regions.faster_rcnn",
    "FasterRCNNFPN": "detectors.regions.faster_rcnn",
    "MeanAveragePrecision": "evaluation.callback",
    "RCNN": "detectors.regions.rcnn",
    "RetinaNet": "detectors.dense.retinanet",
    "SSD": "detectors.dense.ssd",
    "as_backbone": "networks.backbones.applications",
    "batches": "pipelines.feeding.batches",
    "build": "factory",
    "build_backbone": "weights.pretrained",
    "check_anchors": "pipelines.datasets.anchor_check",
    "check_dataset": "pipelines.datasets.check",
    "compare_runs": "pipelines.scoring.run_comparison",
    "convert_dataset": "pipelines.datasets.convert",
    "darknet_classifier": "networks.darknet.backbones",
    "evaluate": "pipelines.scoring.evaluate",
    "evaluate_results": "pipelines.scoring.saved_results",
    "export": "pipelines.exporting.export",
    "find_anchors": "pipelines.datasets.anchor_check",
    "fit_linear_heads": "pipelines.training.linear_heads",
    "import_darknet": "weights.darknet",
    "import_torchvision": "weights.torchvision",
    "load_dataset": "pipelines.datasets.loading",
    "load_model": "factory",
    "open_model": "pipelines.inference.opening",
    "predict": "pipelines.inference.predict",
    "prepare_fit": "pipelines.training.fit_recipe",
    "propose": "pipelines.inference.predict",
    "read_tree": "weights.wordtree",
    "stream_predictions": "pipelines.inference.predict",
    "train": "pipelines.training.train",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"kdet.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"kdet.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'kdet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBPACKAGES, *_HOMES})


avoid_slow_kernels()
register_with_keras()
