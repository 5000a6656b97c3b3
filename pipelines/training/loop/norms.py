"""Batch norm's statistics for averaged weights.

Training gathers them for its own latest weights, and the average of those gives other activations.
"""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from kdet.backend import compiling
from kdet.detectors.base import Detector
from kdet.detectors.multi_scale import resized
from kdet.networks.backbones.layer_graph import layers_of
from kdet.networks.conv_norm import ConvNorm
from kdet.ops.types import Batch, Tensor


class NormStatistics:
    """Those of `copy` that training changes in `model`, which has the same layers."""

    def __init__(self, model: Detector, copy: Detector) -> None:
        self.copy, self.variables, self.jit_compile = copy, copy.variables, model.jit_compile
        self.statistics = [
            (weight, twin.momentum)
            for norm, twin in zip(_norms(model.network), _norms(copy.network), strict=True)
            if norm.trainable
            and not getattr(norm, "frozen_norm", False)  # Keras's has no such flag
            for weight in (twin.moving_mean, twin.moving_variance)
        ]

    def measure(self, batches: Iterable[Any]) -> None:
        """Gather them anew from batches `(x, y)`, without augmentation."""
        count = 0
        for weight, _ in self.statistics:
            weight.assign(np.zeros(weight.shape, "float32"))
        for batch in batches:
            count += 1
            values = compiling.run(self._after, batch)  # JAX leaves the variables as they were
            for (weight, _), value in zip(self.statistics, values, strict=True):
                weight.assign(value)
        for weight, momentum in self.statistics:  # a moving average from 0 lacks this share
            weight.assign(weight.numpy() / (1 - momentum**count))

    def _after(self, batch: Any) -> list[Tensor]:
        self.copy.loss_terms(resized(Batch.from_xy(*batch), self.copy.image_size), training=True)
        return [ops.copy(weight.value) for weight, _ in self.statistics]


def _norms(network: keras.Model) -> list[Any]:
    kinds = ConvNorm | keras.layers.BatchNormalization
    return [layer for layer in layers_of(network) if isinstance(layer, kinds)]
