"""Dense detectors from parts, and settings that change after a model has run."""

import gc
import weakref
from dataclasses import dataclass

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

import kdet
from kdet import parts
from kdet.backend import compiling
from tests.helpers.datasets import write_yolo
from tests.helpers.support import as_numpy, random_boxes, reference, tiny_backbone

RNG = np.random.default_rng(0)
X = RNG.integers(0, 255, (2, 64, 64, 3), dtype="uint8")
Y = {"boxes": random_boxes(RNG, 2, 2, extent=50.0), "labels": np.int32([[0, 1], [1, -1]])}


def small(name="retinanet", preset="small", **options):
    keras.utils.set_random_seed(0)
    options = {"precision": "float32", "augmentation": [], "score_threshold": 0.0, **options}
    return kdet.build(name, ["a", "b"], preset, tiny_backbone(), None, 64, **options)


def reloaded(model):
    copy = model.rebuilt()
    copy.set_weights(model.get_weights())
    return copy


def test_short_options_change_the_presets_parts_and_a_detectors_own():
    model = small(atss=False, tower_norm=False, anchor_size=16, anchor_ratios=(0.5, 2))
    assert model.assigner == parts.OverlapAssigner(0.5, 0.4)
    assert model.head == parts.SharedTowers(depth=2, norm=False)
    assert model.anchors == parts.PyramidAnchors(16, (1.0,), (0.5, 2))
    tuned = kdet.build("retinanet", ["a"], weights=model, atss=True)
    assert (tuned.assigner, tuned.neck.width) == (parts.AdaptiveAssigner(), 64)
    with pytest.raises(TypeError, match="score_treshold"):
        small(score_treshold=0.1)


@pytest.mark.parametrize(
    ("side", "few", "size"), [(50, 20, 24), (30, 9, 32), (20, 9, 24), (13, 9, 16), (9, 9, 12)]
)
def test_retinanets_anchors_shrink_a_little_for_all_boxes_or_far_for_most(side, few, size):
    boxes = np.repeat([[side, side], [few, few]], [60, 40], axis=0).astype(float)
    assert parts.PyramidAnchors().fitted(boxes, (320, 320)).size == size


@dataclass(frozen=True)
class Twice(parts.Coder):
    values = 8

    def encode(self, boxes, anchors):
        return ops.concatenate([parts.DeltaCoder().encode(boxes, anchors)] * 2, axis=-1)

    def decode(self, deltas, anchors):
        return parts.DeltaCoder().decode((deltas[..., :4] + deltas[..., 4:]) / 2, anchors)


@dataclass(frozen=True)
class FirstAnchor(parts.Assigner):
    """It learns the first object, and the target is a share of its own present score."""

    def __call__(self, grids, batch, found):
        first = np.arange(found.scores.shape[1]) == 0
        matches = ops.where(first, ops.zeros_like(batch.labels[:, :1]), -1)
        return parts.Assignment(matches, quality=60 * found.scores[..., 0])


def test_an_assigners_soft_targets_and_a_coders_eight_values_reach_the_loss():
    torch = reference("torch")
    loss = kdet.losses.MultiTaskLoss(kdet.losses.FocalLoss(alpha=None, gamma=0), "l1")
    model = kdet.RetinaNet(
        ["a", "b"],
        tiny_backbone(),
        loss,
        width=8,
        assigner=FirstAnchor(),
        coder=Twice(),
        precision="float32",
    )
    raw = {key: torch.tensor(v) for key, v in as_numpy(model.network(np.float32(X))).items()}
    logits, deltas = raw["class_logits"], raw["box_deltas"][:, 0]
    quality, targets = 60 * logits[:, 0, 0].sigmoid(), torch.zeros_like(logits)
    targets[[0, 1], 0, Y["labels"][:, 0]] = quality
    anchor = torch.tensor(model.anchor_grids((64, 64))[0][:1]).repeat(2, 1)
    coder = reference("torchvision.models.detection._utils").BoxCoder((1, 1, 1, 1))
    wanted = coder.encode_single(torch.tensor(Y["boxes"][:, 0]), anchor).repeat(1, 2)
    total = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    total += (quality * (deltas - wanted).abs().sum(dim=1)).sum()
    expected = float(total / quality.sum().clamp(min=1))
    assert float(model.compute_loss(X, Y, training=False)) == pytest.approx(expected, rel=1e-4)


def test_a_changed_threshold_takes_effect_without_compile():
    model = small()
    scores = model.predict_on_batch(X)["scores"][0]
    model.score_threshold = float(scores[4] + scores[5]) / 2
    assert model.predict_on_batch(X)["count"][0] == 5
    model.max_detections = 3
    assert model.predict(X, verbose=0)["scores"].shape == (2, 3)


@pytest.mark.slow
def test_changed_anchors_take_effect_in_training_and_evaluation_without_compile():
    model = small(preset="paper", width=8, depth=1, loss=None)
    model.compile(keras.optimizers.SGD(0.0))

    def losses():
        model.reset_metrics()
        trained = model.train_on_batch(X, Y, return_dict=True)["loss"]
        return trained, model.evaluate(X, Y, verbose=0, return_dict=True)["loss"]

    before = losses()
    model.anchors = model.anchors.changed(size=12.0)
    after = losses()
    expected = [float(reloaded(model).compute_loss(X, Y, training=t)) for t in (True, False)]
    assert_allclose(after, expected, rtol=1e-4)
    assert abs(before[0] - expected[0]) > 0.01


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("name", "side"), [("retinanet", 10), ("ssd300", 9), ("yolov3-tiny", 2), ("faster-rcnn", 10)]
)
def test_predict_after_check_anchors_equals_the_reloaded_model(name, side, tmp_path):
    specks = [(n % 2, [4 * n, 9, 4 * n + side, 9 + side]) for n in range(12)]
    images = {
        split: {f"{split}{n}": (64, 64, specks) for n in range(8)} for split in ("train", "val")
    }
    model = small(name, **{"atss": False} if name == "retinanet" else {})
    (before,) = kdet.predict(model, X[0], score=0.0)
    kdet.check_anchors(model, write_yolo(tmp_path / "data", images))
    (after,) = kdet.predict(model, X[0], score=0.0)
    model.save(tmp_path / "model.keras")
    (expected,) = kdet.predict(tmp_path / "model.keras", X[0], score=0.0)
    assert_allclose(after.boxes, expected.boxes, atol=1e-3)
    assert not np.allclose(after.boxes[:3], before.boxes[:3], atol=0.5)


@pytest.mark.slow
def test_compiled_methods_follow_the_weights_and_let_the_model_go():
    model = small()
    compiling.run(model.shortlist, X)
    model.set_weights([weight * 0.9 for weight in model.get_weights()])
    expected = as_numpy(model.shortlist(X))["scores"]
    assert_allclose(compiling.run(model.shortlist, X)["scores"], expected, atol=1e-5)
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None
