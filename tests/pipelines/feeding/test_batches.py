from itertools import islice
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import kdet
from kdet.evaluation.types import Truth, box_areas
from kdet.ops.matching import match
from kdet.ops.types import FILL, Batch, Unmatched
from kdet.pipelines.feeding.batches import feed_for, fitted_canvas
from kdet.pipelines.feeding.crowded import pieces
from kdet.pipelines.images.decoding import pixels_of
from kdet.pipelines.images.letterbox import letterbox
from kdet.pipelines.inference.sources import expand
from tests.helpers.datasets import CLASS_NAMES, scenes, write_yolo
from tests.helpers.support import random_boxes

RAMP = np.stack([*np.mgrid[0:240:10, 0:240:6], np.full((24, 40), 90)], axis=-1).astype("uint8")


def model():
    return SimpleNamespace(
        class_names=CLASS_NAMES,
        image_size=(64, 96),
        resize="letterbox",
        training_sizes=lambda: [(64, 96)],
        trained_on="",
        search_size=0,
        bit_depth=16,
        tile=None,
    )


@pytest.mark.parametrize("size", [(24, 40), (90, 30), (700, 900), (1, 500)])
def test_letterbox_matches_pillow(size):
    picture = Image.fromarray(RAMP).resize(size[::-1], Image.Resampling.BILINEAR)
    result = letterbox(np.asarray(picture), (64, 96))
    height, width = np.asarray(result.extent, int)
    scale = min(64 / size[0], 96 / size[1])
    assert (height, width) == tuple(max(round(side * scale), 1) for side in size)
    expected = np.full((64, 96, 3), FILL)
    expected[:height, :width] = picture.resize((width, height), Image.Resampling.BILINEAR)
    assert_allclose(result.pixels, expected, atol=2)


def test_validation_gives_every_image_and_box_once(tmp_path):
    content = scenes(count=5)
    content["val"]["val.3"] = (60, 60, [(1, [n / 10, 1, 50, 50]) for n in range(300)])
    parts = list(kdet.batches(write_yolo(tmp_path, content), "val", model(), 2).as_numpy_iterator())
    assert [x.shape for x, _ in parts] == [(2, 64, 96, 3)] * 2 + [(1, 64, 96, 3)]
    y = {key: np.concatenate([y[key] for _, y in parts]) for key in parts[0][1]}
    for n, (height, width, objects) in enumerate(content["val"].values()):
        assert y["labels"][n].tolist() == [k for k, _ in objects] + [-1] * (300 - len(objects))
        expected = np.reshape([box for _, box in objects], (-1, 4)) * min(64 / height, 96 / width)
        assert_allclose(y["boxes"][n, : len(objects)], expected, atol=0.5)


@pytest.mark.parametrize("cache_bytes", [0, 10**9])
def test_training_epochs_are_full_shuffled_and_seeded(cache_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr("kdet.pipelines.feeding.feed.CACHE_BYTES", cache_bytes)
    dataset = kdet.load_dataset(write_yolo(tmp_path, scenes(count=10)))

    def epochs():
        batches = kdet.batches(dataset, "train", model(), 4, seed=3)
        assert len(batches) == 3
        assert batches.element_spec[0].shape == (4, 64, 96, 3)
        return [[int(np.sum(image)) for x, _ in batches for image in x] for _ in range(2)]

    first, second = epochs()
    assert len(set(first)) == len(set(second)) == 10
    assert first != second
    assert_array_equal(epochs(), [first, second])


@pytest.mark.parametrize("cache_bytes", [0, 10**9])
def test_a_runs_epochs_come_in_one_stream_that_can_start_anywhere(
    cache_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr("kdet.pipelines.feeding.feed.CACHE_BYTES", cache_bytes)
    feed = feed_for(kdet.load_dataset(write_yolo(tmp_path, scenes(count=10))), "train", model())
    keras.utils.set_random_seed(1)

    def stream(seeds, skip):
        batches = feed.epochs(4, seeds, length=12, skip=skip)
        return (int(np.sum(image)) for x, _ in batches for image in x)

    images = stream([5, 6, 7], 0)
    first = list(islice(images, 12))
    for record in feed.records if cache_bytes else ():  # they are decoded only once
        record.path.unlink()
    second, third = list(islice(images, 12)), list(islice(images, 12))
    assert len(set(first)) == 10 and set(first) == set(second) == set(third)
    assert first != second != third
    assert list(islice(stream([6, 7], 8), 16)) == second[8:] + third


def test_the_canvas_takes_the_shape_of_the_data():
    def canvas(*sizes):
        return fitted_canvas([SimpleNamespace(size=size) for size in sizes], 320, 32)

    assert canvas((480, 640), (100, 900)) == (256, 320)
    assert canvas((480, 640), (640, 480)) == (320, 320)


def test_a_split_without_boxes_is_refused(tmp_path):
    root = write_yolo(tmp_path, {**scenes(), "val": {"a": (50, 50, [])}})
    with pytest.raises(kdet.InputError, match="the val images have no boxes"):
        kdet.batches(root, "val", model())


def test_a_crowded_image_does_not_widen_every_batch(tmp_path):
    content, boxes = scenes(count=10), random_boxes(np.random.default_rng(0), 3000, extent=60.0)
    content["train"]["train.3"] = (64, 96, [(1, box) for box in boxes.clip(0, 64).tolist()])
    dataset = kdet.load_dataset(write_yolo(tmp_path, content))
    crowded = dataset.splits["train"][3].truth.boxes
    data = kdet.batches(dataset, "train", model(), 1)
    assert data.element_spec[1]["labels"].shape[1] <= 100
    parts = [y for _, y in data.as_numpy_iterator() if y["crowd"].any()]
    seen = np.concatenate([y["boxes"][(y["labels"] >= 0) & ~y["crowd"]] for y in parts])
    assert len(crowded) > 2900
    assert_allclose(np.sort(seen, axis=0), np.sort(crowded, axis=0), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_no_object_is_background_in_a_part_of_its_image(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 600, (count := rng.integers(101, 900), 2))
    boxes = np.hstack([corners, corners + rng.uniform(4, 60, (count, 2))]).astype("float32")
    flags = np.zeros(count, bool)
    own = np.zeros(count, int)
    for piece in pieces(Truth(boxes, np.arange(count), flags, flags, box_areas(boxes)), 100):
        assert len(piece.labels) <= 100
        y = {key: values[None] for key, values in piece._asdict().items()}
        matches = match(boxes, Batch.from_xy(np.zeros((1, 1, 1, 3)), y), 0.5, 0.4)
        assert not (np.asarray(matches) == Unmatched.BACKGROUND).any()
        np.add.at(own, piece.labels[~piece.crowd], 1)
    assert (own == 1).all()


def test_a_16_bit_pillow_image_is_not_clipped():
    ((pixels, *_),) = expand(Image.fromarray(RAMP[..., 0].astype("uint16") * 257))
    assert_array_equal(pixels_of(pixels), RAMP[..., [0, 0, 0]])
