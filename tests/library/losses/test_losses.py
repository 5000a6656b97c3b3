import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from kdet import InputError, losses
from kdet.losses.multitask import BOX_LOSSES
from kdet.ops.replicas import global_share
from tests.helpers.support import ROOT, gradient, iou, python, random_boxes, reference, unavailable

ADDONS_SCRIPT = """
import sys, numpy as np, tensorflow_addons as tfa
given = np.load(sys.argv[1])
a, b = (given[name][:, [1, 0, 3, 2]] for name in "ab")
targets, logits = given["targets"], given["logits"]
np.savez(
    sys.argv[2],
    focal=tfa.losses.sigmoid_focal_crossentropy(targets, logits, from_logits=True),
    giou=tfa.losses.giou_loss(a, b),
    iou=tfa.losses.giou_loss(a, b, mode="iou"),
)
"""


def class_inputs(spread):
    rng = np.random.default_rng(0)
    targets = (rng.random((100, 5)) < 0.3).astype("float32")
    return targets, rng.normal(0, spread, (100, 5)).astype("float32")


def assert_matches_torch(loss, torch_loss, y_true, y_pred):
    torch = reference("torch")
    point = torch.tensor(y_pred, requires_grad=True)
    expected = torch_loss(point, torch.tensor(y_true))
    expected.sum().backward()
    assert_allclose(loss(y_true, y_pred), expected.detach(), atol=1e-5, rtol=1e-5)
    assert_allclose(gradient(lambda x: loss(y_true, x), y_pred), point.grad, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2.0), (None, 0.0), (0.6, 1.5)])
def test_focal_matches_torchvision(alpha, gamma):
    focal = reference("torchvision.ops").sigmoid_focal_loss
    assert_matches_torch(
        losses.FocalLoss(alpha, gamma, reduction=None),
        lambda x, y: focal(x, y, alpha or -1, gamma).sum(-1),
        *class_inputs(spread=12),
    )


@pytest.mark.parametrize("beta", [0.0, 1 / 9, 1.0])
def test_smooth_l1_matches_torch(beta):
    smooth_l1 = reference("torch.nn.functional").smooth_l1_loss
    assert_matches_torch(
        losses.SmoothL1Loss(beta, reduction=None),
        lambda x, y: smooth_l1(x, y, reduction="none", beta=beta).sum(-1),
        *np.random.default_rng(0).normal(0, 0.7, (2, 100, 4)).astype("float32"),
    )


@pytest.mark.parametrize(
    ("loss", "name"),
    [
        (losses.GIoULoss, "generalized_box_iou_loss"),
        (losses.DIoULoss, "distance_box_iou_loss"),
        (losses.CIoULoss, "complete_box_iou_loss"),
    ],
)
def test_overlap_losses_match_torchvision(loss, name):
    boxes = random_boxes(np.random.default_rng(0), 2, 300)
    assert_matches_torch(loss(reduction=None), getattr(reference("torchvision.ops"), name), *boxes)


def test_iou_losses_match_torchvision():
    box_iou = reference("torchvision.ops").box_iou
    boxes = random_boxes(np.random.default_rng(0), 2, 100) + np.float32([0, 0, 70, 70])
    plain, log = losses.IoULoss(reduction=None), losses.IoULoss(log=True, reduction=None)
    assert_matches_torch(plain, lambda x, y: 1 - box_iou(x, y).diag(), *boxes)
    assert_matches_torch(log, lambda x, y: -box_iou(x, y).diag().log(), *boxes)


@pytest.mark.slow
def test_focal_and_giou_match_tensorflow_addons(tmp_path):
    addons = ROOT / ".venv/addons/bin/python"
    if not addons.exists():
        unavailable("compares against TensorFlow Addons, which `make references` installs")
    targets, logits = class_inputs(spread=3)
    a, b = random_boxes(np.random.default_rng(0), 2, 300)
    np.savez(tmp_path / "in.npz", targets=targets, logits=logits, a=a, b=b)
    python("-c", ADDONS_SCRIPT, tmp_path / "in.npz", tmp_path / "out.npz", executable=addons)
    expected = np.load(tmp_path / "out.npz")
    assert_allclose(losses.FocalLoss(reduction=None)(targets, logits), expected["focal"], atol=1e-5)
    assert_allclose(losses.GIoULoss(reduction=None)(a, b), expected["giou"], atol=1e-5)
    assert_allclose(losses.IoULoss(reduction=None)(a, b), expected["iou"], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("iou", 6 / 7),
        ("log_iou", np.log(7)),
        ("giou", 68 / 63),
        ("diou", 61 / 63),
        ("ciou", 61 / 63),
    ],
)
def test_overlap_losses_by_hand(name, expected):
    loss = BOX_LOSSES[name]()(np.array([[0, 0, 2, 2]]), np.array([[1, 1, 3, 3]]))
    assert float(loss) == pytest.approx(expected, abs=1e-6)


def test_focal_by_hand():
    loss = losses.FocalLoss()(np.ones((1, 1)), np.log([[9.0]]))
    assert float(loss) == pytest.approx(2.634e-4, rel=1e-3)


@pytest.mark.parametrize("name", BOX_LOSSES)
def test_box_losses_are_finite_for_equal_disjoint_and_empty_boxes(name):
    y_true = np.float32([[0, 0, 2, 2], [0, 0, 2, 2], [0, 0, 2, 2], [0, 0, 0, 0]])
    y_pred = np.float32([[0, 0, 2, 2], [5, 5, 7, 9], [1, 1, 1, 1], [0, 0, 0, 0]])
    loss = BOX_LOSSES[name]()
    assert float(loss(y_true[:1], y_pred[:1])) == pytest.approx(0, abs=1e-6)
    assert np.isfinite(float(loss(y_true, y_pred)))
    assert np.isfinite(gradient(lambda x: loss(y_true, x), y_pred)).all()


def test_multitask_weights_and_normalises_by_positives():
    nan = [np.nan] * 4
    y_true = np.float32([[[0, 0, 0, 0, 1], [*nan, -1]], [[*nan, -2], [0, 0, 0, 0, 0]]])
    y_pred = np.zeros((2, 2, 6), "float32")
    y_pred[..., 0] = 3
    loss = losses.MultiTaskLoss(losses.FocalLoss(None, 0), "l1", class_weight=2, box_weight=5)
    # Three counted rows of two logits at ln 2 each, and two positives that are off by 3.
    assert float(loss(y_true, y_pred)) == pytest.approx((2 * 6 * np.log(2) + 5 * 6) / 2)
    assert np.isfinite(gradient(lambda x: loss(y_true, x), y_pred)).all()


def test_unknown_box_loss():
    with pytest.raises(InputError, match=r"'gio'.*giou"):
        losses.MultiTaskLoss(box_loss="gio")


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        losses.FocalLoss(0.4, 1.0),
        losses.SmoothL1Loss(0.3),
        losses.IoULoss(log=True),
        losses.GIoULoss(reduction="sum"),
        losses.DIoULoss(),
        losses.CIoULoss(),
        losses.MultiTaskLoss(losses.FocalLoss(0.5), losses.DIoULoss(), 2.0, 3.0),
    ],
    ids=lambda loss: type(loss).__name__,
)
def test_losses_train_and_reload_in_a_plain_model(loss, tmp_path):
    keras.utils.set_random_seed(0)
    y = np.tile(np.float32([0.1, 0.2, 0.8, 0.9]), (4, 3, 1))
    start = [0.0, 0.0, 0.5, 0.5]
    if isinstance(loss, losses.MultiTaskLoss):
        y, start = np.pad(y, [(0, 0), (0, 0), (0, 1)]), [*start, 0.0]
    bias = keras.initializers.Constant(start)
    dense = keras.layers.Dense(len(start), kernel_initializer="zeros", bias_initializer=bias)
    model = keras.Sequential([keras.Input((3, 2)), dense])
    model.compile(keras.optimizers.Adam(0.01), loss)
    x = np.ones((4, 3, 2))
    history = model.fit(x, y, epochs=5, verbose=0).history["loss"]
    assert history[-1] < history[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(x, y, verbose=0) == pytest.approx(model.evaluate(x, y, verbose=0))


@pytest.mark.parametrize("box_loss", ["giou", "l1"])
def test_iou_targets_give_quality_focal_loss(box_loss):
    rng = np.random.default_rng(0)
    anchors, logits = random_boxes(rng, 1, 6), rng.normal(size=(1, 6, 3)).astype("float32")
    truth, labels = anchors + np.float32([1, 1, 3, 2]), np.int32([[0, 2, 1, -1, -1, -2]])
    fits = np.array([iou(a, b) for a, b in zip(anchors[0, :3], truth[0, :3], strict=True)])
    targets, p = np.zeros((5, 3)), 1 / (1 + np.exp(-logits[0, :5]))
    targets[range(3), labels[0, :3]] = fits
    focal = -((targets - p) ** 2) * (targets * np.log(p) + (1 - targets) * np.log(1 - p))

    def terms(labels, **options):
        loss = losses.MultiTaskLoss(losses.FocalLoss(alpha=None), box_loss, **options)
        parts = map(keras.ops.array, (labels, logits, truth, 0 * truth, anchors))
        return {name: float(global_share(x)) for name, x in loss.batch_terms(*parts).items()}

    rows = [terms(np.where(np.arange(6) == n, labels, -2))["box_loss"] for n in range(3)]
    expected = {"class_loss": focal.sum() / fits.sum(), "box_loss": fits @ rows / fits.sum()}
    assert terms(labels, iou_targets=True) == pytest.approx(expected, rel=1e-4)
    truth = truth + np.float32(500)  # every box misses, and must still learn
    assert terms(labels, iou_targets=True)["box_loss"] > 0.3
