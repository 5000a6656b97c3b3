"""The functions that a SavedModel serves, from images to boxes in each image's own pixels."""

from typing import Any

import tensorflow as tf

from kdet.detectors.base import Detector
from kdet.ops.types import PADDING
from kdet.pipelines.exporting.tiled_graph import Reader, Tensors, detect_in_tiles
from kdet.pipelines.images.decoding import ERRORS, decode_in_graph, size_error
from kdet.pipelines.images.letterbox import Letterboxed, letterbox, per_corner
from kdet.pipelines.inference.exports.description import Thresholds
from kdet.pipelines.inference.postprocess import final_detections, without_offsets

SIGNATURES = ("serving_default", "pixels", "object_detection")


def served_functions(model: Detector, thresholds: Thresholds) -> dict[str, Any]:
    """A `tf.function` for each of `SIGNATURES`, and "long_list", which is `serving_default`
    before its cut. They share one trace of the network."""
    names = [*model.class_names, ""]  # the last is for padding
    more = [tf.TensorSpec([None, None, 4], tf.float32, "proposals")] if model.search_size else []
    fitted = Letterboxed(
        tf.TensorSpec([None, *model.image_size, 3], tf.uint8), *[tf.TensorSpec([None, 2])] * 3
    )
    row_types = Letterboxed(tf.uint8, tf.float32, tf.float32, tf.float32)
    files = tf.TensorSpec([None], tf.string, "image_bytes")

    def taking(images: Any) -> Any:
        return tf.function(input_signature=[images, *more], autograph=False)

    def decoded(file: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image, error = decode_in_graph(file, model.bit_depth)
        # A loop's results may lie on a GPU, which cannot hold strings.
        return image, tf.argmax(tf.cast(tf.equal(error, ERRORS), tf.int32))

    def checked(image: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return _within_limits(image), tf.constant(0, tf.int64)

    def detect_in(read: Reader, batch: tf.Tensor, *proposals: tf.Tensor) -> tuple[Tensors, Any]:
        if model.tile:
            return detect_in_tiles(model, thresholds, detect, read, batch)

        def fit(row: tf.Tensor) -> tuple[Letterboxed, tf.Tensor]:
            image, code = read(row)
            return letterbox(image, model.image_size, model.resize), code

        images, codes = tf.map_fn(fit, batch, fn_output_signature=(row_types, tf.int64))
        return detect(images, *proposals), codes

    def reported(found: Tensors) -> Tensors:
        found = _only(found, found["scores"] > thresholds.report_threshold)
        return {**found, "class_names": tf.gather(names, found["labels"] % len(names))}

    @taking(fitted)
    def detect(images: Letterboxed, *proposals: tf.Tensor) -> Tensors:
        inputs = images.inputs(*(_padded(model, images, boxes) for boxes in proposals))
        limits = (thresholds.score_threshold, thresholds.nms_threshold, model.max_detections)
        shortlist = without_offsets(model.shortlist(inputs), images.offset)
        return final_detections(shortlist, images.extent, images.size, *limits)

    @taking(tf.TensorSpec([None, None, None, 3], tf.uint8))
    def detect_in_pixels(images: tf.Tensor, *proposals: tf.Tensor) -> Tensors:
        return detect_in(checked, images, *proposals)[0]

    @taking(files)
    def long_list(image_bytes: tf.Tensor, *proposals: tf.Tensor) -> Tensors:
        found, codes = detect_in(decoded, image_bytes, *proposals)
        found = _only(found, tf.equal(codes, 0)[:, None])
        return {**found, "error": tf.gather(ERRORS, codes)}

    @taking(files)
    def serving_default(image_bytes: tf.Tensor, *proposals: tf.Tensor) -> Tensors:
        return reported(long_list(image_bytes, *proposals))

    @taking(tf.TensorSpec([None, None, None, 3], tf.uint8, "images"))
    def pixels(images: tf.Tensor, *proposals: tf.Tensor) -> Tensors:
        return reported(detect_in_pixels(images, *proposals))

    @taking(tf.TensorSpec([None, None, None, 3], tf.uint8, "input_tensor"))
    def object_detection(input_tensor: tf.Tensor, *proposals: tf.Tensor) -> Tensors:
        found = detect_in_pixels(input_tensor, *proposals)
        size = tf.cast(tf.shape(input_tensor)[1:3], tf.float32)
        return {
            "detection_boxes": tf.gather(found["boxes"] / per_corner(size), [1, 0, 3, 2], axis=-1),
            "detection_scores": found["scores"],
            "detection_classes": tf.cast(found["labels"] + 1, tf.float32),
            "num_detections": tf.cast(found["count"], tf.float32),
        }

    return {f.__name__: f for f in (serving_default, pixels, object_detection, long_list)}


def _only(found: Tensors, keep: tf.Tensor) -> Tensors:
    """Turn the other detections into padding. `keep` [B, D] holds for the first few of each row."""
    keep &= found["labels"] >= 0
    return found | {
        "boxes": tf.where(keep[..., None], found["boxes"], 0.0),
        "scores": tf.where(keep, found["scores"], 0.0),
        "labels": tf.where(keep, found["labels"], PADDING),
        "count": tf.reduce_sum(tf.cast(keep, tf.int32), axis=1),
    }


def _checked(value: tf.Tensor, condition: tf.Tensor, message: tf.Tensor | str) -> tf.Tensor:
    """Pass `value` on, but make the graph fail with `message` unless `condition` holds."""
    with tf.control_dependencies([tf.Assert(condition, [message])]):
        return tf.identity(value)


def _within_limits(image: tf.Tensor) -> tf.Tensor:
    image = _checked(image, tf.size(image, tf.int64) > 0, "the image has no pixels")
    error = size_error(tf.shape(image)[:2])
    return _checked(image, tf.equal(error, ""), error)


def _padded(model: Detector, images: Letterboxed, boxes: tf.Tensor) -> tf.Tensor:
    most, (rows, count, _) = model.max_proposals, tf.unstack(tf.shape(boxes))
    one_each = tf.equal(rows, tf.shape(images.size)[0])
    boxes = _checked(boxes, one_each, "proposals must have one row for each image")
    boxes = _checked(boxes, count <= most, f"this model takes at most {most} proposals")
    return tf.ensure_shape(tf.pad(boxes, [[0, 0], [0, most - count], [0, 0]]), [None, most, 4])
