"""LiteRT, formerly TensorFlow Lite: one picture at a time, with builtin operations only."""

import logging
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from kdet.padding import PADDING
from kdet.pipelines.portable.formats import METADATA_KEY
from kdet.pipelines.portable.litert_graph import Graph, Runner
from kdet.pipelines.portable.litert_int8 import quantizer as quantizer

BATCH_SIZE = 1


def suppress(boxes: Any, ranks: Any, iou: float, count: int) -> Any:
    import tensorflow as tf

    rows, kept = tf.raw_ops.NonMaxSuppressionV4(
        boxes=boxes[0],
        scores=ranks[0],
        max_output_size=count,
        iou_threshold=iou,
        score_threshold=0.5,
        pad_to_max_output_size=True,
    )
    return tf.where(tf.range(count) < kept, rows, PADDING)[None]


def converted(function: Any, description: str) -> bytes:
    import tensorflow as tf

    def is_news(record: logging.LogRecord) -> bool:
        return "trackable_obj" not in str(record.msg)  # which only a function with variables needs

    traced, log = function.get_concrete_function(), logging.getLogger("absl")
    log.addFilter(is_news)
    try:
        converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    finally:
        log.removeFilter(is_news)
    graph = Graph(converter.convert())
    graph.model.metadata.append(schema.MetadataT(METADATA_KEY, graph.buffer(description.encode())))
    return graph.finished()


class _Session(Runner):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)  # checks the file's structure first
        model, self.description = schema.Model.GetRootAs(content), None
        for entry in map(model.Metadata, range(model.MetadataLength())):
            if entry.Name() == METADATA_KEY.encode():
                self.description = model.Buffers(entry.Buffer()).DataAsNumpy().tobytes().decode()


def session(content: bytes) -> _Session:
    return _Session(content)
