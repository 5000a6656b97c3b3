"""What every model in the catalog must do."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kdet
from kdet.detectors.catalog import MODELS
from tests.helpers import cpp_loader
from tests.helpers.anchor_free import anchor_free
from tests.helpers.reloading import reloaded
from tests.helpers.serving import assert_matches, mixed_pictures, unpadded
from tests.helpers.support import iou, random_boxes, tiny_backbone

CLASS_NAMES = ["red", "grün", "blue one"]
SIZE = (64, 96)
Y = {
    "boxes": np.float32([[[9, 9, 41, 33], [52, 20, 84, 60]], [[30, 12, 70, 52], [0, 0, 0, 0]]]),
    "labels": np.int32([[0, 1], [2, -1]]),
}
X = np.random.default_rng(0).integers(0, 60, (2, *SIZE, 3), dtype="uint8")
for image, row in np.argwhere(Y["labels"] >= 0):
    x1, y1, x2, y2 = Y["boxes"][image, row].astype(int)
    X[image, y1:y2, x1:x2, Y["labels"][image, row]] = 255
# For the models that take them: each object's own box, then others anywhere.
PROPOSALS = np.concatenate(
    [Y["boxes"], random_boxes(np.random.default_rng(1), 2, 40, extent=64.0)], 1
)

ON_JAX = keras.backend.backend() == "jax"
# JAX compiles slowly on a CPU. Every model takes its XLA step there, and each family, with and
# without a proposal network, takes the whole contract.
FAMILIES = ("retinanet", "yolov3-tiny", "rcnn", "faster-rcnn")
PRESETS = ("nano", "large")  # of RetinaNet. The others are `small`, but for ssd512
NAMES = [*(FAMILIES if ON_JAX else (*MODELS, *PRESETS)), "anchor-free"]
QUICK = ("anchor-free", "yolov3-tiny")  # `make test` takes only a step of the others


def case(name):
    marks = [pytest.mark.xdist_group(name)]
    return pytest.param(name, marks=marks if name in QUICK else [*marks, pytest.mark.slow])


@pytest.fixture(scope="module", params=map(case, NAMES))
def name(request):
    return request.param


def quick(name, preset_backbone=False, **options):
    keras.utils.set_random_seed(0)
    backbone = None if preset_backbone else tiny_backbone()
    if name == "anchor-free":
        options.pop("multi_scale", None)
        return anchor_free(CLASS_NAMES, backbone, image_size=SIZE, name=name, **options)
    if name in PRESETS:
        return kdet.build("retinanet", CLASS_NAMES, name, backbone, None, SIZE, **options)
    if name == "ssd512":  # for the layers of one size, which no `small` preset has
        return kdet.build(name, CLASS_NAMES, "paper", backbone, None, SIZE, width=0.5, **options)
    if "rcnn" in name:
        options = {"max_proposals": 48, **options}
    return kdet.build(name, CLASS_NAMES, "small", backbone, None, SIZE, **options)


def x_for(model, proposals=PROPOSALS):
    return {"images": X, "proposals": proposals} if model.search_size else X


@pytest.fixture(scope="module")
def overfitted(name):
    model = quick(name, augmentation=[], multi_scale=False)
    peak = MODELS["retinanet"][name].learning_rate if name == "large" else 3e-3  # it is wider
    rate = keras.optimizers.schedules.CosineDecay(peak, 120)
    model.compile(keras.optimizers.Adam(rate))
    for _ in range(120):
        model.train_on_batch(x_for(model), Y)
    return model


def less_sure(model):
    """A copy that keeps many more detections."""
    copy = model.rebuilt(score_threshold=1e-4)
    copy.network.set_weights(model.network.get_weights())
    if "rcnn" in model.name:  # an overfitted softmax leaves the other classes almost nothing
        logits = copy.network.get_layer("class_logits")
        logits.set_weights([weight / 10 for weight in logits.get_weights()])
    return copy


def assert_same_detections(found, expected):
    assert min(expected["count"]) > 0
    assert_array_equal(found["count"], expected["count"])
    assert_allclose(found["scores"], expected["scores"], atol=1e-4)
    ours, theirs = (
        np.dstack([d["boxes"], d["labels"], np.multiply(d["scores"], 100)])
        for d in (found, expected)
    )
    # Detections with equal scores may come in either order.
    distances = np.abs(ours[:, :, None] - theirs[:, None]).max(axis=-1)
    assert max(distances.min(axis=1).max(), distances.min(axis=2).max()) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*MODELS, *PRESETS, "anchor-free"])
def test_a_step_and_prediction_compile_under_xla(kind):
    one_for_each_backbone = kind in ("retinanet", "ssd300", "yolov3-tiny", "large") and not ON_JAX
    model = quick(kind, one_for_each_backbone, precision="float32", score_threshold=0.0)
    if kind == "ssd300":  # boxes for so small an image, or no object would reach the last stage
        model.anchors = model.anchors.changed(side=min(SIZE))
    model.compile(keras.optimizers.SGD(0.01), jit_compile=True)
    assert model.jit_compile
    # SSD has layers for each map, and those of a map without an object rest.
    trained = (model.get_backbone() if "ssd" in kind else model).trainable_weights
    before = [weight.numpy() for weight in trained]
    assert np.isfinite(model.fit(x_for(model), Y, verbose=0).history["loss"][0])
    after = [weight.numpy() for weight in trained]
    assert all(np.isfinite(weight).all() for weight in after)
    changed = np.mean([(old != new).any() for old, new in zip(before, after, strict=True)])
    assert changed > 0.9
    assert model.predict_on_batch(x_for(model))["count"].min() > 0


@pytest.mark.parametrize("kind", NAMES)
def test_images_without_objects_give_a_finite_loss_above_zero(kind):
    model = quick(kind)
    model.compile("sgd")
    loss = model.train_on_batch(
        x_for(model), {**Y, "labels": np.full((2, 2), -1)}, return_dict=True
    )["loss"]
    assert 0 < loss < np.inf
    assert all(np.isfinite(weight.numpy()).all() for weight in model.weights)


def test_padding_does_not_change_the_loss(name):
    model = quick(name, precision="float32")
    model.compile()
    junk = np.float32([[[5, 5, 50, 50], [np.nan] * 4, [0, 0, 0, 0]]] * 2)
    padded = {
        "boxes": np.concatenate([junk, Y["boxes"], junk], axis=1),
        "labels": np.pad(Y["labels"], [(0, 0), (3, 3)], constant_values=-1),
    }
    expected = model.evaluate(x_for(model), Y, verbose=0, return_dict=True)
    assert model.evaluate(x_for(model), padded, verbose=0, return_dict=True) == pytest.approx(
        expected
    )


def test_overfitting_one_batch_brings_its_boxes_back(overfitted):
    found = overfitted.predict(x_for(overfitted), verbose=0)
    assert [sorted(found["labels"][0, :2]), found["labels"][1, 0]] == [[0, 1], 2]
    for image, row in np.argwhere(Y["labels"] >= 0):
        best = found["labels"][image].tolist().index(Y["labels"][image, row])
        assert found["scores"][image, best] > 0.5
        assert iou(found["boxes"][image, best], Y["boxes"][image, row]) > 0.8


def test_reloading_in_a_fresh_process(overfitted, tmp_path):
    overfitted.save(file := tmp_path / f"{overfitted.name}.keras")
    found, names, steps = reloaded(file, x_for(overfitted))
    assert_same_detections(found, overfitted.predict_on_batch(x_for(overfitted)))
    assert names == CLASS_NAMES
    assert steps == 120


def test_the_export_matches_predict_in_the_cpp_loader(overfitted, tmp_path):
    if ON_JAX and overfitted.name == "anchor-free":
        pytest.skip("on JAX, an export is made in a second process, which lacks a user's parts")
    if overfitted.name == "faster-rcnn":  # it is sure of nothing at another scale
        overfitted = less_sure(overfitted)
    paths = mixed_pictures(X, tmp_path)
    more = {"proposals": kdet.propose(overfitted, paths)} if overfitted.search_size else {}
    given = {"proposals": PROPOSALS} if overfitted.search_size else {}
    files = np.array([path.read_bytes() for path in paths], object)
    requests = [("serving_default", {"image_bytes": files, **more})]
    requests += [("pixels", {"images": X, **given})]
    version = kdet.export(overfitted, tmp_path / "export", score=overfitted.score_threshold)
    from_files, from_pixels = cpp_loader.run(version, requests)

    predictions = kdet.predict(overfitted, paths, overfitted.score_threshold)
    assert min(len(prediction.labels) for prediction in predictions[:-1]) > 0
    assert_matches(unpadded(from_files), predictions)
    assert_same_detections(from_pixels, overfitted.predict_on_batch(x_for(overfitted)))
    names = np.array([name.encode() for name in [*CLASS_NAMES, ""]], object)
    assert_array_equal(from_files["class_names"], names[from_files["labels"]])


def test_combined_nms_equals_the_compiled_one(overfitted):
    crowded = less_sure(overfitted)
    proposals = kdet.propose(crowded, X) if crowded.search_size else None
    expected = crowded.predict_on_batch(x_for(crowded, proposals))
    assert expected["count"].min() > 2
    for image, found in enumerate(kdet.predict(crowded, X, score=crowded.score_threshold)):
        count = expected["count"][image]
        keys = ("boxes", "labels", "scores")
        assert_same_detections(
            {"count": [len(found.labels)], **{key: getattr(found, key)[None] for key in keys}},
            {"count": [count], **{key: expected[key][None, image, :count] for key in keys}},
        )
