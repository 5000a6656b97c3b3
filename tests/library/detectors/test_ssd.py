import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kdet
from kdet.augment import ColorJitter, ZoomOutCrop
from kdet.ops.types import FILL, Batch
from tests.helpers.support import as_numpy, tiny_backbone


def parameters(model):
    return sum(int(np.prod(weight.shape)) for weight in model.network.weights)


@pytest.mark.parametrize(
    ("name", "classes", "boxes", "count"),
    [
        ("ssd300", 20, 8732, 26_285_486),
        ("ssd512", 20, 24_564, 27_188_676),
        ("ssd300", 90, 8732, 35_641_826),
    ],
)
@pytest.mark.one_backend
def test_the_published_sizes(name, classes, boxes, count):
    model = kdet.build(name, [str(n) for n in range(classes)], weights=None)
    assert parameters(model) == count
    assert len(np.concatenate(model.anchor_grids(model.image_size))) == boxes
    assert model.network.output["class_logits"].shape[1:] == (boxes, classes + 1)


@pytest.mark.parametrize(
    ("design", "scales", "sides"),
    [
        (300, "voc", [30, 60, 111, 162, 213, 264, 315]),
        (300, "coco", [21, 45, 99, 153, 207, 261, 315]),
        (300, "formula", [60, 102, 144, 186, 228, 270, 312]),
        (512, "voc", [35.84, 76.8, 153.6, 230.4, 307.2, 384, 460.8, 537.6]),
        (512, "coco", [20.48, 51.2, 133.12, 215.04, 296.96, 378.88, 460.8, 542.72]),
    ],
)
def test_default_boxes_follow_the_tables(design, scales, sides):
    model = kdet.SSD(["a"], tiny_backbone(), design=design, scales=scales)
    assert_allclose(np.multiply(model.anchors.scales, design), sides)
    anchors = np.concatenate(model.anchor_grids(model.image_size))
    for cell, centre, (least, most) in (
        (anchors[:4], 4, sides[:2]),
        (anchors[-4:], design / 2, sides[-2:]),
    ):
        long, short = least * 2**0.5, least / 2**0.5
        expected = [(least, least), ((least * most) ** 0.5,) * 2, (long, short), (short, long)]
        assert_allclose(cell[:, 2:] - cell[:, :2], expected, rtol=1e-5)
        assert_allclose((cell[:, 2:] + cell[:, :2]) / 2, centre, rtol=1e-5)


def test_square_default_boxes_stay_square_on_a_wide_image():
    anchors, *_ = kdet.SSD(["a"], tiny_backbone(), image_size=(200, 450)).anchor_grids((200, 450))
    assert_allclose(anchors[0], [4 - 10.5, 4 - 10.5, 4 + 10.5, 4 + 10.5], atol=1e-4)


def test_small_objects_get_smaller_default_boxes():
    model = kdet.SSD(["a"], tiny_backbone())
    model.fit_anchors(np.full((99, 2), 9.0))
    assert model.anchor_sizes()[0] == pytest.approx(9.0)


@pytest.mark.parametrize("size", [(320, 320), (96, 480), (75, 300)])
def test_the_small_presets_boxes_keep_their_size_in_any_image(size):
    model = kdet.build("ssd300", ["a"], "small", "resnet18", None, size)
    paper = kdet.SSD(["a"], tiny_backbone())
    assert_allclose(model.anchor_sizes(), paper.anchor_sizes())
    grids = model.anchor_grids(size)
    for level, (grid, side) in enumerate(zip(grids, [21, 45, 99, 153, 207, 261], strict=True)):
        assert_allclose(grid[0], 4 * 2**level + np.array([-1, -1, 1, 1]) * side / 2, rtol=1e-5)
    rows = model.network(np.zeros((1, *size, 3)))["box_deltas"].shape[1]
    assert rows == sum(map(len, grids))


def test_a_backbone_that_rounds_down_is_named():
    x = images = keras.Input((None, None, 3))
    maps = {f"C{level}": (x := keras.layers.MaxPooling2D()(x)) for level in range(1, 6)}
    model = kdet.build("ssd300", ["a"], "small", keras.Model(images, maps), None, 75)
    with pytest.raises(kdet.InputError, match="multiples of 32"):
        model.candidates(np.zeros((1, 75, 75, 3), "float32"))


def test_a_given_network_of_one_size_keeps_ssds_augmentation():
    start = kdet.SSD(["a"], tiny_backbone(), width=1 / 64, name="ssd300")
    model = kdet.build("ssd300", ["a"], "small", weights=start)
    assert isinstance(model.augmentation[-1], ZoomOutCrop)


def test_zoom_out_and_crop_keep_boxes_on_their_pixels():
    count, box = 96, [20, 10, 60, 40]
    images = np.zeros((count, 60, 90, 3), "float32")
    images[:, 10:40, 20:60] = 255
    y = {"boxes": np.float32([[box]] * count), "labels": np.zeros((count, 1), int)}
    moved = as_numpy(ZoomOutCrop(seed=0)(Batch.from_xy(images, y)))
    assert (moved.labels == 0).all()  # every crop holds an object's centre
    for image, (found,) in zip(moved.images[..., 0], moved.boxes, strict=True):
        ys, xs = np.nonzero(image > 127)
        assert_allclose(found, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1.01)
    widths = moved.boxes[:, 0, 2] - moved.boxes[:, 0, 0]
    assert 10 <= widths.min() < 16 and widths.max() > 65
    assert 0.3 < (np.abs(moved.images - FILL) < 1e-3).all(axis=-1).any(axis=(1, 2)).mean() < 0.65


def test_a_box_whose_centre_leaves_the_crop_is_dropped():
    columns = np.broadcast_to(np.arange(90, dtype="float32")[:, None] + 0.5, (64, 60, 90, 3))
    y = {
        "boxes": np.float32([[[2, 0, 40, 60], [50, 0, 88, 60]]] * 64),
        "labels": np.int32([[0, 1]] * 64),
    }
    moved = as_numpy(ZoomOutCrop(flip=0, zoom_out=1, seed=0)(Batch.from_xy(columns.copy(), y)))
    left, right = moved.images[:, 30, 0, :1], moved.images[:, 30, -1, :1]
    clear = (np.abs(left - [21, 69]) > 1) & (np.abs(right - [21, 69]) > 1)
    assert_array_equal((moved.labels >= 0)[clear], ((left < [21, 69]) & (right > [21, 69]))[clear])
    assert (moved.labels < 0).any()


def test_each_colour_change_has_its_own_chance():
    y = {"boxes": np.zeros((800, 1, 4)), "labels": np.full((800, 1), -1)}
    images = np.broadcast_to(np.float32([[[90, 60, 30], [20, 120, 60]]]), (800, 1, 2, 3)).copy()
    changed = as_numpy(ColorJitter(probability=0.5, seed=0)(Batch.from_xy(images, y)).images)
    assert (np.abs(changed - images).max(axis=(1, 2, 3)) < 1e-3).mean() == pytest.approx(
        1 / 16, abs=0.025
    )
