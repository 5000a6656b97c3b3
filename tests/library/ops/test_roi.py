import operator

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from kdet.ops.roi import roi_align, roi_pool
from tests.helpers.support import gradient, random_boxes, reference

tensor = keras.ops.convert_to_tensor


def assert_same_value_and_gradient(ours, theirs, features, boxes):
    torch = reference("torch")
    planes = torch.tensor(features, requires_grad=True)
    expected = theirs(planes.permute(0, 3, 1, 2), list(torch.tensor(boxes))).permute(0, 2, 3, 1)
    expected = expected.reshape(*boxes.shape[:2], *expected.shape[1:])
    assert_allclose(ours(tensor(features), tensor(boxes)), expected.detach(), atol=1e-4)
    weights = np.random.default_rng(0).normal(size=expected.shape).astype("float32")
    (expected * torch.tensor(weights)).sum().backward()
    found = gradient(lambda x: ours(x, tensor(boxes)) * weights, features)
    assert_allclose(found, planes.grad, atol=2e-4)


@pytest.mark.parametrize("cells", [(1, 2), (9, 14), (38, 63)])
def test_roi_pool_matches_torchvision(cells):
    pool, rng = reference("torchvision.ops").roi_pool, np.random.default_rng(0)
    height, width = 16 * cells[0], 16 * cells[1]
    boxes = np.sort(rng.uniform(0, 1, (2, 200, 2, 2)), axis=2).reshape(2, -1, 4) * (
        [width, height] * 2
    )
    # Whole, empty, beyond the last cell, halfway between cells, and of every extent in cells.
    boxes[0, :4] = [0, 0, width, height], [0] * 4, [width, height] * 2, [8, 8, 24, 8]
    boxes[1, : cells[1]] = [(0, 0, 16 * n, height) for n in range(cells[1])]
    assert_same_value_and_gradient(
        lambda x, b: roi_pool(x, b, 16),
        lambda x, b: pool(x, b, 7, 1 / 16),
        rng.normal(size=(2, *cells, 3)).astype("float32"),
        boxes.astype("float32"),
    )


@pytest.mark.parametrize(
    ("aligned", "samples", "in_pieces"),
    [(True, 2, False), (False, 2, False), (True, 1, False), (True, 2, True)],
)
def test_roi_align_matches_torchvision(aligned, samples, in_pieces):
    align, rng = reference("torchvision.ops").roi_align, np.random.default_rng(0)
    boxes = random_boxes(rng, 2, 60, extent=160.0) - 20  # some leave the map
    apply = keras.ops.map if in_pieces else operator.call
    boxes[0, :2] = [5, 5, 5, 5], [300, 300, 400, 400]
    assert_same_value_and_gradient(
        lambda x, b: roi_align([x], b, [8], 7, samples, aligned, apply),
        lambda x, b: align(x, b, 7, 1 / 8, samples, aligned),
        rng.normal(size=(2, 11, 15, 3)).astype("float32"),
        boxes,
    )


def test_the_level_rule_matches_torchvision():
    pooler = reference("torchvision.ops").MultiScaleRoIAlign(list("0123"), 7, 2)
    rng = np.random.default_rng(0)
    boxes = random_boxes(rng, 2, 60, extent=1200.0) * rng.uniform(0.2, 1, (2, 60, 1)).astype("f")
    boxes[0, :4] = [(0, 0, side, side) for side in (111, 112, 224, 448)]
    assert_same_value_and_gradient(
        lambda x, b: roi_align(
            [x[:, :: 2**n, :: 2**n] for n in range(4)], b, (4, 8, 16, 32), 7, 2, False
        ),
        lambda x, b: pooler(
            {str(n): x[..., :: 2**n, :: 2**n] for n in range(4)}, b, [(640, 768)] * 2
        ),
        rng.normal(size=(2, 160, 192, 2)).astype("float32"),
        boxes,
    )
