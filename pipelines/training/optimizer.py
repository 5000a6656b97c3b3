"""The optimizer and learning-rate schedule of a training run."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kdet.backend import cpu
from kdet.muon import MuonWithAdam
from kdet.ops.types import Tensor
from kdet.pipelines.training.settings import TrainConfig

FINAL_RATE = 0.02  # of the peak, at the end of the cosine
DROP = 0.1


class WarmupSteps(keras.optimizers.schedules.LearningRateSchedule):
    """The papers' schedule: a linear warm-up, then a tenth of the rate at each of `drop_steps`."""

    def __init__(self, peak: float, warmup_steps: int, drop_steps: list[int]) -> None:
        self.peak = peak
        self.warmup_steps = warmup_steps
        self.drop_steps = drop_steps

    def __call__(self, step: Tensor) -> Tensor:
        step = ops.cast(step, "float32")
        drops = ops.sum(ops.cast(step >= ops.array(self.drop_steps, "float32"), "float32"))
        warm = ops.minimum((step + 1) / max(self.warmup_steps, 1), 1.0)
        return self.peak * warm * ops.power(DROP, drops)

    def get_config(self) -> dict[str, Any]:
        return dict(vars(self))


class _Optimizer(keras.optimizers.Optimizer):
    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """Clipping, decay, the update and the average, in one pass over each weight."""
        update, values = super().apply, sum(math.prod(state.shape) for state in self.variables)
        cpu.fused(lambda: update(grads, trainable_variables), values)

    @property
    def ema_momentum(self) -> Tensor:
        """Early on, the average spans a tenth of the steps so far. It would lag far behind."""
        step = ops.cast(self.iterations, "float32")
        return ops.minimum(step / (step + 10), self.final_ema_momentum)

    @ema_momentum.setter
    def ema_momentum(self, value: float) -> None:
        self.final_ema_momentum = value


class SGD(_Optimizer, keras.optimizers.SGD): ...


class AdamW(_Optimizer, keras.optimizers.AdamW): ...


class Muon(_Optimizer, MuonWithAdam): ...


def make_schedule(config: TrainConfig, total_steps: int) -> Callable[[Any], Tensor]:
    """From a step to its learning rate. `config` must be `completed`."""
    peak, warmup = config.learning_rate, config.warmup_steps
    assert peak is not None and warmup is not None
    if config.schedule == "steps":
        return WarmupSteps(peak, warmup, config.drop_steps)
    return keras.optimizers.schedules.CosineDecay(
        peak / max(warmup, 1),
        max(total_steps - warmup, 1),
        alpha=FINAL_RATE,
        warmup_target=peak,
        warmup_steps=max(warmup, 1),
    )


def make_optimizer(config: TrainConfig, total_steps: int) -> keras.optimizers.Optimizer:
    """`config` must be `completed`. With `minutes`, the rate is a variable that the loop sets."""
    decay = config.weight_decay
    assert decay is not None
    common = {
        "learning_rate": 0.0 if config.minutes else make_schedule(config, total_steps),
        "global_clipnorm": config.clip_norm or None,
        "use_ema": config.average_weights,
        # The average spans about a twentieth of the run, so short runs forget their start too.
        "ema_momentum": min(max(1 - 20 / total_steps, 0.0), 0.9998),
    }
    if config.optimizer == "sgd":
        # Keras decays outside the momentum. The papers' L2 builds up inside it, this much.
        decay /= 1 - config.momentum
        optimizer = SGD(momentum=config.momentum, weight_decay=decay, **common)
    elif config.optimizer == "muon":
        optimizer = Muon(momentum=config.momentum, weight_decay=decay, **common)
    else:
        optimizer = AdamW(beta_1=config.momentum, weight_decay=decay, **common)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta", "slow-"])
    return optimizer
