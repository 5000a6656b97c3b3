"""Muon (Jordan et al., 2024) for convolutions and dense layers, and Adam for the other weights.

Keras's own Muon leaves every convolution to Adam.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kdet.ops.types import Tensor

STEP_RMS = 0.4  # of an update, in learning rates; Adam's is about half that
QUINTIC = (3.4445, -4.775, 2.0315)  # the published coefficients
ITERATIONS = 5
LEAST_SIDE = 16  # of a matrix; a depthwise kernel and most output layers are narrower
MOST_WORK = 20_000_000  # multiplications in one product; more would slow a step on a CPU
BETA_2, EPSILON = 0.999, 1e-7


def orthogonalized(matrix: Tensor) -> Tensor:
    """The same singular vectors with singular values near 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return ops.transpose(orthogonalized(ops.transpose(matrix)))
    x = matrix * ops.rsqrt(ops.sum(ops.square(matrix)) + 1e-20)
    a, b, c = QUINTIC
    for _ in range(ITERATIONS):
        gram = ops.matmul(x, ops.transpose(x))
        x = a * x + ops.matmul(b * gram + c * ops.matmul(gram, gram), x)
    return x


def suits_muon(shape: Sequence[int]) -> bool:
    """Whether a weight is a kernel that is neither too narrow nor too costly."""
    if len(shape) not in (2, 4):
        return False
    short, long = sorted((math.prod(shape[:-1]), shape[-1]))
    return min(shape[-2:]) >= LEAST_SIDE and short * short * long <= MOST_WORK


class MuonWithAdam(keras.optimizers.Optimizer):
    """Both share one learning rate, as in Liu et al. (2025), and one `momentum`."""

    def __init__(self, momentum: float = 0.9, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.momentum = momentum

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self.means = self.add_optimizer_variables(variables, "momentum")
        self.squares = [
            None if suits_muon(v.shape) else self.add_variable_from_reference(v, "velocity")
            for v in variables
        ]

    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        index = self._get_variable_index(variable)  # Keras has no public way to find this
        mean, square = self.means[index], self.squares[index]
        gradient = ops.cast(gradient, variable.dtype)
        self.assign_add(mean, (1 - self.momentum) * (gradient - mean))
        if square is None:
            ahead = self.momentum * mean + (1 - self.momentum) * gradient  # Nesterov's
            matrix = ops.reshape(ahead, (-1, variable.shape[-1]))
            scale = STEP_RMS * math.sqrt(max(matrix.shape))
            update = scale * ops.reshape(orthogonalized(matrix), variable.shape)
        else:
            self.assign_add(square, (1 - BETA_2) * (ops.square(gradient) - square))
            steps = ops.cast(self.iterations + 1, variable.dtype)
            unbiasing = ops.sqrt(1 - ops.power(BETA_2, steps)) / (
                1 - ops.power(self.momentum, steps)
            )
            update = unbiasing * mean / (ops.sqrt(square) + EPSILON)
        self.assign_sub(variable, ops.cast(learning_rate, variable.dtype) * update)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "momentum": self.momentum}
