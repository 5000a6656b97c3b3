import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kdet.augment import ColorJitter, FlipScaleCrop, Mosaic
from kdet.augment.geometry import warp
from kdet.ops.types import FILL, Batch
from tests.helpers.support import as_numpy, random_boxes, reference


def batch_of(images, boxes=None):
    boxes = np.zeros((len(images), 1, 4)) if boxes is None else np.array(boxes)
    return Batch.from_xy(images, {"boxes": boxes, "labels": np.zeros(boxes.shape[:2])})


def noise(count=2):
    return np.random.default_rng(0).integers(60, 160, (count, 24, 40, 3), dtype="uint8")


def warped(batch, scale, offset):
    pairs = (tuple(keras.ops.array([v], "float32") for v in pair) for pair in (scale, offset))
    return as_numpy(warp(batch, *pairs, min_visible=0.3))


def test_a_flip_alone_is_exact():
    images = noise()
    out = as_numpy(FlipScaleCrop(1.0, (1, 1), 0.0)(batch_of(images, [[[2, 3, 10, 20]]] * 2)))
    assert_allclose(out.images, images[:, :, ::-1], atol=1e-3)
    assert_array_equal(out.boxes, [[[30, 3, 38, 20]]] * 2)


@pytest.mark.parametrize("scale", [0.5, 1.5])
def test_resampling_matches_torch(scale):
    torch = reference("torch")
    images = noise(1)
    planes = torch.tensor(images).float().permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(planes, scale_factor=scale, mode="bilinear")
    visible = resized.permute(0, 2, 3, 1).numpy()[:, :21, :35]
    expected = np.full(images.shape, float(FILL))
    expected[:, 3 : 3 + visible.shape[1], 5 : 5 + visible.shape[2]] = visible
    assert_allclose(warped(batch_of(images), (scale, scale), (5, 3)).images, expected, atol=1e-2)


@pytest.mark.parametrize("seed", range(4))
def test_boxes_follow_their_pixels(seed):
    boxes = np.round(random_boxes(np.random.default_rng(seed), 16, 1, extent=48.0)) + np.array(
        [0, 0, 4, 4]
    )
    images = np.full((16, 64, 96, 3), FILL, "uint8")
    for image, (x1, y1, x2, y2) in zip(images, boxes[:, 0].astype(int), strict=True):
        image[y1:y2, x1:x2] = FILL + 100
    out = as_numpy(FlipScaleCrop(scale=(0.6, 1.6), seed=seed)(batch_of(images, boxes)))
    assert (out.labels >= 0).sum() >= 8
    assert len(np.unique(out.boxes[:, 0, 2] / boxes[:, 0, 2])) >= 8
    for image, (x1, y1, x2, y2) in zip(out.images, out.boxes[:, 0], strict=True):
        ys, xs = np.nonzero(image[..., 0] > FILL + 50)
        if len(xs):
            assert_allclose(
                [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], (x1, y1, x2, y2), atol=1
            )
        else:
            assert min(x2 - x1, y2 - y1) < 1.5


def test_a_box_mostly_cut_off_is_ignored_and_one_wholly_outside_is_padding():
    boxes = [[[0, 0, 8, 8], [2, 0, 12, 8], [6, 0, 16, 8]]]
    out = warped(batch_of(noise(1), boxes), (1, 1), (-10, 0))
    assert out.labels.tolist() == [[-1, 0, 0]]
    assert out.ignore.tolist() == [[False, True, False]]
    assert out.boxes[0, 1:].tolist() == [[0, 0, 2, 8], [0, 0, 6, 8]]


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_colour_jitter_matches_torchvision(name):
    torch = reference("torch")
    adjust = getattr(reference("torchvision.transforms.functional"), f"adjust_{name}")
    images = noise(4)
    strengths = {"brightness": 0, "contrast": 0, "saturation": 0, "hue": 0, name: 0.4}
    out = as_numpy(ColorJitter(**strengths, seed=0)(batch_of(images))).images
    factors = []
    for before, after in zip(images, out, strict=True):
        planes = torch.tensor(before).permute(2, 0, 1) / 255
        # Each adjustment is linear in its factor, so the drawn one can be solved for.
        base = adjust(planes, 0.0).permute(1, 2, 0).numpy() * 255
        factors.append(((after - base) * (before - base)).sum() / ((before - base) ** 2).sum())
        expected = adjust(planes, float(factors[-1])).permute(1, 2, 0).numpy() * 255
        assert_allclose(after, expected, atol=0.05)
    assert 0.6 <= min(factors) < max(factors) - 0.05 < max(factors) <= 1.4


def test_hue_jitter_changes_colour_but_not_luma():
    images = noise(4)
    out = as_numpy(ColorJitter(0, 0, 0, hue=0.1, seed=0)(batch_of(images))).images
    luma = [0.299, 0.587, 0.114]
    assert np.abs(out - images).mean() > 1
    assert_allclose(out @ luma, images @ luma, atol=0.01)


def flat_images():
    """Four images, each of one value and filled by one box whose label is that value."""
    images = np.arange(4).reshape(4, 1, 1, 1) * np.ones((4, 40, 60, 3))
    y = {"boxes": np.tile([0, 0, 60, 40], (4, 1, 1)), "labels": np.arange(4)[:, None]}
    return images, y


@pytest.mark.parametrize("seed", range(3))
def test_mosaic_boxes_tile_the_image_with_their_own_pixels(seed):
    out = as_numpy(Mosaic(1.0, seed=seed)(Batch.from_xy(*flat_images())))
    for image, boxes, labels, ignore in zip(*out[:4], strict=True):
        assert sorted(labels) == [0, 1, 2, 3]
        painted = np.full(image.shape, -1)
        for (x1, y1, x2, y2), label, ignored in zip(boxes.astype(int), labels, ignore, strict=True):
            painted[y1:y2, x1:x2] = label
            assert ignored == ((x2 - x1) * (y2 - y1) < 0.3 * 40 * 60)
        assert_array_equal(image, painted)


def test_mosaic_leaves_small_batches_and_images_with_only_a_label():
    images, y = flat_images()
    three = Batch.from_xy(images[:3], {key: value[:3] for key, value in y.items()})
    for batch in (three, Batch.from_xy(images, {**y, "image_label": np.array([-1, 2, -1, -1])})):
        out = as_numpy(Mosaic(1.0)(batch))
        assert_array_equal(out.images, batch.images)
        assert out.labels[out.labels >= 0].tolist() == list(range(len(out.images)))


@pytest.mark.parametrize("seed", range(3))
def test_crops_stay_on_the_picture_and_favour_its_objects(seed):
    images = np.zeros((64, 96, 128, 3), "uint8")
    images[:, :80, :100], images[:, 60:70, 85:97] = 50, 200
    y = {"boxes": np.tile([85, 60, 97, 70], (64, 1, 1)), "labels": np.zeros((64, 1))}
    batch = Batch.from_xy(images, {**y, "extent": np.tile([80, 100], (64, 1))})
    out = as_numpy(FlipScaleCrop(scale=(1, 1), shift=0, crop=32, seed=seed)(batch))
    assert out.images.shape == (64, 32, 32, 3)
    assert out.images.min() > 45  # none of the padding
    sides = out.boxes[:, 0, 2:] - out.boxes[:, 0, :2]
    assert 20 < np.isclose(sides, (12, 10)).all(axis=1).sum() < 48  # by chance, about one
    assert_allclose((out.images[..., 0] - 50).sum(axis=(1, 2)) / 150, sides.prod(axis=1), atol=1)
