import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kdet
from kdet.backend.precision import resolved
from kdet.losses import MultiTaskLoss, SmoothL1Loss
from kdet.losses.multitask import BOX_LOSSES
from tests.helpers.support import as_numpy, random_boxes, reference

X = np.random.default_rng(0).integers(0, 256, (2, 64, 96, 3), dtype="uint8")
Y = {
    "boxes": random_boxes(np.random.default_rng(0), 2, 4, extent=56.0),
    "labels": np.array([[0, 2, 1, -1], [1, -1, -1, -1]]),
}


def light(**options):
    """RetinaNet on a user's own backbone."""
    keras.utils.set_random_seed(0)
    x = images = keras.Input((None, None, 3))
    x, features = keras.layers.Rescaling(1 / 64)(x), {}
    for level, stride in ((3, 8), (4, 2), (5, 2)):
        x = features[f"C{level}"] = keras.layers.Conv2D(8, stride, stride)(x)
    options = {"width": 8, "depth": 1, "precision": "float32", "augmentation": [], **options}
    return kdet.RetinaNet(["a", "b", "c"], keras.Model(images, features), **options)


@pytest.mark.one_backend
def test_the_papers_invariants():
    model = kdet.build("retinanet", [str(n) for n in range(80)], weights=None)
    layers = model.network.layers
    heads = [layer for layer in layers if layer.name.startswith(("class_logits", "box_deltas"))]
    assert sum(layer.count_params() for layer in heads) == 6_463_220
    assert len(np.concatenate(model.anchor_grids((512, 512)))) == 49_104
    assert model.network.get_layer("p6").kernel.shape[2] == 2048  # P6 comes from C5


def test_the_prior_is_on_the_class_head():
    outputs = as_numpy(light().network(np.zeros((1, 64, 64, 3))))
    assert_allclose(1 / (1 + np.exp(-outputs["class_logits"])), 0.01, rtol=1e-4)
    assert_allclose(outputs["box_deltas"], 0)


def test_pyramid_and_towers_match_torchvision():
    torch, detection = reference("torch"), reference("torchvision.models.detection.retinanet")
    fpn = reference("torchvision.ops.feature_pyramid_network")
    model = light(width=16, depth=4)
    neck = fpn.FeaturePyramidNetwork([8, 8, 8], 16, fpn.LastLevelP6P7(8, 16))
    head = detection.RetinaNetHead(16, 9, 3)
    names = [f"lateral{n}" for n in (3, 4, 5)] + [f"p{n}" for n in range(3, 8)]
    for tower in ("class_logits", "box_deltas"):
        names += [f"{tower}_conv{n}" for n in range(4)] + [f"{tower}_output"]
    convs = [m for part in (neck, head) for m in part.modules() if isinstance(m, torch.nn.Conv2d)]
    for name, conv in zip(names, convs, strict=True):
        conv.reset_parameters()
        kernel = conv.weight.detach().permute(2, 3, 1, 0).numpy()
        model.network.get_layer(name).set_weights([kernel, conv.bias.detach().numpy()])

    features = as_numpy(model.network.get_layer(model.backbone_name)(X))
    maps = {key: torch.tensor(value).permute(0, 3, 1, 2) for key, value in features.items()}
    with torch.no_grad():
        expected = head(list(neck(maps).values()))
    outputs = as_numpy(model.network(X))
    assert_allclose(outputs["class_logits"], expected["cls_logits"], atol=1e-5)
    assert_allclose(outputs["box_deltas"], expected["bbox_regression"], atol=1e-5)


@pytest.mark.parametrize("name", ["l1", "smooth_l1", "giou"])
def test_the_training_loss_matches_torchvision(name):
    torch, detection = reference("torch"), reference("torchvision.models.detection.retinanet")
    box_loss = SmoothL1Loss(1.0) if name == "smooth_l1" else name
    model = light(loss=MultiTaskLoss(box_loss=box_loss))
    # One image, since torchvision normalises each image where the paper normalises the batch.
    x, y = X[:1], {key: value[:1] for key, value in Y.items()}
    raw = as_numpy(model.network(x))

    backbone = torch.nn.Identity()
    backbone.out_channels = 8
    theirs = detection.RetinaNet(backbone, 3)
    theirs.head.regression_head._loss_type = name
    expected = theirs.compute_loss(
        [{key: torch.tensor(value[0, :3]) for key, value in y.items()}],
        {
            "cls_logits": torch.tensor(raw["class_logits"]),
            "bbox_regression": torch.tensor(raw["box_deltas"]),
        },
        [torch.tensor(np.concatenate(model.anchor_grids((64, 96))))],
    )
    model.compile()
    ours = model.test_on_batch(x, y, return_dict=True)
    assert ours["class_loss"] == pytest.approx(float(expected["classification"]), abs=1e-5)
    assert ours["box_loss"] == pytest.approx(float(expected["bbox_regression"]), abs=1e-5)
    assert ours["loss"] == pytest.approx(ours["class_loss"] + ours["box_loss"])


@pytest.mark.slow
@pytest.mark.parametrize("box_loss", [*BOX_LOSSES, keras.losses.Huber()])
@pytest.mark.one_backend
def test_every_box_loss_trains(box_loss):
    model = light(loss=MultiTaskLoss(box_loss=box_loss))
    model.compile(keras.optimizers.Adam(3e-3))
    history = []
    for _ in range(30):
        model.reset_metrics()
        history.append(model.train_on_batch(X, Y, return_dict=True)["box_loss"])
    assert history[-1] < 0.9 * history[0]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_trains_but_infers_in_float32(precision):
    mixed, exact = light(precision=precision, score_threshold=0), light(score_threshold=0)
    for model in (mixed, exact):
        model.compile("sgd")
    assert isinstance(mixed.optimizer, keras.optimizers.LossScaleOptimizer) == (
        "bf" not in precision
    )
    rough, fine = (model.test_on_batch(X, Y)[0] for model in (mixed, exact))
    assert rough != fine
    assert rough == pytest.approx(fine, rel=0.02)
    assert_allclose(mixed.predict_on_batch(X)["boxes"], exact.predict_on_batch(X)["boxes"])
    history = mixed.fit(X, Y, epochs=8, verbose=0).history["loss"]
    assert history[-1] < history[0]


@pytest.mark.parametrize(
    ("capability", "expected"), [(9, "mixed_bfloat16"), (7.5, "mixed_float16"), (6, "float32")]
)
def test_precision_on_a_gpu(capability, expected, monkeypatch):
    monkeypatch.setattr("kdet.backend.precision._gpu_capability", lambda: capability)
    assert resolved("auto") == expected


@pytest.mark.slow
def test_augmentation_runs_in_training_only_and_draws_afresh():
    model = light(augmentation=None)
    model.compile(keras.optimizers.SGD(0.0))
    history = model.fit(X, Y, epochs=3, validation_data=(X, Y), shuffle=False, verbose=0).history
    assert len(set(history["loss"])) == 3
    assert len(set(history["val_loss"])) == 1


def test_misuse_is_refused():
    model = light()
    with pytest.raises(ValueError, match="multiples of 32, not 50 and 96"):
        model(X[:, :50])
    model.compile(loss="mse")
    with pytest.raises(ValueError, match="constructor"):
        model.train_on_batch(X, Y)
    with pytest.raises(kdet.InputError, match="upgrade kdet"):
        kdet.RetinaNet.from_config({**model.get_config(), "format_version": 99})


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X / 255, Y, "0 to 255"),
        (X, {**Y, "labels": Y["labels"] + 1}, "label 3 is not one of the 3 classes"),
        (X, {**Y, "boxes": Y["boxes"] / 96}, "fractions"),
        (X, {**Y, "boxes": Y["boxes"][..., ::-1]}, "x1 <= x2"),
        (X, {"boxes": 0 * Y["boxes"], "labels": 0 * Y["labels"]}, "label -1"),
        (X, Y["boxes"], "must be a dict"),
    ],
)
def test_batches_that_would_train_wrongly_are_refused(x, y, message):
    import tensorflow as tf

    model = light()
    model.compile("sgd")
    for data in ((x, y), (tf.data.Dataset.from_tensors((x, y)),)):
        with pytest.raises(kdet.InputError, match=message):
            model.fit(*data)


@pytest.mark.slow
@pytest.mark.one_backend
def test_xla_in_whole_or_in_part_gives_the_same_update(monkeypatch):
    def updated(jit_compile):
        model = light()
        model.compile("sgd", jit_compile=jit_compile)
        model.train_on_batch(X, Y)
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    plain = updated(False)
    assert_allclose(updated(True), plain, atol=1e-5)
    monkeypatch.setattr("kdet.backend.cpu.WORTH_COMPILING", 0)
    assert_allclose(updated(False), plain, atol=1e-5)
