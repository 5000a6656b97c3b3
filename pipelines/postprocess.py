"""From a detector's shortlist to final boxes in the original images."""

import tensorflow as tf

from kdet.detectors.base import Detector
from kdet.evaluation.types import Detections
from kdet.ops.types import PADDING
from kdet.pipelines.images import per_corner


def final_detections(
    model: Detector,
    shortlist: dict[str, tf.Tensor],
    extents: tf.Tensor,
    sizes: tf.Tensor,
    score_threshold: float,
) -> dict[str, tf.Tensor]:
    """What `model.call` returns, in the pixels of images of `sizes` letterboxed to `extents`.

    Combined NMS has only a CPU kernel and none for XLA, so this runs outside the compiled step.
    """
    boxes = tf.convert_to_tensor(shortlist["boxes"])
    on_picture = tf.reduce_all(boxes[..., :2] < tf.minimum(boxes, per_corner(extents))[..., 2:], -1)
    labels = tf.where(on_picture, shortlist["labels"], PADDING)
    class_scores = tf.one_hot(labels, len(model.class_names)) * shortlist["scores"][..., None]
    # The operation speaks of yxyx, but overlap is the same in either order.
    boxes, scores, labels, count = tf.image.combined_non_max_suppression(
        boxes[:, :, None, :],
        class_scores,
        max_output_size_per_class=model.max_detections,
        max_total_size=model.max_detections,
        iou_threshold=model.nms_threshold,
        score_threshold=score_threshold,
        clip_boxes=False,
    )
    found = tf.sequence_mask(count, model.max_detections)
    return {
        "boxes": tf.minimum(boxes * per_corner(sizes / extents), per_corner(sizes)),
        "scores": scores,
        "labels": tf.where(found, tf.cast(labels, tf.int32), PADDING),
        "count": count,
    }


def unpadded(found: dict[str, tf.Tensor]) -> list[Detections]:
    columns = (found[key].numpy() for key in ("count", *Detections._fields))
    return [Detections(*rows).select(slice(count)) for count, *rows in zip(*columns, strict=True)]
