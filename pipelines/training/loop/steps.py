"""The training step on one device, on either backend. Calling it does not wait for the device.

`train_on_batch` resets the metrics eagerly and fetches each loss, so the device would stand idle
while the host prepares the next step.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import keras
from keras import ops

from kdet.detectors.base import Detector
from kdet.detectors.multi_scale import SizeSwitch
from kdet.ops.types import Tensor
from kdet.pipelines.training.optimizer import make_optimizer
from kdet.pipelines.training.settings import TrainConfig

ON_DEVICE = 2  # batches that are sent to the device before their step


class Step(Protocol):
    def placed(self, batches: Any) -> Iterator[Any]:
        """What to call this with, from a `tf.data.Dataset` of `(x, y)`. It is sent ahead."""

    def __call__(self, batch: Any) -> Tensor:
        """Start one update. Its result is a vector in the order of `loss_names`."""

    def set_rate(self, rate: float) -> None:
        """For an optimizer without a schedule."""

    def sync(self) -> None:
        """Make the variables of the model and its optimizer valid, until the next call."""


def loss_names(model: Detector) -> tuple[str, ...]:
    return ("loss", *model.loss_names)


def loss_vector(model: Detector, logs: Mapping[str, Tensor]) -> Tensor:
    return ops.stack([logs[name] for name in loss_names(model)])


def for_each_size(model: Detector, new_step: Callable[[], Any]) -> Callable[..., Any]:
    """A step or, with multi-scale, a switch among steps that tells the model its size."""
    if not model.multi_scale:
        return new_step()
    model.train_function = SizeSwitch(model.training_sizes(), new_step)
    return model.train_function


def compile_for(model: Detector, config: TrainConfig, total_steps: int) -> None:
    """`config` must be `completed`."""
    is_chosen = config.xla is not None and keras.backend.backend() == "tensorflow"
    optimizer = make_optimizer(config, total_steps)
    model.compile(optimizer, jit_compile=config.xla if is_chosen else "auto")


def step_for(model: Detector) -> Step:
    """`model` must be compiled, and its optimizer built."""
    return JaxStep(model) if keras.backend.backend() == "jax" else TensorFlowStep(model)


def tensorflow_step(model: Detector) -> Any:
    """A `tf.function` from `x` and `y` to the losses."""
    import tensorflow as tf

    def step(x: Any, y: Any) -> Tensor:
        model.reset_metrics()
        return loss_vector(model, model.train_step((x, y)))

    return tf.function(step, jit_compile=model.jit_compile, autograph=False)


def prefetched(batches: Any, device: str) -> Iterator[Any]:
    import tensorflow as tf

    if not device.endswith("CPU:0"):  # where tf.data runs
        batches = batches.apply(tf.data.experimental.prefetch_to_device(device, ON_DEVICE))
    return iter(batches)


class TensorFlowStep:
    def __init__(self, model: Detector) -> None:
        self.model = model
        self.device = model.weights[0].value.device
        self.function = for_each_size(model, lambda: tensorflow_step(model))

    def placed(self, batches: Any) -> Iterator[Any]:
        return prefetched(batches, self.device)

    def __call__(self, batch: Any) -> Tensor:
        return self.function(*batch)

    def set_rate(self, rate: float) -> None:
        self.model.optimizer.learning_rate = rate

    def sync(self) -> None:
        """The step assigns to the variables themselves."""


def _jax_variables(model: Detector) -> tuple[list[keras.Variable], ...]:
    return model.trainable_variables, model.non_trainable_variables, model.optimizer.variables


def jax_state(model: Detector) -> tuple[list[Tensor], ...]:
    return tuple([variable.value for variable in group] for group in _jax_variables(model))


def jax_step(model: Detector) -> Any:
    """A jitted function from the state, `x` and `y` to the losses and the next state."""
    import jax

    def step(state: tuple[list[Tensor], ...], x: Any, y: Any) -> tuple[Tensor, Any]:
        metrics = [ops.zeros(total.shape, total.dtype) for total in model.metrics_variables]
        logs, (*updated, _) = model.train_step((*state, metrics), (x, y))
        return loss_vector(model, logs), tuple(map(list, updated))

    return jax.jit(step, donate_argnums=0)


class JaxStep:
    """It holds the state between steps, and each step reuses the buffers of the last."""

    def __init__(self, model: Detector) -> None:
        self.model, self.state = model, jax_state(model)
        self.function = for_each_size(model, lambda: jax_step(model))

    def placed(self, batches: Any) -> Iterator[Any]:
        """`batches` may also be any iterable of NumPy batches."""
        import jax

        if hasattr(batches, "as_numpy_iterator"):
            batches = batches.as_numpy_iterator()
        sent: deque[Any] = deque()
        for batch in batches:
            sent.append(jax.device_put(batch))
            if len(sent) == ON_DEVICE:
                yield sent.popleft()
        yield from sent

    def __call__(self, batch: Any) -> Tensor:
        losses, self.state = self.function(self.state, *batch)
        return losses

    def set_rate(self, rate: float) -> None:
        optimizer = self.model.optimizer
        optimizer.learning_rate = rate
        place = list(map(id, optimizer.variables)).index(id(optimizer.learning_rate))
        self.state[2][place] = optimizer.learning_rate.value

    def sync(self) -> None:
        for variables, values in zip(_jax_variables(self.model), self.state, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
