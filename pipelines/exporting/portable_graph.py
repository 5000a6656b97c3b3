"""The function that a portable file holds, from a batch of the model's size to final boxes."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from kdet.backend import cpu, loops
from kdet.detectors.base import Detector
from kdet.networks.backbones.layer_graph import layers_of
from kdet.networks.backbones.mobilenet import FixedDense
from kdet.ops.indexing import gather
from kdet.padding import PADDING
from kdet.pipelines.exporting.picture_extent import reaches_picture
from kdet.pipelines.inference.exports.description import Thresholds
from kdet.pipelines.portable.formats import INPUT, FormatModule

MOST_LEVELS = 8  # of a pyramid, whose proposals are suppressed in groups as classes are


def portable_function(model: Detector, thresholds: Thresholds, format: FormatModule) -> Any:
    """A `tf.function` that gives the format's `OUTPUTS`, with the weights as its constants.

    "count" is of the detections above the report threshold. The weaker ones follow them.
    """
    per_row = math.ceil(math.sqrt(max(len(model.class_names), MOST_LEVELS)))
    spacing = max(model.image_size) + 1

    def suppress(boxes: Any, groups: Any, valid: Any, iou: float, count: int) -> tf.Tensor:
        # Each group's boxes move to a square of their own, so one NMS serves all. In a single row
        # of thousands of squares, float32 would round the coordinates.
        x, y = groups % per_row, groups // per_row
        moved = boxes + tf.cast(tf.stack([x, y, x, y], axis=-1), tf.float32) * spacing
        # Ranks stand in for the sorted scores, so that ties fall as in the model.
        ranks = tf.cast(valid, tf.float32) * np.arange(boxes.shape[1], 0, -1, dtype="float32")
        return tf.ensure_shape(format.suppress(moved, ranks, iou, count), [None, count])

    def detect(images: tf.Tensor) -> tuple[tf.Tensor, ...]:
        weights = [(variable, values[id(variable)]) for variable in model.network.variables]
        with (
            keras.StatelessScope(weights),
            cpu.for_any_machine(),
            loops.avoided(suppress),
            _in_plain_forms(model.network),
        ):
            best = model.shortlist(images)
        on_picture = reaches_picture(best["boxes"], images, model.resize)
        valid = on_picture & (best["scores"] > thresholds.score_threshold)
        limits = (thresholds.nms_threshold, model.max_detections)
        rows = suppress(best["boxes"], best["labels"], valid, *limits)
        return _outputs(best, rows, thresholds.report_threshold)

    values = {id(variable): variable.numpy() for variable in model.network.variables}
    images = tf.TensorSpec([format.BATCH_SIZE, *model.image_size, 3], tf.uint8, INPUT)
    return tf.function(detect, input_signature=[images], autograph=False)


def _outputs(best: dict[str, Any], rows: Any, report_threshold: float) -> tuple[tf.Tensor, ...]:
    """The shortlist's `rows`. A lookup takes many operations, so all columns share one."""
    labels = tf.cast(best["labels"], tf.float32)
    table = tf.concat([best["boxes"], best["scores"][..., None], labels[..., None]], axis=-1)
    found = rows >= 0
    kept = gather(table, tf.maximum(rows, 0))
    kept = tf.where(found[..., None], kept, [0.0, 0.0, 0.0, 0.0, 0.0, PADDING])
    boxes, scores, labels = kept[..., :4], kept[..., 4], tf.cast(kept[..., 5], tf.int32)
    reported = found & (scores > report_threshold)
    return boxes, scores, labels, tf.reduce_sum(tf.cast(reported, tf.int32), axis=1)


@contextmanager
def _in_plain_forms(network: keras.Model) -> Iterator[None]:
    """Keras writes some layers in operations that the runtimes are slow at, or lack in int8."""
    with ExitStack() as stack:
        for layer in layers_of(network):
            if form := _plain_form(layer):
                layer.call = partial(form, layer)
                stack.callback(delattr, layer, "call")
        yield


def _plain_form(layer: layers.Layer) -> Any:
    if type(layer) is layers.UpSampling2D:
        is_usual = (layer.interpolation, layer.data_format) == ("nearest", "channels_last")
        return _upsampled if is_usual else None
    if type(layer) is layers.Reshape:
        return _reshaped
    if type(layer) in (layers.Dense, FixedDense):
        return _as_convolution if layer.use_bias else None
    if type(layer) is layers.Rescaling:
        return _rescaled if np.ndim(layer.scale) == np.ndim(layer.offset) == 1 else None
    if type(layer) is layers.LayerNormalization:
        return _normalised if layer.center and layer.scale and not layer.rms_scaling else None
    return None


def _rescaled(layer: layers.Rescaling, images: tf.Tensor) -> tf.Tensor:
    """Row by row, since a runtime would otherwise loop over the three values of each pixel."""
    height, width, channels = images.shape[1:]
    scale, offset = (
        np.resize(v, width * channels).astype("f") for v in (layer.scale, layer.offset)
    )
    rows = tf.reshape(images, (-1, height, width * channels))
    return tf.reshape(rows * scale + offset, (-1, height, width, channels))


def _as_convolution(layer: layers.Dense, x: tf.Tensor, **_: Any) -> tf.Tensor:
    """A dense layer on maps as a 1x1 convolution, so that a runtime need not reorder them."""
    # tf2onnx drops a bias of zeros, and then takes the next scalar sum for the bias and fails.
    if x.shape.rank != 4 or not tf.get_static_value(layer.bias.value).any():
        return type(layer).call(layer, x)
    kernel = keras.ops.reshape(layer.kernel, (1, 1, *layer.kernel.shape))
    return layer.activation(tf.nn.bias_add(keras.ops.conv(x, kernel), layer.bias.value))


def _reshaped(layer: layers.Reshape, x: tf.Tensor) -> tf.Tensor:
    """With a constant shape. Keras's own would compute one in every call, for the batch size."""
    shape = layer.compute_output_shape(tuple(x.shape))[1:]
    return type(layer).call(layer, x) if None in shape else tf.reshape(x, (-1, *shape))


def _upsampled(layer: layers.UpSampling2D, maps: tf.Tensor) -> tf.Tensor:
    size = np.multiply(maps.shape[1:3], layer.size).astype("int32")
    return tf.raw_ops.ResizeNearestNeighbor(images=maps, size=size)


def _normalised(layer: layers.LayerNormalization, maps: tf.Tensor) -> tf.Tensor:
    if layer.axis != [maps.shape.rank - 1]:
        return type(layer).call(layer, maps)
    centred = maps - tf.reduce_mean(maps, -1, keepdims=True)
    variance = tf.reduce_mean(centred * centred, -1, keepdims=True)
    return centred * tf.math.rsqrt(variance + layer.epsilon) * layer.gamma.value + layer.beta.value
