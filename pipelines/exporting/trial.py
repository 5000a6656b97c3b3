"""Running a new export against its model, so that a converter's mistake is never shipped."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from keras import ops

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.pipelines.exporting.picture_extent import reaches_picture
from kdet.pipelines.inference.exports.description import Thresholds
from kdet.pipelines.inference.exports.portable import PortableModel

PIXELS, SCORE = 0.5, 1e-3  # by which a float export may differ
INT8_SCORE = 0.25  # by which the best score may differ in int8
LEAST_AGREEING = 0.9  # of the detections. Rounding can swap two proposals that tie
MOST_PICTURES = 4


class Trial:
    """The model's candidates for one picture, on which it finds something if one can be had.

    An export is compared with those and not with final boxes, since which of two near equals
    survives NMS is a matter of rounding.
    """

    def __init__(
        self, model: Detector, thresholds: Thresholds, pictures: np.ndarray | None
    ) -> None:
        self.low = thresholds.score_threshold
        for picture in _patterns(model) if pictures is None else pictures[:MOST_PICTURES]:
            with tf.device("CPU"):  # a recent GPU convolves in TF32, which is too coarse to compare
                found = model.candidates(ops.convert_to_tensor(picture[None], "float32"))
            boxes, self.scores = (ops.convert_to_numpy(values)[0] for values in found)
            if not np.isfinite(self.scores).all():
                raise InputError("the model's scores are not finite, so its training has failed")
            boxes = boxes.reshape(len(boxes), -1, 4).clip(0, model.image_size[::-1] * 2)
            self.picture, self.boxes = picture, np.broadcast_to(boxes, (*self.scores.shape, 4))
            # Only the shortlist can be detected.
            least = np.sort(self.scores, axis=None)[-model.max_candidates :][0]
            in_a_row = boxes.reshape(1, -1, 4).astype("float32")
            on_picture = reaches_picture(in_a_row, picture[None], model.resize).numpy()
            counts = (self.scores >= least) & on_picture.reshape(boxes.shape[:2])
            self.best = float(self.scores.max(initial=self.low, where=counts))
            if self.best > self.low:
                break

    def check_float(self, export: PortableModel) -> None:
        found = export.detect_on_canvas(self.picture)
        agreeing = 0
        for box, score, label in zip(*found, strict=True):
            alike = np.abs(self.scores[:, label] - score) <= SCORE
            agreeing += (np.abs(self.boxes[alike, label] - box).max(axis=1) <= PIXELS).any()
        is_best_kept = abs(found.scores.max(initial=self.low) - self.best) <= SCORE
        if not is_best_kept or agreeing < LEAST_AGREEING * len(found.scores):
            raise InputError(
                "the converted model gives other boxes than this one, so nothing was exported. "
                "If it has layers of your own, the converter may have changed one"
            )

    def check_int8(self, export: PortableModel) -> None:
        best = export.detect_on_canvas(self.picture).scores.max(initial=self.low)
        if not abs(best - self.best) <= INT8_SCORE:
            raise InputError(
                f"in int8, a picture's best score is {best:.2f} in place of {self.best:.2f}, so "
                "nothing was exported. Export without --int8"
            )


def _patterns(model: Detector) -> Iterator[np.ndarray]:
    """Coloured ellipses on noise, in which most detectors see a faint object."""
    rng, size = np.random.default_rng(0), np.array(model.image_size)
    places = np.indices(model.image_size).transpose(1, 2, 0) / size
    for _ in range(MOST_PICTURES):
        picture = np.full((*size, 3), rng.uniform(0, 215, 3))
        for radius in np.geomspace(0.4, 0.03, 24):
            offsets = (places - rng.random(2)) / (radius * rng.uniform(0.6, 1, 2))
            picture[np.square(offsets).sum(axis=-1) < 1] = rng.uniform(0, 215, 3)
        yield (picture + rng.uniform(0, 40, picture.shape)).astype("uint8")
