import math
from collections import Counter

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax

import kdet
from kdet.detectors.catalog import MODELS
from kdet.detectors.yolo import designs
from kdet.detectors.yolo.v1 import YoloV1
from kdet.detectors.yolo.v2 import YoloV2
from kdet.detectors.yolo.v3 import YoloV3
from kdet.detectors.yolo.v9000 import Yolo9000
from kdet.losses import HierarchicalLoss
from kdet.networks.darknet.backbones import BACKBONES
from kdet.networks.darknet.sections import Sections, trace_shapes
from kdet.ops.tree import descend, log_probabilities
from kdet.ops.types import Batch
from kdet.weights.darknet_binary import layout
from tests.helpers.support import as_numpy, gradient, iou, random_boxes, require_imagenet

SIZE = (64, 96)
X = np.random.default_rng(0).integers(0, 256, (2, *SIZE, 3), dtype="uint8")
Y = {
    "boxes": random_boxes(np.random.default_rng(0), 2, 6, extent=53.0) * np.float32([1.5, 1] * 2),
    "labels": np.int32([[0, 2, 1, 1, 0, -1], [1, -1, 2, 0, -1, -1]]),
}
Y["boxes"][0, 1] = Y["boxes"][0, 0] + 0.1  # a collision
DESIGNS = {YoloV1: designs.v1_light, YoloV2: designs.v2_light, YoloV3: designs.v3_light}


def light(detector, class_names=("a", "b", "c"), size=SIZE, **options):
    keras.utils.set_random_seed(0)
    net = Sections()
    taps = {stride: net.conv(16, 3, 2) for stride in (2, 4, 8, 16, 32)}
    sections = DESIGNS.get(detector, designs.v9000_light)((net, taps), len(class_names), max(size))
    options = {"precision": "float32", "augmentation": [], **options}
    return detector(list(class_names), sections, image_size=size, **options)


def paper_sections(name, classes):
    preset = MODELS[name]["paper"]
    return preset.design(BACKBONES[preset.backbone](), classes, preset.image_size)


def stored_floats(sections, side):
    return sum(math.prod(array.shape) for array in layout(sections, (side, side)))


@pytest.mark.parametrize(
    ("name", "classes", "convolutions", "floats", "output"),
    [
        ("yolov1", 20, 24, 271_703_550, (7 * 7 * 30,)),
        ("yolov2", 20, 23, 50_676_061, (13, 13, 125)),
        ("yolov2", 80, 23, 50_983_561, (13, 13, 425)),
        ("yolo9000", 9418, 19, 48_807_501, (17, 17, 28269)),
        ("yolov3", 80, 75, 62_001_757, (52, 52, 255)),
        ("yolov3-spp", 80, 76, 63_052_381, (52, 52, 255)),
        ("yolov3-tiny", 80, 13, 8_858_734, (26, 26, 255)),
    ],
)
@pytest.mark.one_backend
def test_published_sizes(name, classes, convolutions, floats, output):
    sections, side = paper_sections(name, classes), MODELS[name]["paper"].image_size
    assert sum(section["type"] == "convolutional" for section in sections) == convolutions
    assert stored_floats(sections, side) == floats
    assert list(trace_shapes(sections, (side, side)))[-1][1] == output


@pytest.mark.slow
@pytest.mark.one_backend
def test_v3_as_built_and_written(tmp_path):
    model = kdet.build("yolov3", [str(n) for n in range(80)], weights=None)
    assert model.network.count_params() == 62_001_757
    assert sum(math.prod(weight.shape) for weight in model.trainable_weights) == 61_949_149
    assert model.candidates(np.zeros((1, 416, 416, 3), "float32"))[0].shape[1] == 10_647
    assert model.multi_scale == list(range(320, 609, 32))
    weights = kdet.export(model, tmp_path, "darknet") / "model.weights"
    assert weights.stat().st_size == 248_007_048
    weights.unlink()
    assert 20 + 4 * stored_floats(BACKBONES["darknet53"]()[0], 416) == 162_482_580


@pytest.mark.one_backend
def test_v1_gives_the_papers_grid():
    model = light(YoloV1, [str(n) for n in range(20)], (224, 224))
    assert model.grid(np.zeros((1, 224, 224, 3), "float32")).shape == (1, 7, 7, 30)


def bce(target, logit):
    return np.sum(np.logaddexp(0, logit) - target * logit)


def corners(centre, size):
    return np.concatenate([centre - size / 2, centre + size / 2])


def anchored_loss_by_loops(model, maps, boxes, labels):
    """One image's terms, as Darknet's [region] and [yolo] layers go about it."""
    v3, canvas, terms = isinstance(model, YoloV3), np.array(SIZE[::-1]), Counter()
    kinds = []  # raw values by row and column, anchor, stride
    for head, raw in zip(model.heads().values(), maps, strict=True):
        stride, anchors = SIZE[0] / len(raw), np.reshape(head["anchors"], (-1, 2))
        for n, anchor in enumerate(anchors[head["mask"]] if v3 else anchors * stride):
            kinds.append((raw[..., 8 * n : 8 * n + 8].astype(float), anchor, stride))
    owners = {}
    for rank in reversed(range(model.anchors_per_object)):
        for box, label in zip(boxes, labels, strict=True):
            size = box[2:] - box[:2]
            fits = np.array([iou(corners(0, size), corners(0, anchor)) for _, anchor, _ in kinds])
            kind = np.argsort(-fits, kind="stable")[rank]
            if rank == 0 or fits[kind] >= 0.213:
                place = (kind, *((box[:2] + size / 2) // kinds[kind][2]).astype(int))
                owners[place] = (box, [*owners.get(place, (0, []))[1], label])
    for kind, (raw, anchor, stride) in enumerate(kinds):
        for y, x in np.ndindex(raw.shape[:2]):
            t = raw[y, x]
            guess = corners((expit(t[:2]) + np.array([x, y])) * stride, anchor * np.exp(t[2:4]))
            if (kind, x, y) not in owners:
                if max(iou(guess, box) for box in boxes) <= 0.1:
                    terms["object_loss"] += bce(0, t[4]) if v3 else expit(t[4]) ** 2 / 2
                else:
                    terms["excused"] += 1
                continue
            box, classes = owners[kind, x, y]
            size = box[2:] - box[:2]
            offset = (box[:2] + size / 2) / stride - (x, y)
            centre = bce(offset, t[:2]) if v3 else np.sum((offset - expit(t[:2])) ** 2) / 2
            shape = np.sum((np.log(size / anchor) - t[2:4]) ** 2) / 2
            terms["box_loss"] += (2 - np.prod(size / canvas)) * (centre + shape)
            target = 1 if v3 and not model.iou_targets else iou(guess, box)
            terms["object_loss"] += bce(target, t[4]) if v3 else 2.5 * (expit(t[4]) - target) ** 2
            on = np.isin(range(3), classes)
            terms["class_loss"] += bce(on, t[5:]) if v3 else -log_softmax(t[5:])[classes[-1]]
    return terms


def v1_loss_by_loops(model, maps, boxes, labels):
    classes, confidence, codes = np.split(maps[0].astype(float), [27, 45])
    classes, confidence, codes = (
        classes.reshape(9, 3),
        confidence.reshape(9, 2),
        codes.reshape(9, 2, 4),
    )
    terms, taken = Counter(object_loss=0.5 * np.sum(confidence**2)), set()
    for box, label in zip(boxes / np.tile(SIZE[::-1], 2), labels, strict=True):
        centre = (box[:2] + box[2:]) / 2 * 3
        if (cell := int(centre[1]) * 3 + int(centre[0])) in taken:
            continue
        taken.add(cell)
        overlaps = [iou(corners((c[:2] + centre // 1) / 3, c[2:] ** 2), box) for c in codes[cell]]
        errors = np.sum((codes[cell] - [*centre % 1, *np.sqrt(box[2:] - box[:2])]) ** 2, axis=1)
        best = np.argmax(overlaps) if max(overlaps) > 0 else np.argmin(errors)
        terms["box_loss"] += 5 * errors[best]
        terms["object_loss"] += (confidence[cell, best] - overlaps[best]) ** 2
        terms["object_loss"] -= 0.5 * confidence[cell, best] ** 2
        terms["class_loss"] += np.sum((classes[cell] - np.eye(3)[label]) ** 2)
    return terms


@pytest.mark.parametrize(
    ("detector", "options"),
    [*((kind, {}) for kind in DESIGNS), (YoloV3, {"anchors_per_object": 4, "iou_targets": True})],
)
def test_losses_match_plain_loops(detector, options):
    model, y = light(detector, **options), Y
    # A lower threshold, so that the ignore rule applies to some of these random guesses.
    model.sections = [{**s, "thresh": 0.1, "ignore_thresh": 0.1} for s in model.sections]
    maps = as_numpy(model.raw_outputs(X.astype("float32"), training=False))
    by_loops = v1_loss_by_loops if detector is YoloV1 else anchored_loss_by_loops
    expected = Counter()
    for n, real in enumerate(y["labels"] >= 0):
        expected += by_loops(model, [m[n] for m in maps], y["boxes"][n, real], y["labels"][n, real])
    assert expected["excused"] or detector is YoloV1
    for name, value in model.loss_terms(Batch.from_xy(X, y), training=False).items():
        assert float(value) == pytest.approx(expected[name] / 2, rel=1e-4)


@pytest.mark.parametrize("detector", DESIGNS)
def test_nothing_in_a_crowd_is_background(detector):
    y = {
        "boxes": np.float32([[[-500, -500, 600, 600]]] * 2),
        "labels": np.zeros((2, 1)),
        "crowd": np.ones((2, 1)),
    }
    terms = light(detector).loss_terms(Batch.from_xy(X, y), training=False)
    assert as_numpy(terms) == {"class_loss": 0, "box_loss": 0, "object_loss": 0}


@pytest.mark.slow
@pytest.mark.parametrize("box_loss", ["ciou", "smooth_l1"])
@pytest.mark.parametrize("detector", DESIGNS)
@pytest.mark.one_backend
def test_other_box_losses_train(detector, box_loss):
    model = light(detector, box_loss=box_loss)
    model.initialize_heads()
    model.compile(keras.optimizers.Adam(1e-3))
    history = []
    for _ in range(30):
        model.reset_metrics()
        history.append(model.train_on_batch(X, Y, return_dict=True)["box_loss"])
    assert history[-1] < 0.7 * history[0]


@pytest.mark.slow
def test_multi_scale_compiles_each_size_once_and_changes_every_ten_batches(monkeypatch):
    model = light(YoloV2, multi_scale=[64, 96, 128])
    traced, stepped, loss_terms = [], [], YoloV2.loss_terms

    def spy(self, batch, training):
        traced.append(tuple(batch.images.shape[1:3]))
        return loss_terms(self, batch, training)

    monkeypatch.setattr(YoloV2, "loss_terms", spy)
    note = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: stepped.append(model.train_function.size)
    )
    model.compile(keras.optimizers.SGD(1e-4))
    model.fit(X, Y, epochs=150, verbose=0, callbacks=[note])
    assert sorted(traced) == [(32, 64), (64, 96), (96, 128)]
    assert all(len(set(stepped[start : start + 10])) == 1 for start in range(0, 150, 10))
    assert float(model.images_seen.numpy()) == 300
    with pytest.raises(kdet.InputError, match="no multi-scale"):
        light(YoloV1, multi_scale=[64, 96])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("darknet19", 20_856_776), ("darknet53", 41_645_640)])
@pytest.mark.one_backend
def test_classifiers_take_any_size_and_become_backbones(name, count, tmp_path):
    classifier = kdet.darknet_classifier(name)
    assert classifier.count_params() == count
    for side in (32, 75):
        assert_allclose(as_numpy(classifier(np.ones((1, side, side, 3)))).sum(), 1, rtol=1e-4)
    classifier.save(tmp_path / "classifier.keras")
    model = kdet.build("yolov3", ["a"], "small", weights=tmp_path / "classifier.keras")
    last = [layer for layer in classifier.layers if layer.name.startswith("convolutional")][-1]
    assert_array_equal(model.network.get_layer(last.name).kernel.numpy(), last.kernel.numpy())


@pytest.mark.one_backend
def test_resnet_in_sections_gives_the_same_features():
    require_imagenet("resnet18")
    model, resnet = kdet.build("yolov3", ["a"], "small"), kdet.build_backbone("resnet18")
    image = np.random.default_rng(0).uniform(0, 255, (1, 320, 320, 3)).astype("float32")
    ours, theirs = (
        as_numpy(keras.Model(net.inputs[0], net.get_layer("layer2-1-conv2").output)(image))
        for net in (model.network, resnet)
    )
    assert_allclose(ours[:, 8:-8, 8:-8], theirs[:, 8:-8, 8:-8], atol=1e-3)  # the border differs
    assert not model.network.get_layer("conv1").trainable


def random_tree(rng, count):
    return sorted(int(rng.integers(-1, max(n - 1, 0))) for n in range(count))


@pytest.mark.parametrize("seed", range(5))
def test_tree_probabilities_and_descent_match_a_walk(seed):
    rng = np.random.default_rng(seed)
    parents, logits = random_tree(rng, 40), rng.normal(0, 3, (20, 40)).astype("float32")
    expected, ends = np.zeros((20, 41)), []
    for parent in sorted(set(parents)):
        children = np.flatnonzero(np.equal(parents, parent))
        expected[:, children] = log_softmax(logits[:, children], axis=1) + expected[:, [parent]]
    for row in expected:
        node = -1
        while node in parents:
            child = max(np.flatnonzero(np.equal(parents, node)), key=lambda n, row=row: row[n])
            if node >= 0 and row[child] <= np.log(0.5):
                break
            node = child
        ends.append(node)
    tensor = keras.ops.convert_to_tensor(logits)
    assert_allclose(log_probabilities(tensor, parents), expected[:, :-1], atol=1e-4)
    assert_array_equal(descend(tensor, parents, 0.5), ends)


def test_the_tree_loss_trains_only_the_groups_on_the_path():
    loss = HierarchicalLoss([-1, -1, 0, 0, 1, 1, 2, 2])
    label, logits = np.eye(8, dtype="float32")[[2]], np.zeros((1, 8), "float32")
    assert float(loss(label, logits)) == pytest.approx(2 * np.log(2))
    expected = [[-0.5, 0.5, -0.5, 0.5, 0, 0, 0, 0]]
    assert_allclose(gradient(lambda x: loss(label, x), logits), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.one_backend
def test_a_class_with_only_image_labels_is_detected_through_the_tree():
    """Boxes say only "block". Only labels of whole images tell red ones from green ones."""
    rng = np.random.default_rng(0)

    def pictures(count):
        x = rng.integers(0, 40, (count, 64, 64, 3), dtype="uint8")
        corner, colours = rng.integers(2, 34, (count, 2)), rng.integers(0, 2, count)
        for image, (left, top), colour in zip(x, corner, colours, strict=True):
            image[top : top + 28, left : left + 28, colour] = 255
        return x, np.float32([np.hstack([corner, corner + 28])]).swapaxes(0, 1), colours + 2

    x, boxes, colours = pictures(512)
    boxed = np.arange(512) % 2 == 0
    y = {
        "boxes": boxes * boxed[:, None, None],
        "labels": np.where(boxed, 0, -1)[:, None],
        "image_label": np.where(boxed, -1, colours),
    }
    model = light(Yolo9000, ["block", "other", "red", "green"], (64, 64), parents=[-1, -1, 0, 0])
    model.initialize_heads()
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, 480)))
    model.fit(x, y, batch_size=16, epochs=15, verbose=0)

    x, boxes, colours = pictures(32)
    found = model.predict_on_batch(x)
    placed = [iou(a, b) > 0.5 for a, b in zip(found["boxes"][:, 0], boxes[:, 0], strict=True)]
    assert np.mean((found["labels"][:, 0] == colours) & placed) >= 0.9
