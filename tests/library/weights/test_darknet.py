import filecmp
import json
import math
import re

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import kdet
from kdet.anchor_fit import HasAnchors
from kdet.detectors.catalog import MODELS
from kdet.networks.darknet.backbones import BACKBONES
from kdet.weights.darknet_binary import layout
from kdet.weights.darknet_cfg import read_cfg
from kdet.weights.wordtree import read_tree, renamed_by_map
from tests.helpers.commands import refusal, run
from tests.helpers.darknet_files import CONV, NET, SMALL, random_files
from tests.helpers.darknet_reference import official, run_darknet
from tests.helpers.datasets import CLASS_NAMES, scenes, write, write_yolo
from tests.helpers.support import as_numpy, iou, python, reference_installed
from tests.helpers.timm_reference import random_timm

pytestmark = pytest.mark.one_backend

OPENCV_SCRIPT = """
import sys, cv2, numpy as np
net = cv2.dnn.readNetFromDarknet(sys.argv[1], sys.argv[2])
net.setInput(cv2.dnn.blobFromImage(np.load("image.npy"), 1 / 255))
np.save("found.npy", np.concatenate(net.forward(net.getUnconnectedOutLayersNames())))
"""


def noise(size):
    return np.random.default_rng(0).integers(0, 256, (*size, 3), dtype="uint8")


def assert_close(ours, theirs):
    assert theirs.std(axis=0).max() > 1e-3 * np.abs(theirs).max()
    assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4 * np.abs(theirs).max())


def assert_matches_darknet(model, cfg, weights):
    image = noise(model.image_size)
    boxes, scores = (part[0] for part in as_numpy(model.candidates(image[None].astype("float32"))))
    their_boxes, objectness, their_scores = run_darknet(cfg, weights, image, len(model.class_names))
    if model.head()["type"] == "region":  # Darknet lists these anchor by anchor
        order = np.arange(len(boxes)).reshape(-1, model.head()["num"]).T.ravel()
        boxes, scores = boxes[order], scores[order]
    assert_close(boxes, their_boxes)
    if model.parents:
        assert_close(scores.max(axis=1), objectness)
    else:
        assert_close(scores, their_scores.clip(0, 1) * (objectness > 0)[:, None])


def assert_matches_opencv(model, cfg, weights):
    reference_installed("cv2")
    folder, sides = cfg.parent, np.array(model.image_size[::-1])
    np.save(folder / "image.npy", image := noise(model.image_size))
    # Without this threshold, OpenCV zeroes low scores.
    write(folder / "opencv.cfg", cfg.read_text().replace("[yolo]", "[yolo]\nthresh=0"))
    python("-c", OPENCV_SCRIPT, "opencv.cfg", weights, cwd=folder)
    rows = np.load(folder / "found.npy")
    centre, half = rows[:, :2] * sides, rows[:, 2:4] * sides / 2
    boxes, scores = as_numpy(model.candidates(image[None].astype("float32")))
    assert_close(boxes[0], np.hstack([centre - half, centre + half]))
    assert_close(scores[0], rows[:, 5:])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov1", "yolov2", "yolov3", "yolov3-tiny", "yolov3-spp"])
def test_official_networks_match_darknet(name, tmp_path):
    text = official(f"cfg/{name}.cfg").read_text()
    sizes = {} if name == "yolov1" else {"height": 128, "width": 160}  # Darknet's CPU code is slow
    for key, value in {"batch": 1, "subdivisions": 1, **sizes}.items():
        text = re.sub(rf"(?m)^{key}=.*", f"{key}={value}", text)
    cfg, weights = random_files(tmp_path, text)
    model = kdet.import_darknet(cfg, weights)
    assert_matches_darknet(model, cfg, weights)
    exported = kdet.export(model, tmp_path / "out", "darknet")
    assert read_cfg(exported / "model.cfg") == read_cfg(cfg)
    assert filecmp.cmp(exported / "model.weights", weights, shallow=False)
    for path in (weights, exported / "model.weights"):
        path.unlink()  # they are large


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if "yolo" in name])
def test_exports_give_the_same_boxes_in_darknet(name, tmp_path):
    keras.utils.set_random_seed(0)
    model = kdet.build(name, ["a", "b c"], "small", weights=None, image_size=(64, 96))
    if isinstance(model, HasAnchors):
        model.fit_anchors(np.random.default_rng(0).uniform(9, 50, (99, 2)))
    folder = kdet.export(model, tmp_path, "darknet")
    # On a CPU, Darknet's softmax over a tree writes over the boxes, so it runs without the tree.
    write(folder / "flat.cfg", (folder / "model.cfg").read_text().replace("tree=model.tree", ""))
    assert_matches_darknet(model, folder / "flat.cfg", folder / "model.weights")
    back = kdet.import_darknet(*(folder / f"model.{end}" for end in ("cfg", "weights", "names")))
    resize = {"stretch": "stretch", "letterbox": "centred"}[model.resize]  # as Darknet runs it
    assert (type(back), back.class_names, back.resize) == (type(model), ["a", "b c"], resize)


def test_rarer_layers_match_darknet(tmp_path):
    text = (
        "[net]\nbatch=1\nchannels=3\nwidth=32\nheight=32\n"
        + "[conv]\nfilters=6\nsize=4\nstride=2\npadding=1\nactivation=tanh\n"
        + CONV.format(1, "elu")
        + "groups=2\n[shortcut]\nfrom=0\nactivation=leaky\n[maxpool]\nsize=3\nstride=2\n"
        + "[local]\nfilters=4\nsize=3\nstride=2\npad=1\nactivation=logistic\n[dropout]\n"
        + "[connected]\noutput=20\nbatch_normalize=1\nactivation=relu\n"
        + "[connected]\noutput=52\nactivation=linear\n"
        + "[detection]\nclasses=3\nside=2\nnum=2\nsoftmax=1\ncoords=4\n"
    )
    files = random_files(tmp_path, text, header=(0, 1, 0, 0))  # the older, shorter header
    assert_matches_darknet(kdet.import_darknet(*files), *files)


def test_the_keys_of_yolov4_tiny_match_opencv(tmp_path):
    text = (
        NET
        + "channels=3\n"
        + CONV.format(2, "mish")
        + "[route]\nlayers=-1\ngroups=2\ngroup_id=1\n"
        + CONV.format(1, "swish")
        + CONV.format(2, "leaky")
        + "groups=8\n[convolutional]\nfilters=14\nsize=1\nstride=1\npad=1\nactivation=linear\n"
        + "[yolo]\nclasses=2\nnum=3\nmask=1,2\nanchors=5,5, 9,9, 20,14\nscale_x_y = 1.05\n"
        + "iou_loss=ciou\nnms_kind=greedynms\nbeta_nms=0.6\nresize=1.5\ncls_normalizer=1.0\n"
    )
    files = random_files(tmp_path, text)
    assert_matches_opencv(kdet.import_darknet(*files), *files)


@pytest.mark.slow
def test_an_export_from_timms_darknet53_runs_in_darknet_and_opencv(tmp_path):
    random_timm("darknet53", start := tmp_path / "w.safetensors", calibrated=True)
    keras.utils.set_random_seed(0)
    model = kdet.build("yolov3-spp", ["a", "b"], "small", "darknet53", start, (64, 96))
    for name in model.output_layers().values():  # new heads hardly depend on their input
        kernel = model.network.get_layer(name).kernel
        kernel.assign(np.random.default_rng(0).normal(0, 0.02, kernel.shape))
    # As in pretrained weights, one channel varies so little that batch norm's epsilon matters.
    stem = model.network.get_layer("convolutional0")
    factor = np.float32([1e-3] + [1] * 31)
    for weight, power in ((stem.kernel, 1), (stem.moving_mean, 1), (stem.moving_variance, 2)):
        weight.assign(weight * factor**power)

    folder = kdet.export(model, tmp_path / "out", "darknet")
    files = folder / "model.cfg", folder / "model.weights"
    assert_matches_darknet(model, *files)
    assert_matches_opencv(model, *files)
    image = noise(model.image_size)[None].astype("float32")
    back = kdet.import_darknet(*files)
    for ours, theirs in zip(*(as_numpy(m.candidates(image)) for m in (model, back)), strict=True):
        assert_close(ours[0], theirs[0])


@pytest.mark.parametrize(
    ("name", "file", "classes"),
    [
        ("yolov2", "yolov2-voc", 20),
        ("yolo9000", "yolo9000", 9418),
        ("yolov3", "yolov3", 80),
        ("yolov3-tiny", "yolov3-tiny", 80),
        ("yolov3-spp", "yolov3-spp", 80),
    ],
)
def test_paper_presets_are_the_official_networks(name, file, classes):
    preset = MODELS[name]["paper"]
    ours = preset.design(BACKBONES[preset.backbone](), classes, preset.image_size)
    assert ours == read_cfg(official(f"cfg/{file}.cfg")).sections


def test_the_official_v1_network_has_its_published_size():
    cfg = read_cfg(official("cfg/yolov1.cfg"))
    assert sum(math.prod(array.shape) for array in layout(cfg.sections, cfg.size)) == 197_328_243


def test_the_official_tree_and_map():
    tree = read_tree(official("data/9k.tree"))
    assert (len(tree.names), tree.parents.count(-1), len(set(tree.parents))) == (9418, 4, 1846)
    names = official("data/coco.names").read_text().splitlines()
    renamed = renamed_by_map(tree, official("data/coco9k.map"), names)
    words = official("data/9k.names").read_text().splitlines()
    assert [words[renamed.names.index(name)] for name in ("dog", "zebra")] == ["dog", "zebra"]


def test_resizing_follows_the_cfg_and_the_option(tmp_path):
    cfg, weights = random_files(tmp_path, SMALL)
    assert kdet.import_darknet(cfg, weights).resize == "stretch"
    write(cfg, SMALL.replace("[net]", "[net]\nletter_box=1"))
    assert kdet.import_darknet(cfg, weights).resize == "centred"
    run("import", "darknet", cfg, weights, "--resize", "stretch", "--out", tmp_path / "m.keras")
    assert kdet.load_model(tmp_path / "m.keras").resize == "stretch"
    assert "does not exist yet" in refusal(
        "import", "darknet", cfg, weights, "--out", tmp_path / "m.keras"
    )


@pytest.mark.slow
@pytest.mark.parametrize("size", [(20, 64), (32, 40)])
def test_a_letterboxed_import_gives_darknets_boxes_on_a_picture_of_another_shape(size, tmp_path):
    cfg, weights = random_files(tmp_path, SMALL.replace("[net]", "[net]\nchannels=3"))
    model = kdet.import_darknet(cfg, weights, resize="letterbox")
    model.score_threshold, model.max_detections = 0.0, 20
    Image.fromarray(picture := noise(size)).save(file := tmp_path / "picture.png")
    boxes, _, scores = run_darknet(cfg, weights, picture, 2, letterbox=True)
    boxes = boxes.clip(0, size[::-1] * 2)
    for opened in (model, kdet.export(model, tmp_path / "export")):
        (found,) = kdet.predict(opened, file, score=0.0)
        assert len(found.boxes) == 20
        for box, score, label in zip(found.boxes, found.scores, found.labels, strict=True):
            # Darknet's grey is 127.5, which a byte cannot hold.
            same = (np.abs(boxes - box).max(axis=1) < 0.3) & (abs(scores[:, label] - score) < 0.01)
            assert same.any()


def test_a_centred_model_trains_on_boxes_that_lie_on_their_pixels(tmp_path):
    model = kdet.import_darknet(*random_files(tmp_path, SMALL), resize="letterbox")
    model.class_names = CLASS_NAMES
    images = {split: {split: (20, 64, [(0, [8, 2, 30, 12])])} for split in ("train", "val")}
    ((x, y),) = kdet.batches(write_yolo(tmp_path / "data", images), "val", model)
    assert np.flatnonzero((x[0].numpy() != 128).any(axis=(1, 2))).tolist() == [*range(6, 26)]
    assert_allclose(y["boxes"][0, 0], [8, 8, 30, 18], atol=1e-3)


def test_a_partial_file_loads_as_a_backbone(tmp_path, caplog):
    source = kdet.build("yolov3-tiny", ["a"])
    assert "from scratch" in caplog.text
    weights = kdet.export(source, tmp_path, "darknet") / "model.weights"
    stored = [array for array in layout(source.sections, (416, 416)) if array.section < 15]
    length = 20 + 4 * sum(math.prod(array.shape) for array in stored)
    (tmp_path / "tiny.conv.15").write_bytes(weights.read_bytes()[:length])
    model = kdet.build("yolov3-tiny", ["x", "y"], weights=tmp_path / "tiny.conv.15")
    for index, same in ((0, True), (14, True), (18, False)):
        kernels = (
            m.network.get_layer(f"convolutional{index}").kernel.numpy() for m in (source, model)
        )
        assert np.array_equal(*kernels) == same
    whole = kdet.build("yolov3-tiny", ["x"], weights=weights)
    for index, same in ((21, True), (22, False)):  # a bare file does not say what its head means
        kernels = (
            m.network.get_layer(f"convolutional{index}").kernel.numpy() for m in (source, whole)
        )
        assert np.array_equal(*kernels) == same


@pytest.fixture(scope="module")
def yolo_fastest(real_data, tmp_path_factory):
    folder, out = real_data / "yolo-fastest", tmp_path_factory.mktemp("import") / "model.keras"
    files = [folder / f"yolo-fastest-1.1.{end}" for end in ("cfg", "weights")]
    run("import", "darknet", *files, "--names", folder / "coco.names", "--out", out)
    return out


@pytest.mark.slow
@pytest.mark.xdist_group("yolo-fastest")
def test_a_trained_model_scores_as_in_opencv(yolo_fastest, real_data):
    metrics = json.loads(run("eval", yolo_fastest, "--data", real_data / "coco30", "--json"))
    assert metrics["AP"] == pytest.approx(0.132, abs=0.01)


@pytest.mark.slow
@pytest.mark.xdist_group("yolo-fastest")
def test_a_trained_model_finds_the_dog_bicycle_and_car(yolo_fastest, tmp_path):
    import tensorflow as tf

    [found] = kdet.predict(yolo_fastest, photo := official("data/dog.jpg"))
    places = {
        "dog": [128, 222, 315, 540],
        "bicycle": [120, 130, 570, 435],
        "car": [470, 78, 690, 170],
    }
    for name, place in places.items():
        assert iou(found.boxes[found.class_names.index(name)], np.array(place)) > 0.5
    exported = tf.saved_model.load(kdet.export(yolo_fastest, tmp_path))
    served = exported.signatures["serving_default"](image_bytes=tf.constant([photo.read_bytes()]))
    assert_allclose(served["boxes"][0, : len(found.boxes)], found.boxes, atol=0.01)


@pytest.mark.xdist_group("yolo-fastest")
def test_other_classes_keep_the_rows_that_match(yolo_fastest):
    source = kdet.load_model(yolo_fastest)
    model = kdet.build("yolov3", ["fox", "couch", "dog"], weights=source)
    image = noise((320, 320))[None].astype("float32")
    (old_boxes, old), (boxes, new) = (as_numpy(m.candidates(image)) for m in (source, model))
    assert_allclose(boxes, old_boxes, atol=1e-3)
    kept = [source.class_names.index(name) for name in ("sofa", "dog")]
    assert_allclose(new[..., 1:], old[..., kept], atol=1e-6)


@pytest.mark.slow
def test_an_import_is_fine_tuned_by_the_command(tmp_path):
    source = tmp_path / "m.keras"
    write(tmp_path / "names", "cat\nfox")
    files = random_files(tmp_path, SMALL.replace("filters=14", "filters=14\nbatch_normalize=1"))
    run("import", "darknet", *files, "--names", tmp_path / "names", "--out", source)
    data = write_yolo(tmp_path / "data", scenes(count=40))
    options = ["--weights", source, "--data", data, "--epochs", 2, "--out", tmp_path / "run"]
    assert "use --model yolov3" in refusal("train", "--model", "yolov2", *options)
    run("train", *options)
    before, after = kdet.load_model(source), kdet.load_model(tmp_path / "run")
    assert (after.class_names, after.resize) == (["cat", "dog", "élan"], "stretch")
    assert_array_equal(after.anchor_sizes(), before.anchor_sizes())  # the head is not new
    assert not after.multi_scale
    kernels = [m.network.get_layer("convolutional0").kernel.numpy() for m in (before, after)]
    assert 0 < np.abs(kernels[0] - kernels[1]).max() < 0.02
