"""R-CNN's second and third stage: an SVM and a box regressor for each class."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from keras import ops
from tqdm import tqdm

from kdet.backend import compiling
from kdet.detectors.base import Detector
from kdet.detectors.regions.rcnn import RCNN
from kdet.errors import InputError
from kdet.evaluation.types import Truth, box_areas, overlaps, rows_by_label
from kdet.pipelines.datasets.loading import Data, load_dataset
from kdet.pipelines.datasets.records import Record
from kdet.pipelines.feeding.batches import note_training
from kdet.pipelines.feeding.feed import Feed
from kdet.pipelines.feeding.proposals import searched
from kdet.storage.reading import StrPath

log = logging.getLogger(__name__)

MEAN_NORM = 20.0
NEGATIVE_IOU, REGRESSION_IOU = 0.3, 0.6
HARD, EASY = -1.0001, -1.2  # margins above which a negative is added, and below which it leaves
REFIT_AFTER = 2000  # new hard negatives
RIDGE = 1000.0
FIT_VALUES = 1 << 27  # the most feature values of one kind in a fit: 512 MiB in float32


class Features(NamedTuple):
    """One image's regions: its boxes of truth, and then its proposals."""

    truth: Truth
    regions: np.ndarray  # [n, 4]
    fc7: np.ndarray
    pool5: np.ndarray


class Rows:
    """Feature vectors on disk. They come back scaled to a mean length of 20."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = self.width = 0
        self.total_length = 0.0

    def append(self, rows: np.ndarray) -> None:
        self.count, self.width = self.count + len(rows), rows.shape[1]
        self.total_length += float(np.linalg.norm(rows, axis=1).sum())
        with self.path.open("ab") as file:
            file.write(rows.clip(-65000, 65000).astype("float16").tobytes())

    @property
    def scale(self) -> float:
        return MEAN_NORM * self.count / self.total_length if self.total_length else 1.0

    @property
    def limit(self) -> int:
        return FIT_VALUES // self.width

    def read(self, rows: np.ndarray | slice) -> np.ndarray:
        stored = np.memmap(self.path, "float16", "r", shape=(self.count, self.width))
        return np.array(stored[rows], "float32") * np.float32(self.scale)

    def subset(self, rows: np.ndarray) -> np.ndarray:
        """As many of `rows` as one fit takes."""
        return np.sort(np.random.default_rng(0).permutation(rows)[: self.limit])


def fit_linear_heads(model: Detector, data: Data, scratch: StrPath | None = None) -> None:
    """Fit an R-CNN's SVMs and box regressors to the train split, after `model.fit`.

    Args:
        scratch: The folder that holds the features meanwhile. Default: the system's temporary one.
    """
    if not isinstance(model, RCNN):
        raise InputError(f"only rcnn has SVMs and box regressors, not {model.name}")
    dataset = load_dataset(data)
    records = dataset.relabelled(dataset.split("train"), model.class_names)
    note_training(model, records)
    with tempfile.TemporaryDirectory(dir=scratch, prefix=".features-") as folder:
        fc7, pool5 = Rows(Path(folder, "fc7")), Rows(Path(folder, "pool5"))
        images, labels, deltas = [], [], []
        for truth, regions, fc7_rows, pool5_rows in _features(model, records):
            fc7.append(fc7_rows)
            images.append((truth, regions))
            rows, objects = _regression_pairs(truth, regions)
            pool5.append(pool5_rows[rows])
            labels.append(truth.labels[objects])
            wanted = model.coder.encode(truth.boxes[objects], regions[rows])
            deltas.append(ops.convert_to_numpy(wanted))
        classes = len(model.class_names)
        svm = fit_svms(fc7, images, classes)
        regressors = fit_regressors(pool5, np.concatenate(labels), np.concatenate(deltas), classes)
    model.network.get_layer("svm").set_weights(svm)
    model.network.get_layer("box_deltas").set_weights(regressors)
    model.network.get_layer("fitted").is_set.assign(1.0)


def _features(model: RCNN, records: Sequence[Record]) -> Iterator[Features]:
    proposals = searched(model, records, "train")
    feed = Feed(records, model.image_size, model.resize, proposals, bit_depth=model.bit_depth)
    data = feed.in_order(1)
    for x, y in tqdm(data.as_numpy_iterator(), "Features", len(records), leave=False, disable=None):
        regions = np.concatenate([y["boxes"], x["proposals"]], axis=1)
        found = compiling.run(model.features, {**x, "proposals": regions})
        fields = {key: y[key][0] for key in ("boxes", "labels", "crowd", "difficult")}
        truth = Truth(**fields, areas=box_areas(fields["boxes"]))
        real = np.concatenate([truth.labels >= 0, box_areas(x["proposals"][0]) > 0])
        rows = (values[0, real] for values in (regions, found["fc7"], found["pool5"]))
        yield Features(truth.select(truth.labels >= 0), *rows)


def _regression_pairs(truth: Truth, regions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The regions that lie close to an object, and the row of that object."""
    if not len(truth.labels):
        return np.zeros(0, int), np.zeros(0, int)
    iou = overlaps(truth.boxes, regions)[1] * truth.ordinary[:, None]
    rows = np.flatnonzero(iou.max(axis=0) >= REGRESSION_IOU)
    return rows, iou.argmax(axis=0)[rows]


def fit_svms(
    features: Rows, images: Sequence[tuple[Truth, np.ndarray]], classes: int
) -> list[np.ndarray]:
    """Kernel and bias for unscaled features, from one pass of hard-negative mining."""
    from sklearn.exceptions import ConvergenceWarning  # slow to import
    from sklearn.svm import LinearSVC

    starts = np.cumsum([0, *(len(regions) for _, regions in images)])
    usable = [np.where(t.ordinary, t.labels, -1) for t, _ in images]
    objects = np.concatenate(
        [start + np.arange(len(u)) for start, u in zip(starts, usable, strict=False)]
    )
    of_class = rows_by_label(np.concatenate(usable))
    positives = [features.subset(objects[of_class[label]]) for label in range(classes)]
    kernel, bias = np.zeros((features.width, classes), "float32"), np.full(classes, -1, "float32")
    kept: list[np.ndarray] = [np.zeros(0, int)] * classes
    added: list[list[int]] = [[] for _ in range(classes)]

    def refit(label: int) -> None:
        negatives = np.concatenate([kept[label], added[label]]).astype(int)
        x = features.read(np.concatenate([positives[label], negatives]))
        is_positive = np.arange(len(x)) < len(positives[label])
        options = {"class_weight": {True: 2}, "intercept_scaling": 10, "random_state": 0}
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            svm = LinearSVC(C=0.001, loss="hinge", **options).fit(x, is_positive)
        kernel[:, label], bias[label] = svm.coef_[0], svm.intercept_[0]
        margins = svm.decision_function(x[~is_positive])
        hardest = np.argsort(-margins)[: features.limit]
        kept[label], added[label] = negatives[hardest[margins[hardest] >= EASY]], []

    trained = [label for label in range(classes) if len(positives[label])]
    mined = zip(images, pairwise(starts), strict=True)
    for (truth, regions), (start, end) in tqdm(
        mined, "SVMs", len(images), leave=False, disable=None
    ):
        hard = features.read(slice(start, end)) @ kernel + bias > HARD
        shared, iou = overlaps(truth.boxes, regions)
        near = np.where(truth.crowd[:, None], shared / box_areas(regions), iou) >= NEGATIVE_IOU
        for label in trained:
            negative = ~near[truth.labels == label].any(axis=0)
            added[label] += (start + np.flatnonzero(hard[:, label] & negative)).tolist()
            if len(added[label]) > REFIT_AFTER:
                refit(label)
    for label in trained:
        if added[label]:
            refit(label)
    counts = len(trained), sum(map(len, positives)), sum(map(len, kept))
    log.info("Fitted %d SVMs to %d objects and %d hard negatives", *counts)
    return [kernel * features.scale, bias]


def fit_regressors(
    features: Rows, labels: np.ndarray, deltas: np.ndarray, classes: int
) -> list[np.ndarray]:
    """Kernel and bias for unscaled features, with the background's four outputs first.

    The paper whitens the deltas and undoes that afterwards, which leaves a ridge fit as it is.
    """
    from sklearn.linear_model import Ridge  # slow to import

    kernel, bias = np.zeros((features.width, classes + 1, 4)), np.zeros((classes + 1, 4))
    for label, own in rows_by_label(labels).items():
        rows = features.subset(own)
        ridge = Ridge(RIDGE, copy_X=False).fit(features.read(rows), deltas[rows])
        kernel[:, label + 1], bias[label + 1] = ridge.coef_.T * features.scale, ridge.intercept_
    log.info("Fitted box regressors to %d proposals", len(labels))
    return [kernel.reshape(features.width, -1), bias.ravel()]
