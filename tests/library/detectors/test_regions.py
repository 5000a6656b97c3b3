import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kdet
from kdet.augment import FlipScaleCrop, Mosaic
from kdet.detectors.regions.layers import WarpedCrops
from kdet.networks.backbones.alexnet import LocalResponseNorm
from kdet.networks.backbones.imagenet import IMAGENET_MEAN
from kdet.ops.replicas import global_share
from kdet.ops.types import Batch
from tests.helpers.support import as_numpy, iou, random_boxes, reference, tiny_backbone

VOC = [str(n) for n in range(20)]


def parameters(model):
    return sum(int(np.prod(weight.shape)) for weight in model.weights)


def tiny(name, **options):
    keras.utils.set_random_seed(0)
    return kdet.build(name, ["a", "b"], "small", tiny_backbone(), image_size=(64, 96), **options)


@pytest.mark.slow
@pytest.mark.one_backend
def test_fast_and_faster_rcnn_have_the_published_size_and_anchors():
    assert parameters(kdet.build("fast-rcnn", VOC, weights=None).network) == 134_690_729
    model = kdet.build("faster-rcnn", VOC, weights=None, image_size=(600, 1000))
    assert parameters(model.get_backbone()) == 14_714_688
    assert parameters(model.network.get_layer("rpn")) == 2_387_510
    assert parameters(model.network) == 137_078_239
    assert model.get_backbone()(keras.Input((600, 1000, 3)))["C4"].shape[1:] == (38, 63, 512)
    (anchors,) = model.anchors((600, 1000))
    assert len(anchors) == 21_546
    assert_array_equal(anchors[0] - [0, 0, 1, 1], [-84, -40, 99, 55])  # inclusive pixels


@pytest.mark.one_backend
def test_the_pyramid_has_the_published_size_and_anchors():
    model = kdet.build("faster-rcnn-fpn", VOC, weights=None)
    assert (
        parameters(model.network.get_layer("trunk")) - parameters(model.get_backbone()) == 3_344_384
    )
    assert sum(map(len, model.anchors((512, 512)))) == 65_472


@pytest.mark.one_backend
def test_alexnet_has_the_published_layers():
    model = kdet.build("rcnn", VOC, weights=None)
    assert model.get_backbone()(keras.Input((227, 227, 3)))["C5"].shape[1:] == (6, 6, 256)
    body = parameters(model.get_backbone()) + parameters(model.network.get_layer("head"))
    assert body + 4097 * 1000 == 60_965_224  # with Caffe's ImageNet classifier
    assert model.network.get_layer("svm").kernel.shape == (4096, 20)


def loss_values(model, batch):
    return {name: float(global_share(x)) for name, x in model.loss_terms(batch, False).items()}


def test_local_response_norm_matches_torch():
    torch = reference("torch")
    x = np.random.default_rng(0).normal(0, 100, (2, 3, 4, 9)).astype("float32")
    expected = torch.nn.functional.local_response_norm(torch.tensor(x).permute(0, 3, 1, 2), 5)
    assert_allclose(LocalResponseNorm()(x), expected.permute(0, 2, 3, 1), rtol=1e-5)


def test_a_crop_has_16_px_of_context_and_the_mean_outside():
    image = np.random.default_rng(0).uniform(0, 255, (1, 240, 260, 3)).astype("float32")
    boxes = np.float32([[[26, 20, 221, 215], [0, 0, 195, 195]]])
    inner, corner = as_numpy(WarpedCrops(227)(image, boxes))
    assert_allclose(inner, image[0, 4:231, 10:237], atol=0.02)
    assert_allclose(corner[16:, 16:], image[0, :211, :211], atol=0.02)
    assert_allclose(corner[:14], np.broadcast_to(IMAGENET_MEAN, (14, 227, 3)), rtol=1e-6)


@pytest.mark.parametrize("mosaic", [[], [Mosaic(1.0, seed=0)]])
def test_augmentation_moves_proposals_with_the_objects(mosaic):
    model = tiny("fast-rcnn", augmentation=[FlipScaleCrop(seed=0), *mosaic])
    boxes = random_boxes(np.random.default_rng(0), 4, 5, extent=64.0)
    x = {"images": np.zeros((4, 64, 96, 3)), "proposals": np.pad(boxes, [(0, 0), (0, 3), (0, 0)])}
    moved = model.augmented(Batch.from_xy(x, {"boxes": boxes, "labels": np.ones((4, 5), int)}))
    moved = as_numpy(moved)
    assert set(moved.labels.ravel()) <= {1, -1}
    for image in range(4):
        objects = moved.boxes[image, (moved.labels[image] >= 0) & ~moved.ignore[image]]
        proposals = moved.proposals[image, moved.proposals[image].any(axis=1)]
        assert len(objects)
        assert sorted(objects.tolist()) == sorted(proposals.tolist())
        assert not np.isin(objects, boxes).all()


def test_fast_rcnn_samples_a_quarter_foreground_and_background_from_iou_a_tenth():
    model, rng = tiny("fast-rcnn"), np.random.default_rng(0)
    box = np.float32([15, 15, 45, 45])
    proposals = np.concatenate(
        [random_boxes(rng, 600, extent=50.0), box + rng.normal(0, 1, (40, 4))]
    )
    batch = Batch.from_xy(
        np.zeros((1, 64, 96, 3)), {"boxes": box[None, None], "labels": np.int32([[1]])}
    )
    regions, labels, truth = as_numpy(model.sampled_regions(batch, np.float32([proposals]), True))
    overlap = np.array([iou(region, box) for region in regions[0]])
    assert labels[0].tolist() == [1] * 16 + [-1] * 48
    assert overlap[:16].min() >= 0.5 > overlap[16:].max() > overlap[16:].min() >= 0.1
    assert_array_equal(truth[0, :16], [box] * 16)


def test_the_head_loss_matches_torchvision():
    torch, rng = reference("torch"), np.random.default_rng(0)
    loss = reference("torchvision.models.detection.roi_heads").fastrcnn_loss
    coder = reference("torchvision.models.detection._utils").BoxCoder((10.0, 10.0, 5.0, 5.0))
    model = tiny("fast-rcnn", box_loss=kdet.losses.SmoothL1Loss(1 / 9))
    layer = model.network.get_layer("box_deltas")
    layer.bias.assign(rng.normal(size=12))  # so that the wrong class's deltas would show
    y = {"boxes": random_boxes(rng, 2, 3, extent=50.0), "labels": np.int32([[0, 1, 1], [1, 0, -1]])}
    x = {
        "images": rng.uniform(0, 255, (2, 64, 96, 3)),
        "proposals": random_boxes(rng, 2, 300, extent=50.0),
    }
    batch = Batch.from_xy(x, y)
    regions, labels, truth = as_numpy(model.sampled_regions(batch, batch.proposals, False))
    raw = as_numpy(model.network({"images": as_numpy(batch.images), "proposals": regions}))
    targets = coder.encode_single(*(torch.tensor(b.reshape(-1, 4)) for b in (truth, regions)))
    logits, deltas = (torch.tensor(raw[key]) for key in ("class_logits", "box_deltas"))
    expected = loss(logits, deltas, [torch.tensor(labels.ravel() + 1).long()], [targets])
    terms = loss_values(model, batch)
    assert_allclose([terms["class_loss"], terms["box_loss"]], expected, rtol=1e-5)


def test_the_rpn_loss_matches_torchvision_when_every_anchor_is_sampled():
    torch, rng = reference("torch"), np.random.default_rng(0)
    rpn = reference("torchvision.models.detection.rpn").RegionProposalNetwork(
        None, None, 0.7, 0.3, 256, 0.5, {}, {}, 0.7
    )
    model = tiny("faster-rcnn", border_anchors=True)
    y = {"boxes": random_boxes(rng, 2, 3, extent=50.0), "labels": np.ones((2, 3), int)}
    batch = Batch.from_xy(rng.uniform(0, 255, (2, 64, 96, 3)), y)
    raw = as_numpy(model.part("rpn", model.maps(batch.images, False)))
    anchors = [torch.tensor(model.anchors((64, 96))[0])] * 2
    assert len(anchors[0]) < 256
    labels, truth = rpn.assign_targets_to_anchors(
        anchors, [{"boxes": b} for b in torch.tensor(y["boxes"])]
    )
    odds, deltas = np.diff(raw["object_logits"][0]), raw["proposal_deltas"][0].reshape(-1, 4)
    expected = rpn.compute_loss(
        torch.tensor(odds), torch.tensor(deltas), labels, rpn.box_coder.encode(truth, anchors)
    )
    terms = loss_values(model, batch)
    assert_allclose([terms["object_loss"], terms["proposal_loss"]], expected, rtol=1e-5)


@pytest.mark.slow
def test_anchors_across_the_border_learn_nothing():
    model = tiny("faster-rcnn", anchor_shapes=[(16, 16), (200, 200)], augmentation=[])
    model.compile(keras.optimizers.SGD(1.0))
    y = {"boxes": np.float32([[[0, 0, 96, 64]]]), "labels": np.int32([[0]])}
    model.train_on_batch(np.full((1, 64, 96, 3), 99, "uint8"), y)
    bias = model.network.get_layer("rpn").get_layer("object_logits").bias.numpy()
    assert (bias != 0).tolist() == [True, True, False, False]


@pytest.mark.parametrize("name", ["rcnn", "fast-rcnn"])
def test_chunks_and_padding_do_not_change_the_candidates(name, monkeypatch):
    model, rng = tiny(name), np.random.default_rng(0)
    proposals = np.pad(random_boxes(rng, 2, 9, extent=50.0), [(0, 0), (0, 2), (0, 0)])
    x = {"images": np.float32(rng.uniform(0, 255, (2, 64, 96, 3))), "proposals": proposals}
    expected = as_numpy(model.candidates({**x, "proposals": proposals[:, :9]}))
    monkeypatch.setattr(type(model), "regions_at_once", 4)
    boxes, scores = as_numpy(model.candidates(x))
    assert_allclose(boxes[:, :9], expected[0], atol=1e-4)
    assert_allclose(scores[:, :9], expected[1], atol=1e-6)
    assert not scores[:, 9:].any()


@pytest.mark.slow
@pytest.mark.one_backend
def test_training_an_rcnn_again_retires_its_fitted_heads():
    model = tiny("rcnn")
    flag = model.network.get_layer("fitted").is_set
    flag.assign(1.0)
    boxes = np.float32([[[9, 9, 40, 40]]])
    x, y = (
        {"images": np.zeros((1, 64, 96, 3)), "proposals": boxes},
        {"boxes": boxes, "labels": np.int32([[0]])},
    )
    model.compile("sgd")
    model.evaluate(x, y, verbose=0)
    assert flag.numpy() == 1
    model.fit(x, y, verbose=0)
    assert flag.numpy() == 0


def test_other_classes_keep_the_background_and_their_namesakes():
    source = tiny("faster-rcnn")
    target = kdet.build("faster-rcnn", ["new", "b", "a"], weights=source)
    for name, values in (("class_logits", 1), ("box_deltas", 4)):
        old, new = (
            m.network.get_layer(name).kernel.numpy().reshape(256, -1, values)
            for m in (source, target)
        )
        assert_array_equal(new[:, [0, 3, 2]], old)


def test_images_without_proposals_are_refused():
    with pytest.raises(kdet.InputError, match=r"fast-rcnn needs .*kdet\.propose"):
        tiny("fast-rcnn").predict_on_batch(np.zeros((1, 64, 96, 3), "uint8"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fast-rcnn", "faster-rcnn"])
@pytest.mark.one_backend
def test_batches_may_differ_in_their_number_of_boxes(name):
    model, rng = tiny(name), np.random.default_rng(0)
    model.compile("sgd")
    for count in (1, 2):
        x = np.zeros((1, 64, 96, 3), "uint8")
        x = {"images": x, "proposals": random_boxes(rng, 1, 9 + count)} if model.search_size else x
        y = {"boxes": random_boxes(rng, 1, count, extent=50.0), "labels": np.zeros((1, count), int)}
        assert 0 < model.train_on_batch(x, y, return_dict=True)["loss"] < 99


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rcnn", "faster-rcnn", "ssd300"])
@pytest.mark.one_backend
def test_the_papers_layers_take_a_step_in_mixed_precision(name):
    """Local response norm, dropout, the L2 norm and the dilated convolution."""
    light = {"width": 0.1} if name == "ssd300" else {"head_width": 16, "regions_per_image": 4}
    model = kdet.build(
        name,
        ["a"],
        weights=None,
        image_size=32,
        precision="mixed_bfloat16",
        augmentation=[],
        **light,
    )
    model.compile(keras.optimizers.SGD(0.01))
    boxes = np.float32([[[2, 2, 28, 28]]])
    x = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), "uint8")
    x = {"images": x, "proposals": boxes / 3} if model.search_size else x
    stem = model.trainable_weights[0]
    before = stem.numpy()
    model.train_on_batch(x, {"boxes": boxes, "labels": np.int32([[0]])})
    assert 0 < np.abs(stem.numpy() - before).max() < np.inf
