"""What a `kdet.DenseDetector` is put together from, and the base classes for parts of your own."""

from kdet.detectors.dense.assigners import AdaptiveAssigner as AdaptiveAssigner
from kdet.detectors.dense.assigners import Assigner as Assigner
from kdet.detectors.dense.assigners import Assignment as Assignment
from kdet.detectors.dense.assigners import OverlapAssigner as OverlapAssigner
from kdet.detectors.dense.assigners import TwoStepAssigner as TwoStepAssigner
from kdet.detectors.dense.layouts import DefaultBoxes as DefaultBoxes
from kdet.detectors.dense.layouts import Layout as Layout
from kdet.detectors.dense.layouts import PyramidAnchors as PyramidAnchors
from kdet.detectors.dense.layouts import SteadyBoxes as SteadyBoxes
from kdet.networks.heads import Head as Head
from kdet.networks.heads import Predictors as Predictors
from kdet.networks.heads import SharedTowers as SharedTowers
from kdet.networks.necks import ExtraLayers as ExtraLayers
from kdet.networks.necks import FeaturePyramid as FeaturePyramid
from kdet.networks.necks import HalvingLayers as HalvingLayers
from kdet.networks.necks import Neck as Neck
from kdet.networks.necks import SimplePyramid as SimplePyramid
from kdet.ops.boxes import iou_and_union as iou_and_union
from kdet.ops.coding import Coder as Coder
from kdet.ops.coding import DeltaCoder as DeltaCoder
from kdet.ops.types import Unmatched as Unmatched
