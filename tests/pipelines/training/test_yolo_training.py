import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kdet
from kdet.anchor_fit import cluster, coverage
from kdet.evaluation.class_tree import lifted
from kdet.evaluation.names import pair_names
from kdet.evaluation.types import Detections
from kdet.weights.wordtree import read_tree
from tests.helpers.commands import refusal, run
from tests.helpers.datasets import scenes, write, write_image, write_yolo
from tests.helpers.support import backbone_file, iou, tiny_backbone

TREE = "animal -1\nplant -1\ncat 0\ndog 0\nélan 0\nterrier 3\npoodle 3\n"


def poles(root):
    """Thin boxes, which no default anchor fits."""
    objects = [(0, [x, 2, x + 2, 40 + x / 3]) for x in range(2, 60, 2)]
    return write_yolo(
        root, {s: {f"{s}{n}": (64, 64, objects) for n in range(4)} for s in ("train", "val")}
    )


@pytest.mark.parametrize("seed", range(5))
def test_k_means_recovers_planted_shapes(seed):
    rng = np.random.default_rng(seed)
    # Euclidean distance would merge the two small ones and split the large one.
    planted = np.array([[4, 8], [12, 5], [300, 200]])
    sizes = np.repeat(planted, 200, axis=0) * rng.uniform(0.85, 1.15, (600, 2))
    anchors = cluster(sizes, 3)
    assert_allclose(anchors, planted, rtol=0.03)
    best = [max(iou(np.r_[0, 0, size], np.r_[0, 0, a]) for a in anchors) for size in sizes]
    assert coverage(sizes, anchors) == pytest.approx((np.mean(best), 1))


def test_the_anchors_command(tmp_path):
    objects = [(0, [0, 0, 10, 20]), (1, [0, 0, 50, 30])]
    root = write_yolo(tmp_path, {s: {s: (50, 100, objects)} for s in ("train", "val")})
    found = json.loads(run("anchors", root, "-k", 2, "--image-size", 200, "--json"))
    assert found == {"anchors": [[20, 40], [100, 60]], "mean_iou": pytest.approx(1), "recall": 1}
    # One anchor is the mean, 30 x 25, with IoUs of 200 / 750 and 750 / 1500.
    assert "mean IoU: 0.383" in run("anchors", root, "-k", 1)
    assert "9 anchors need" in refusal("anchors", root)


@pytest.mark.parametrize("name", ["retinanet", "yolov2", "yolov3-tiny"])
def test_poor_anchors_are_fitted_and_saved(name, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    data = kdet.load_dataset(poles(tmp_path))
    preset = "paper" if name == "retinanet" else "small"  # whose ATSS needs no fitting
    model = kdet.build(name, data.class_names, preset, tiny_backbone(), None, 128)
    assert kdet.check_anchors(model, data, fit=False).recall < 0.1
    assert "Fitted" not in caplog.text
    assert kdet.check_anchors(model, data).recall == 1
    assert "Fitted the anchors" in caplog.text
    assert_array_equal(
        type(model).from_config(model.get_config()).anchor_sizes(), model.anchor_sizes()
    )


@pytest.mark.slow
def test_joint_training_by_the_command(tmp_path):
    data = write_yolo(tmp_path / "data", scenes())
    write(tmp_path / "a.tree", TREE)
    for n in range(20):
        write_image(tmp_path / f"labelled/{('terrier', 'plant')[n % 2]}/{n}.jpg", 40, 50)
    options = ["--preset", "small", "--image-size", 64, "--data", data]
    options += ["--weights", backbone_file(tmp_path)]
    options += ["--tree", tmp_path / "a.tree", "--image-labels", tmp_path / "labelled"]
    assert "only for yolo9000" in refusal("train", "--model", "yolov2", *options)
    run("train", "--model", "yolo9000", *options, "--epochs", 1, "--out", tmp_path / "run")
    model = kdet.load_model(tmp_path / "run")
    assert (model.class_names, model.parents) == read_tree(tmp_path / "a.tree")

    [(_, y)] = kdet.batches(data, "train", model, 28, image_labels=tmp_path / "labelled")
    labels, counts = np.unique(y["image_label"], return_counts=True)
    assert (labels.tolist(), counts.tolist()) == ([-1, 1, 5], [8, 10, 10])  # 4 with boxes, twice
    assert set(np.unique(y["labels"])) == {-1, 2, 3, 4}


@pytest.mark.slow
def test_multi_scale_and_mosaic_on_retinanet(tmp_path):
    data = write_yolo(tmp_path / "data", scenes())
    settings = {"preset": "small", "image_size": 64, "epochs": 1, "batch_size": 4}
    settings["weights"] = backbone_file(tmp_path)
    done = kdet.train(
        "retinanet", data, tmp_path / "run", mosaic=1, multi_scale=[64, 96], **settings
    )
    assert isinstance(done.model.augmentation[-1], kdet.augment.Mosaic)
    shapes = [kdet.batches(data, s, done.model).element_spec[0].shape[1] for s in ("train", "val")]
    assert shapes == [96, 64]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a -1\nb 1", "line 2: the parent"),
        ("a -1\nb 0\nc -1", "line 3: c is apart"),
        ("a", "line 1"),
    ],
)
def test_bad_trees_are_refused(text, message, tmp_path):
    write(tmp_path / "a.tree", text)
    with pytest.raises(kdet.InputError, match=rf"a\.tree, {message}"):
        read_tree(tmp_path / "a.tree")


def test_a_descendant_counts_as_the_class_that_the_truth_uses():
    found = Detections(np.tile([0, 0, 9, 9], (5, 1)), np.ones(5), np.array([5, 6, 0, 1, 3]))
    truth = SimpleNamespace(labels=np.array([3, 6]))
    [counted] = lifted([found], [truth], [-1, -1, 0, 0, 0, 3, 3], 0.45)
    assert counted.labels.tolist() == [3, 6, 0, 1]  # the last is now the first one's duplicate


def test_renaming_a_trees_nodes_keeps_their_weights():
    options = {"preset": "small", "image_size": 64, "parents": [-1, 0, 0]}
    source = kdet.build("yolo9000", ["n1", "n2", "n3"], weights=None, **options)
    model = kdet.build("yolo9000", ["n1", "cat", "dog"], weights=source, **options)
    for old, new in zip(source.network.get_weights(), model.network.get_weights(), strict=True):
        assert_array_equal(old, new)
    assert (source.prior_images, model.prior_images) == (12_800, 0)


def test_retinanet_keeps_its_loss_and_matching_classes_when_fine_tuned():
    source = kdet.build("retinanet", ["a", "b"], "small", weights=None, image_size=64)
    model = kdet.build("retinanet", ["b", "c", "d"], weights=source)
    assert isinstance(model.objective.box_loss, kdet.losses.GIoULoss)
    x = np.random.default_rng(0).uniform(0, 255, (1, 64, 64, 3))
    old, new = (np.asarray(m.network(x)["class_logits"]) for m in (source, model))
    assert_allclose(new[..., 0], old[..., 1], atol=1e-4)


def test_both_spellings_pair_unless_both_are_classes():
    assert pair_names(["couch", "tvmonitor", "fox"], ["tv", "sofa"]) == [1, 0, -1]
    assert pair_names(["couch", "sofa"], ["sofa"]) == [-1, 0]
