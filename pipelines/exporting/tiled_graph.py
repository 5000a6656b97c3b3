"""The part of a SavedModel that cuts pictures into tiles and merges their detections."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kdet.detectors.base import Detector
from kdet.pipelines.images.graph_tiles import cut_in_graph, tiles_in_graph
from kdet.pipelines.images.letterbox import Letterboxed, letterbox, per_corner
from kdet.pipelines.inference.exports.description import Thresholds
from kdet.pipelines.inference.postprocess import final_detections

Tensors = dict[str, tf.Tensor]
Reader = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]  # to a picture and its error's code

TILES_AT_ONCE = 8  # bounds the memory, however large the picture

_COLUMNS = {
    "boxes": tf.TensorSpec([None, 4]),
    "scores": tf.TensorSpec([None]),
    "labels": tf.TensorSpec([None], tf.int32),
}


def detect_in_tiles(
    model: Detector,
    thresholds: Thresholds,
    detect: Callable[[Letterboxed], Tensors],
    read: Reader,
    batch: tf.Tensor,
) -> tuple[Tensors, tf.Tensor]:
    """Detections for a batch, padded to those of its fullest picture, and its error codes."""

    def of_picture(row: tf.Tensor) -> Tensors:
        image, code = read(batch[row])
        found = _merged(_owned(model, detect, image), tf.shape(image)[:2], thresholds)
        ranks = tf.range(tf.size(found["scores"]))
        return found | {"places": tf.stack([0 * ranks + row, ranks], axis=1), "codes": code[None]}

    more = {"places": tf.TensorSpec([None, 2], tf.int32), "codes": tf.TensorSpec([None], tf.int64)}
    found = _joined(of_picture, tf.shape(batch)[0], _COLUMNS | more)
    places = found["places"]
    shape = [tf.shape(batch)[0], tf.maximum(tf.reduce_max(places[:, 1]) + 1, model.max_detections)]
    labels = tf.scatter_nd(places, found["labels"] + 1, shape) - 1  # so padding is -1
    padded = {
        "boxes": tf.scatter_nd(places, found["boxes"], [*shape, 4]),
        "scores": tf.scatter_nd(places, found["scores"], shape),
        "labels": labels,
        "count": tf.reduce_sum(tf.cast(labels >= 0, tf.int32), axis=1),
    }
    return padded, found["codes"]


def _owned(model: Detector, detect: Callable[[Letterboxed], Tensors], image: tf.Tensor) -> Tensors:
    """The detections that each tile answers for, in the picture's pixels."""
    tile: Any = model.tile
    origins, cores = tiles_in_graph(tf.shape(image)[:2], tile)
    limits = per_corner(tf.cast(tf.shape(image)[:2], tf.float32))

    def fit(origin: tf.Tensor) -> Letterboxed:
        return letterbox(cut_in_graph(image, origin, tile), model.image_size, model.resize)

    def of_group(group: tf.Tensor) -> Tensors:
        rows = slice(group * TILES_AT_ONCE, (group + 1) * TILES_AT_ONCE)
        types = Letterboxed(tf.uint8, tf.float32, tf.float32, tf.float32)
        found = detect(tf.map_fn(fit, origins[rows], fn_output_signature=types))
        boxes = tf.minimum(found["boxes"] + per_corner(tf.cast(origins[rows], tf.float32)), limits)
        centres, core = (boxes[..., :2] + boxes[..., 2:]) / 2, cores[rows][:, None]
        inside = (centres >= core[..., :2]) & (centres <= core[..., 2:])
        keep = tf.reduce_all(inside & (boxes[..., :2] < boxes[..., 2:]), axis=-1)
        places = tf.where(keep & (found["labels"] >= 0))
        return {key: tf.gather_nd((found | {"boxes": boxes})[key], places) for key in _COLUMNS}

    return _joined(of_group, -(-tf.shape(origins)[0] // TILES_AT_ONCE), _COLUMNS)


def _merged(found: Tensors, size: tf.Tensor, thresholds: Thresholds) -> Tensors:
    """After NMS over the whole picture, best first."""
    # A row without area is never kept. It is there because NMS takes no empty list.
    rows = {
        key: tf.pad(found[key], [[0, 1]] + [[0, 0]] * (spec.shape.rank - 1))
        for key, spec in _COLUMNS.items()
    }
    total = tf.size(rows["scores"])
    order = tf.math.top_k(rows["scores"], total).indices
    shortlist = {key: tf.gather(column, order)[None] for key, column in rows.items()}
    whole = tf.cast(size, tf.float32)[None]
    kept = final_detections(shortlist, whole, whole, -1.0, thresholds.nms_threshold, total)
    return {key: kept[key][0, : kept["count"][0]] for key in _COLUMNS}


def _joined(part: Callable[[tf.Tensor], Tensors], count: tf.Tensor, specs: Tensors) -> Tensors:
    """The rows of `part(0)` to `part(count - 1)`, which run one after another."""

    def add(number: tf.Tensor, rows: Tensors) -> tuple[tf.Tensor, Tensors]:
        more = part(number)
        joined = {key: tf.concat([rows[key], more[key]], axis=0) for key in specs}
        return number + 1, {key: tf.ensure_shape(joined[key], specs[key].shape) for key in specs}

    none = tf.minimum(count, 0)  # from a constant 0, the optimiser infers that the rows stay empty
    empty = {key: tf.zeros([none, *spec.shape[1:]], spec.dtype) for key, spec in specs.items()}
    shapes = (tf.TensorShape([]), {key: spec.shape for key, spec in specs.items()})
    return tf.while_loop(lambda n, _: n < count, add, (0, empty), shapes, parallel_iterations=1)[1]
