"""The optimizer's moving average of the weights, for a run's validation and for `fit`."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kdet.detectors.base import Detector
from kdet.pipelines.training.loop.norms import NormStatistics

NORM_BATCHES = 16  # of training images, from which the averaged weights get their statistics


def take_average(model: Detector, target: Detector) -> None:
    """Give `target` the averaged weights of `model`. It is a copy of `model`, or `model` itself."""
    twins = dict(zip(map(id, model.variables), target.variables, strict=True))
    for variable in model.variables:
        twins[id(variable)].assign(variable.value)
    model.optimizer.finalize_variable_values([twins[id(w)] for w in model.trainable_weights])
    for twin in twins.values():  # JAX shares the step's buffers, and predicting frees them
        twin.assign(ops.copy(twin.value))


class AveragedWeights(keras.callbacks.Callback):
    """Puts the average in the model from a validation to the next epoch, and when `fit` ends.

    So the callbacks that save or keep the best weights get those that were measured.

    Args:
        batches: A `tf.data.Dataset` of training batches `(x, y)`, for batch norm's statistics.
    """

    def __init__(self, batches: Any) -> None:
        super().__init__()
        self.batches = batches.take(NORM_BATCHES)
        self.latest: list[np.ndarray] | None = None  # the weights that training goes on from

    def on_train_begin(self, logs: Any = None) -> None:
        self.norms, self.latest = NormStatistics(self.model, self.model), None

    def on_test_begin(self, logs: Any = None) -> None:
        if self.latest is None:
            self.latest = self.model.get_weights()
            take_average(self.model, self.model)
            if self.norms.statistics:
                self.norms.measure(self.batches.as_numpy_iterator())

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.latest is not None:
            self.model.set_weights(self.latest)
            self.latest = None

    def on_train_end(self, logs: Any = None) -> None:
        take_average(self.model, self.model)  # Keras's own has left shared buffers on JAX
        self.on_test_begin()
