"""The functions that a SavedModel serves, from images to boxes in each image's own pixels."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kdet.detectors.base import Detector
from kdet.pipelines.images.decoding import checked, decode_in_graph
from kdet.pipelines.images.letterbox import Letterboxed, letterbox, per_corner
from kdet.pipelines.images.pillow_files import MAX_PIXELS, TOO_LARGE
from kdet.pipelines.inference.postprocess import final_detections

Tensors = dict[str, tf.Tensor]


def signatures(model: Detector) -> dict[str, Any]:
    """A `tf.function` for each signature. They share one trace of the network."""
    names = [*model.class_names, ""]  # the last is for padding
    more = [tf.TensorSpec([None, None, 4], tf.float32, "proposals")] if model.search_size else []
    fitted = Letterboxed(
        tf.TensorSpec([None, *model.image_size, 3], tf.uint8), *[tf.TensorSpec([None, 2])] * 2
    )

    def taking(images: Any) -> Any:
        return tf.function(input_signature=[images, *more], autograph=False)

    def letterboxed(read: Callable[[tf.Tensor], tf.Tensor], batch: tf.Tensor) -> Letterboxed:
        return tf.map_fn(
            lambda item: letterbox(read(item), model.image_size, model.resize),
            batch,
            fn_output_signature=Letterboxed(tf.uint8, tf.float32, tf.float32),
        )

    @taking(fitted)
    def detect(images: Letterboxed, *proposals: tf.Tensor) -> Tensors:
        inputs = images.inputs(*(_padded(model, images, boxes) for boxes in proposals))
        limits = (model.score_threshold, model.nms_threshold, model.max_detections)
        found = final_detections(model.shortlist(inputs), images.extent, images.size, *limits)
        return {**found, "class_names": tf.gather(names, found["labels"] % len(names))}

    @taking(tf.TensorSpec([None], tf.string, "image_bytes"))
    def serving_default(image_bytes: tf.Tensor, *proposals: tf.Tensor) -> Tensors:
        return detect(letterboxed(decode_in_graph, image_bytes), *proposals)

    @taking(tf.TensorSpec([None, None, None, 3], tf.uint8, "images"))
    def pixels(images: tf.Tensor, *proposals: tf.Tensor) -> Tensors:
        return detect(letterboxed(_within_limits, images), *proposals)

    @taking(tf.TensorSpec([None, None, None, 3], tf.uint8, "input_tensor"))
    def object_detection(input_tensor: tf.Tensor, *proposals: tf.Tensor) -> Tensors:
        found = pixels(input_tensor, *proposals)
        size = tf.cast(tf.shape(input_tensor)[1:3], tf.float32)
        return {
            "detection_boxes": tf.gather(found["boxes"] / per_corner(size), [1, 0, 3, 2], axis=-1),
            "detection_scores": found["scores"],
            "detection_classes": tf.cast(found["labels"] + 1, tf.float32),
            "num_detections": tf.cast(found["count"], tf.float32),
        }

    return {f.__name__: f for f in (serving_default, pixels, object_detection)}


def _within_limits(image: tf.Tensor) -> tf.Tensor:
    count = tf.size(image, tf.int64) // 3
    image = checked(image, count > 0, "the image has no pixels")
    return checked(image, count <= MAX_PIXELS, TOO_LARGE)


def _padded(model: Detector, images: Letterboxed, boxes: tf.Tensor) -> tf.Tensor:
    most, (rows, count, _) = model.max_proposals, tf.unstack(tf.shape(boxes))
    one_each = tf.equal(rows, tf.shape(images.size)[0])
    boxes = checked(boxes, one_each, "proposals must have one row for each image")
    boxes = checked(boxes, count <= most, f"this model takes at most {most} proposals")
    return tf.ensure_shape(tf.pad(boxes, [[0, 0], [0, most - count], [0, 0]]), [None, most, 4])
