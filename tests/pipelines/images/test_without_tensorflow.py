"""The NumPy forms of decoding, resizing and tiles, against TensorFlow's."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from kdet.evaluation.suppression import suppressed
from kdet.evaluation.types import Detections
from kdet.pipelines.images.canvas import RESIZE_RULES, fitted
from kdet.pipelines.images.decoding import pixels_of
from kdet.pipelines.images.graph_tiles import cut_in_graph, tiles_in_graph
from kdet.pipelines.images.letterbox import letterbox
from kdet.pipelines.images.pillow_files import upright_pixels
from kdet.pipelines.images.tiles import cut, tiles_of
from tests.helpers.support import random_boxes


def noise(*size):
    return np.random.default_rng(size).integers(0, 256, (*size, 3), dtype="uint8")


@pytest.mark.parametrize("resize", RESIZE_RULES)
@pytest.mark.parametrize("size", [(64, 96), (31, 17), (100, 151), (128, 192), (701, 333), (1, 900)])
def test_a_picture_is_fitted_as_in_tensorflow(size, resize):
    ours, theirs = fitted(noise(*size), (64, 96), resize), letterbox(noise(*size), (64, 96), resize)
    assert_array_equal(ours[1:], theirs[1:])
    difference = np.abs(ours.pixels.astype(int) - theirs.pixels.numpy())
    assert difference.max() <= 1 and difference.mean() < 0.01
    box = np.float32([[0, 0, size[1] / 2, size[0]]])
    found = Detections(theirs.placed(box).numpy(), np.ones(1), np.zeros(1, int))
    assert_allclose(ours.in_picture(found).boxes, box, atol=1e-3)


@pytest.mark.parametrize("turn", range(1, 9))
def test_a_photo_is_decoded_as_in_tensorflow(turn, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = turn
    Image.fromarray(noise(24, 40)).save(path := tmp_path / "a.jpg", exif=exif)
    assert_array_equal(upright_pixels(path), pixels_of(path))


@pytest.mark.parametrize("size", [(1, 1), (64, 48), (65, 85), (113, 1000), (3001, 777)])
def test_tiles_in_a_graph_are_the_same_tiles(size):
    origins, cores = tiles_in_graph(tf.constant(size), (64, 48))
    tiles = tiles_of(size, (64, 48))
    assert_array_equal(origins, [tile.origin for tile in tiles])
    assert_allclose(cores, [tile.core for tile in tiles], atol=1e-3)
    image = noise(*size)
    assert_array_equal(
        cut_in_graph(image, origins[-1], (64, 48)), cut(image, origins[-1], (64, 48))
    )


@pytest.mark.parametrize("count", [0, 1, 700])
def test_suppression_is_tensorflows(count):
    boxes, scores = random_boxes(np.random.default_rng(0), count), np.linspace(1, 0.1, count)
    kept = suppressed(Detections(boxes, scores, np.zeros(count, int)), 0.4)
    rows = tf.image.non_max_suppression(boxes, scores.astype("float32"), count, 0.4)
    assert_array_equal(kept.boxes, boxes[rows.numpy()])
