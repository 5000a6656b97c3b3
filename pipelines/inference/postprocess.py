"""From a detector's shortlist to final boxes in the original images."""

from typing import Any

import tensorflow as tf

from kdet.evaluation.types import Detections
from kdet.ops.types import PADDING
from kdet.pipelines.images.letterbox import per_corner
from kdet.pipelines.inference.exports.description import unpadded


def final_detections(
    shortlist: dict[str, tf.Tensor],
    extents: tf.Tensor,
    sizes: tf.Tensor,
    score_threshold: float,
    nms_threshold: float,
    max_detections: int | tf.Tensor,
) -> dict[str, tf.Tensor]:
    """What `model.call` returns, in the pixels of images of `sizes` letterboxed to `extents`.

    Combined NMS has only a CPU kernel and none for XLA, so this runs outside the compiled step.
    """
    boxes = tf.convert_to_tensor(shortlist["boxes"])
    inside = _clipped(boxes, extents)
    on_picture = tf.reduce_all(inside[..., :2] < inside[..., 2:], -1)
    confident = on_picture & (shortlist["scores"] > score_threshold)
    # Only the classes that occur get a column, since a model may have thousands.
    present, columns = tf.unique(tf.reshape(tf.where(confident, shortlist["labels"], 0), [-1]))
    columns = tf.where(confident, tf.reshape(columns, tf.shape(confident)), PADDING)
    # Ranks stand in for the sorted scores, so that ties fall as in `call`. RoI pooling makes many.
    total = tf.shape(boxes)[1]
    ranks = tf.cast(tf.range(total, 0, -1), tf.float32)
    class_ranks = tf.one_hot(columns, tf.maximum(tf.size(present), 1)) * ranks[:, None]
    # The operation speaks of yxyx, but overlap is the same in either order.
    boxes, ranks, _, count = tf.image.combined_non_max_suppression(
        boxes[:, :, None, :],
        class_ranks,
        max_output_size_per_class=max_detections,
        max_total_size=max_detections,
        iou_threshold=nms_threshold,
        score_threshold=0.5,
        clip_boxes=False,
    )
    found = tf.sequence_mask(count, max_detections)
    rows = total - tf.maximum(tf.cast(ranks, tf.int32), 1)
    return {
        "boxes": _clipped(boxes * per_corner(sizes / extents), sizes),
        "scores": tf.where(found, tf.gather(shortlist["scores"], rows, batch_dims=1), 0.0),
        "labels": tf.where(found, tf.gather(shortlist["labels"], rows, batch_dims=1), PADDING),
        "count": count,
    }


def without_offsets(shortlist: dict[str, Any], offsets: Any) -> dict[str, Any]:
    """With boxes that count from the corner of a centred picture, and not of its canvas.

    They may be negative. Clipping them here would give NMS other overlaps than it has in `call`.
    """
    return shortlist | {"boxes": shortlist["boxes"] - per_corner(offsets)}


def detections_of(
    shortlist: dict[str, Any], extents: Any, sizes: Any, score: float, iou: float, count: int
) -> list[Detections]:
    """`final_detections` for each image, without padding."""
    with tf.device("CPU"):
        return unpadded(
            _final_detections(shortlist, extents, sizes, float(score), float(iou), count)
        )


def _clipped(boxes: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    return tf.maximum(tf.minimum(boxes, per_corner(sizes)), 0.0)


# One graph serves every model, batch and threshold.
_final_detections = tf.function(
    final_detections,
    input_signature=[
        {
            "boxes": tf.TensorSpec([None, None, 4]),
            "scores": tf.TensorSpec([None, None]),
            "labels": tf.TensorSpec([None, None], tf.int32),
        },
        *[tf.TensorSpec([None, 2])] * 2,
        *[tf.TensorSpec([])] * 2,
        tf.TensorSpec([], tf.int32),
    ],
    autograph=False,
)
