from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import kdet
from kdet.ops.types import FILL
from kdet.pipelines.images import letterbox
from kdet.pipelines.inputs import fitted_canvas
from tests.pipelines.datasets import CLASS_NAMES, scenes, write_yolo

RAMP = np.stack([*np.mgrid[0:240:10, 0:240:6], np.full((24, 40), 90)], axis=-1).astype("uint8")


def model():
    return SimpleNamespace(
        class_names=CLASS_NAMES,
        image_size=(64, 96),
        resize="letterbox",
        training_sizes=lambda: [(64, 96)],
        trained_on="",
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
    monkeypatch.setattr("kdet.pipelines.inputs.CACHE_BYTES", cache_bytes)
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


def test_the_canvas_takes_the_shape_of_the_data():
    def canvas(*sizes):
        return fitted_canvas([SimpleNamespace(size=size) for size in sizes], 320, 32)

    assert canvas((480, 640), (100, 900)) == (256, 320)
    assert canvas((480, 640), (640, 480)) == (320, 320)


def test_a_split_without_boxes_is_refused(tmp_path):
    root = write_yolo(tmp_path, {**scenes(), "val": {"a": (50, 50, [])}})
    with pytest.raises(kdet.InputError, match="the val images have no boxes"):
        kdet.batches(root, "val", model())
