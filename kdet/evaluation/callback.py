"""Validation mAP during `model.fit` and `model.evaluate`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from operator import itemgetter
from typing import Any

import keras
import numpy as np
from keras.tree import map_structure

from kdet.errors import InputError
from kdet.evaluation.class_tree import lifted
from kdet.evaluation.metrics import find_metric, warn_of_low_cap
from kdet.evaluation.types import Detections, Truth, box_areas
from kdet.ops.batch_checks import check_batch

ARRAY_BATCH_SIZE = 8
LOGGED = ("AP", "AP50", "AP_all", "AP50_all")


class MeanAveragePrecision(keras.callbacks.Callback):
    """Adds "val_AP" and "val_AP50" to the epoch's logs. List it before callbacks that read them.

    If an image has over 100 objects of a class, "coco" also adds "val_AP_all" and "val_AP50_all",
    which count every detection. Monitor those then, since COCO's own figures stop at 100.

    Args:
        data: Batches `(x, y)` that can be iterated again and again, or one tuple `(x, y)` of
            arrays. An "extent" [B, 2] in `y`, the height and width that a letterboxed picture
            covers, clips its detections.
        metric: "coco", "voc07" or "voc".
        every: Epochs between validations. The first and the last are always validated.
    """

    def __init__(self, data: Any, metric: str = "coco", every: int = 1) -> None:
        super().__init__()
        self.data = data
        self.metric = find_metric(metric)
        self.every = every
        self.most_objects = 0  # in one image

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if logs is not None and is_due(epoch, self.every, self.params["epochs"]):
            known = self.most_objects
            logs.update(self.measure(self.model))
            if self.most_objects > known:
                warn_of_low_cap(self.most_objects, self.model.max_detections)

    def measure(self, model: keras.Model) -> dict[str, float]:
        pairs: list[tuple[Truth, Detections]] = []
        rows = 0
        for x, y in _batches(self.data):
            check_batch(x, y, len(model.class_names))
            # A short last batch is filled up with repeats, since each new shape is a compilation.
            rows = max(rows, len(y["labels"]))
            pairs += _unpad(y, model.predict_on_batch(_filled(x, rows)))
        if not pairs:
            raise InputError("the validation data is empty, or a generator that is used up")
        truths, detections = zip(*pairs, strict=True)
        return self.figures(model, truths, detections)

    def figures(
        self, model: keras.Model, truths: Sequence[Truth], detections: Sequence[Detections]
    ) -> dict[str, float]:
        self.most_objects = max(int(truth.ordinary.sum()) for truth in truths)
        found = lifted(detections, truths, model.parents, model.nms_threshold)
        figures = self.metric(truths, found, model.class_names)
        return {f"val_{name}": figures[name] or 0.0 for name in LOGGED if name in figures}


def with_average_precision(
    callbacks: Any,
    model: keras.Model,
    data: Any,
    batch_size: int | None,
    steps: int | None,
    figures: dict[str, float],
) -> Any:
    """The `callbacks` of `evaluate`, after one that puts AP in its logs and in `figures`.

    It goes first, since another may swap the weights back at the end.
    """
    is_list = isinstance(callbacks, keras.callbacks.CallbackList)  # as `fit` passes them
    others = callbacks.callbacks if is_list else keras.tree.flatten(callbacks or [])
    if isinstance(data, Iterator) or any(isinstance(c, MeanAveragePrecision) for c in others):
        return callbacks

    if steps is not None:  # they count Keras's batches, of 32 by default
        batch_size = batch_size or 32

    def measure(logs: dict[str, Any]) -> None:
        batches = islice(_batches(data, batch_size), steps)
        for name, value in MeanAveragePrecision(batches).measure(model).items():
            logs[name.removeprefix("val_")] = figures[name.removeprefix("val_")] = value

    every = [keras.callbacks.LambdaCallback(on_test_end=measure), *others]
    return keras.callbacks.CallbackList(every) if is_list else every


def _batches(data: Any, size: int | None = None) -> Iterable[tuple[Any, Mapping[str, Any]]]:
    """`size` is for a tuple of arrays."""
    if isinstance(data, keras.utils.PyDataset):
        return map(data.__getitem__, range(data.num_batches) if data.num_batches else count())
    if not (isinstance(data, tuple) and isinstance(data[-1], Mapping)):
        return data
    size = size or ARRAY_BATCH_SIZE
    starts = range(0, len(data[1]["labels"]), size)
    cuts = (itemgetter(slice(start, start + size)) for start in starts)
    return (map_structure(cut, data) for cut in cuts)


def deciding_score(logs: Mapping[str, float]) -> float:
    """The figure to choose a model by: the AP of every detection, where that is not COCO's."""
    return logs.get("val_AP_all", logs["val_AP"])


def is_due(epoch: int, every: int, epochs: int) -> bool:
    return epoch % every == 0 or epoch + 1 >= epochs


def _filled(x: Any, rows: int) -> Any:
    return map_structure(lambda part: np.take(np.asarray(part), range(rows), 0, mode="wrap"), x)


def _unpad(
    y: Mapping[str, Any], output: Mapping[str, np.ndarray]
) -> Iterator[tuple[Truth, Detections]]:
    y = {key: np.asarray(values) for key, values in y.items()}
    unflagged = np.zeros(y["labels"].shape, bool)
    crowd, difficult = (y.get(flag, unflagged).astype(bool) for flag in ("crowd", "difficult"))
    for n, (boxes, labels) in enumerate(zip(y["boxes"], y["labels"].astype(int), strict=True)):
        truth = Truth(boxes, labels, crowd[n], difficult[n], box_areas(boxes))
        found = Detections(output["boxes"][n], output["scores"][n], output["labels"][n])
        if "extent" in y:
            found = found._replace(boxes=np.minimum(found.boxes, np.tile(y["extent"][n][::-1], 2)))
        yield truth.select(labels >= 0), found.select(box_areas(found.boxes) > 0)
