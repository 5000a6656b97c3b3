from itertools import pairwise

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kdet.ops import boxes as box_ops
from kdet.ops.anchors import anchor_grid, anchor_shapes, pyramid_anchors
from kdet.ops.coding import DeltaCoder
from kdet.ops.matching import match, match_adaptively, match_in_two_steps
from kdet.ops.nms import suppress, top_candidates
from kdet.ops.sampling import hard_negatives, sample
from kdet.ops.types import Batch, Unmatched
from tests.helpers.support import as_numpy, iou, random_boxes, reference

tensor = keras.ops.convert_to_tensor


def truth(boxes, labels, **flags):
    y = {"boxes": np.array(boxes, "float32"), "labels": np.array(labels), **flags}
    return Batch.from_xy(np.zeros((len(labels), 1, 1, 3)), y)


@pytest.mark.parametrize("seed", range(3))
def test_box_operations_match_torchvision(seed):
    torch, ops = reference("torch"), reference("torchvision.ops")
    rng = np.random.default_rng(seed)
    a, b = random_boxes(rng, 40) - 20, random_boxes(rng, 70)
    ta, tb = torch.tensor(a), torch.tensor(b)
    assert_allclose(box_ops.pairwise_iou(tensor(a), tensor(b)), ops.box_iou(ta, tb), atol=1e-6)
    assert_allclose(box_ops.area(a), ops.box_area(ta), rtol=1e-6)
    assert_array_equal(box_ops.clip(a, 40, 60), ops.clip_boxes_to_image(ta, (40, 60)))


def test_boxes_without_area_overlap_nothing():
    boxes = tensor(np.array([[5, 5, 5, 5], [0, 0, 9, 9], [8, 8, 2, 2]], "float32"))
    assert_array_equal(box_ops.pairwise_iou(boxes, boxes), np.diag([0, 1, 0]))


@pytest.mark.parametrize("weights", [(1.0, 1.0, 1.0, 1.0), (10.0, 10.0, 5.0, 5.0)])
def test_coding_matches_torchvision(weights):
    torch = reference("torch")
    coder = reference("torchvision.models.detection._utils").BoxCoder(weights)
    rng = np.random.default_rng(0)
    boxes, anchors = random_boxes(rng, 2, 200, extent=1.0)
    expected = coder.encode_single(torch.tensor(boxes), torch.tensor(anchors))
    assert_allclose(DeltaCoder(weights).encode(boxes, anchors), expected, atol=1e-5, rtol=1e-5)
    deltas = rng.normal(0, 1, (200, 4)).astype("float32")
    deltas[0] = 50  # past the cap on size
    expected = coder.decode_single(torch.tensor(deltas), torch.tensor(anchors))
    assert_allclose(DeltaCoder(weights).decode(deltas, anchors), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_decoding_undoes_encoding(seed):
    boxes, anchors = random_boxes(np.random.default_rng(seed), 2, 100, extent=1000.0)
    coder = DeltaCoder()
    assert_allclose(coder.decode(coder.encode(boxes, anchors), anchors), boxes, atol=1e-3)


def test_anchors_are_ordered_by_row_then_column_then_shape():
    anchors = anchor_grid((16, 20), 8, anchor_shapes([4], [1, 4]))
    assert anchors.shape == (2 * 3 * 2, 4)
    assert_array_equal(anchors[:3], [[2, 2, 6, 6], [3, 0, 5, 8], [10, 2, 14, 6]])
    assert_array_equal(anchors[6], [2, 10, 6, 14])


@pytest.mark.parametrize("seed", range(5))
def test_matching_matches_torchvision(seed):
    torch, ops = reference("torch"), reference("torchvision.ops")
    matcher = reference("torchvision.models.detection._utils").Matcher(0.5, 0.4, True)
    rng = np.random.default_rng(seed)
    anchors = anchor_grid((128, 128), 8, anchor_shapes([16, 32], [0.25, 1, 4]))
    boxes = np.round(random_boxes(rng, 3, 12))  # whole pixels make ties
    labels = np.where(rng.random((3, 12)) < 0.7, 0, -1)
    ours = as_numpy(match(tensor(anchors), truth(boxes, labels), 0.5, 0.4))
    for image in range(3):
        rows = np.flatnonzero(labels[image] >= 0)
        theirs = matcher(ops.box_iou(torch.tensor(boxes[image, rows]), torch.tensor(anchors)))
        theirs = theirs.numpy()
        assert_array_equal(ours[image], np.where(theirs >= 0, rows[theirs.clip(0)], theirs))


def test_an_object_that_no_anchor_touches_claims_none():
    anchors = tensor(anchor_grid((16, 16), 8, anchor_shapes([8], [1])))
    matches = match(anchors, truth([[[50, 50, 60, 60]]], [[0]]), 0.5, 0.4)
    assert_array_equal(matches, [[Unmatched.BACKGROUND] * 4])


@pytest.mark.parametrize("flag", ["crowd", "difficult"])
def test_anchors_in_a_flagged_box_are_ignored_unless_they_hold_an_object(flag):
    anchors = tensor(anchor_grid((8, 32), 8, anchor_shapes([8], [1])))
    batch = truth([[[0, 0, 25, 80], [8, 0, 16, 8]]], [[0, 0]], **{flag: np.array([[True, False]])})
    expected = [[Unmatched.IGNORED, 1, Unmatched.IGNORED, Unmatched.BACKGROUND]]
    assert_array_equal(match(anchors, batch, 0.5, 0.4), expected)


@pytest.mark.parametrize("count", [1, 7, 20, 1000])
def test_top_candidates_are_the_best_pairs(count):
    rng = np.random.default_rng(count)
    boxes, scores = random_boxes(rng, 2, 50), rng.random((2, 50, 3), "float32")
    best = as_numpy(top_candidates(tensor(boxes), tensor(scores), count))
    for image in range(2):
        rows, labels = np.divmod(np.argsort(-scores[image].ravel())[:count], 3)
        assert_array_equal(best["boxes"][image], boxes[image, rows])
        assert_array_equal(best["scores"][image], scores[image, rows, labels])
        assert_array_equal(best["labels"][image], labels)


@pytest.mark.parametrize(
    ("total", "max_kept"), [(1, 5), (40, 100), (700, 30), (700, 700), (2500, 1100)]
)
@pytest.mark.parametrize("seed", range(3))
def test_suppression_equals_tensorflows(seed, total, max_kept):
    import tensorflow as tf

    rng = np.random.default_rng(seed)
    boxes = np.round(random_boxes(rng, 3, total, extent=30.0))  # some have no area, some are equal
    groups = rng.integers(0, 2, (3, total), dtype="int32")
    valid = rng.random((3, total)) < np.array([[1.0], [0.5], [0.0]])
    kept = as_numpy(suppress(tensor(boxes), tensor(groups), tensor(valid), 0.5, max_kept))
    for image in range(3):
        apart = boxes[image] + 100 * groups[image, :, None].astype("float32")
        scores = np.where(valid[image], np.linspace(2, 1, total, dtype="float32"), 0)
        expected = tf.image.non_max_suppression(apart, scores, max_kept, 0.5, 0.5).numpy().tolist()
        assert kept[image].tolist() == expected + [-1] * (max_kept - len(expected))


def test_suppression_settles_a_long_chain():
    left = np.arange(600, dtype="float32")  # each box overlaps only its neighbours enough
    boxes = np.stack([left, 0 * left, left + 4, 0 * left + 1], axis=-1)[None]
    groups, valid = np.zeros((1, 600), "int32"), np.ones((1, 600), bool)
    kept = suppress(tensor(boxes), tensor(groups), tensor(valid), 0.5, 300)
    assert_array_equal(kept, [np.arange(0, 600, 2)])


def test_suppression_keeps_the_first_of_tied_scores_as_tensorflow_does():
    import tensorflow as tf

    rng = np.random.default_rng(0)
    boxes, scores = (
        np.round(random_boxes(rng, 1, 300, extent=20.0)),
        rng.integers(1, 4, (1, 300, 1)) / 4,
    )
    best = top_candidates(tensor(boxes), tensor(scores, "float32"), 300)
    kept = as_numpy(suppress(best["boxes"], best["labels"], best["scores"] > 0, 0.5, 300))[0]
    expected = tf.image.non_max_suppression(boxes[0], scores.ravel().astype("float32"), 300, 0.5)
    assert_array_equal(as_numpy(best["boxes"])[0, kept[kept >= 0]], boxes[0, expected])


@pytest.mark.parametrize("seed", range(4))
def test_two_step_matching_equals_the_greedy_loop(seed):
    rng = np.random.default_rng(seed)
    anchors, boxes = random_boxes(rng, 14), random_boxes(rng, 3, 12)  # few, so objects compete
    boxes[:, 1] = boxes[:, 0]
    labels = np.where(rng.random((3, 12)) < [[1.0], [0.6], [0.0]], 0, -1)
    ours = as_numpy(match_in_two_steps(tensor(anchors), truth(boxes, labels), 0.5))
    for image in range(3):
        iou = as_numpy(box_ops.pairwise_iou(boxes[image], anchors)) * (labels[image, :, None] >= 0)
        expected = np.where(iou.max(axis=0) >= 0.5, iou.argmax(axis=0), -1)
        while iou.max() > 0:
            row, column = np.unravel_index(iou.argmax(), iou.shape)
            expected[column], iou[row], iou[:, column] = row, 0, 0
        assert_array_equal(ours[image], expected)


@pytest.mark.parametrize("total", [5, 40, 300])
def test_a_sample_is_the_best_keyed_positives_and_then_background(total):
    rng = np.random.default_rng(total)
    shares = ([0.3, 0.3, 0.4], [0.0, 0.98, 0.02], [1.0, 0.0, 0.0], [0.0, 0.0, 1.0])
    matches = np.int32([rng.choice([-2, -1, 3], total, p=p) for p in shares])
    keys = rng.random(matches.shape, "float32")
    rows, found = as_numpy(sample(tensor(matches), tensor(keys), 16, 0.25))
    for image, order in enumerate(np.argsort(-keys)):
        positives, negatives = ([n for n in order if matches[image, n] == m] for m in (3, -1))
        expected = (positives[:4] + negatives)[:16]
        assert rows[image, : len(expected)].tolist() == expected
        assert found[image].tolist() == [*matches[image, expected], *[-2] * (16 - len(expected))]


def test_hard_negatives_are_three_for_each_positive_even_with_ties():
    rng = np.random.default_rng(0)
    shares = ([0.1, 0.8, 0.1], [0.0, 1.0, 0.0], [0.0, 0.4, 0.6], [1.0, 0.0, 0.0])
    labels = np.int32([rng.choice([-2, -1, 0], 60, p=p) for p in shares])
    losses = rng.integers(0, 6, labels.shape).astype("float32")
    chosen = as_numpy(hard_negatives(tensor(losses), tensor(labels), 3))
    for image, order in enumerate(np.argsort(-losses, kind="stable")):
        wanted = 3 * max((labels[image] >= 0).sum(), 1)
        expected = [n for n in order if labels[image, n] == -1][:wanted]
        assert np.flatnonzero(chosen[image]).tolist() == sorted(expected)


def atss_by_loops(levels, boxes):
    anchors, starts = np.concatenate(levels), np.cumsum([0, *map(len, levels)])
    centres, best = (anchors[:, :2] + anchors[:, 2:]) / 2, np.zeros(len(anchors))
    matches = np.full(len(anchors), -1)
    for row, box in enumerate(boxes):
        distances = np.linalg.norm(centres - (box[:2] + box[2:]) / 2, axis=1)
        near = [a + n for a, z in pairwise(starts) for n in np.argsort(distances[a:z])[:9]]
        ious = np.array([iou(anchors[n], box) for n in near])
        for n, overlap in zip(near, ious, strict=True):
            inside = (box[:2] < centres[n]).all() and (centres[n] < box[2:]).all()
            if inside and overlap >= ious.mean() + ious.std() and overlap > best[n]:
                matches[n], best[n] = row, overlap
    return matches


@pytest.mark.parametrize("seed", range(5))
def test_atss_equals_the_papers_loops(seed):
    strides = (8, 16, 32, 64)
    levels = pyramid_anchors((160, 192), strides, np.outer(strides, [5, 5]), False)
    boxes = random_boxes(np.random.default_rng(seed), 1, 7, extent=130.0) + np.float32([0, 0, 8, 8])
    y = {"boxes": boxes, "labels": np.int32([[0] * 6 + [-1]])}
    found = as_numpy(match_adaptively(levels, Batch.from_xy(np.zeros((1, 1, 1, 3)), y), 8))[0]
    assert (found >= 0).sum() >= 6
    assert_array_equal(found, atss_by_loops(levels, boxes[0, :6]))


def test_atss_finds_an_anchor_for_a_thin_object_anywhere():
    strides = (8, 16, 32, 64)
    levels = pyramid_anchors((64, 448), strides, np.outer(strides, [5, 5]), False)
    boxes = [[[20, top, 420, top + 10]] for top in range(16, 32)]
    assert (as_numpy(match_adaptively(levels, truth(boxes, [[0]] * 16), 8)) == 0).any(axis=1).all()


def test_atss_finds_an_anchor_for_a_speck_and_ignores_crowds():
    levels = pyramid_anchors((64, 64), (8, 16), np.array([[40, 40], [80, 80]]), False)
    y = {"boxes": np.float32([[[7, 7, 9, 9], [24, 24, 64, 64]]]), "labels": np.int32([[0, 0]])}
    batch = Batch.from_xy(np.zeros((1, 1, 1, 3)), {**y, "crowd": np.array([[False, True]])})
    found = as_numpy(match_adaptively(levels, batch, 8))[0]
    assert np.flatnonzero(found >= 0).tolist() == [0, 1, 8, 9]
    assert (found[5 * 8 + 5], found[7]) == (-2, -1)
