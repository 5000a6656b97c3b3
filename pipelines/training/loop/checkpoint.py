"""Everything that it takes to go on with one stage of a run."""

import json
import zipfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.storage.atomic import replacing
from kdet.storage.reading import FileError, reading

FORMAT_VERSION = 1


@dataclass
class Position:
    """The data order, the schedule, the image size and the best score all follow from this."""

    step: int = 0  # updates so far
    losses: dict[str, float] = field(default_factory=dict)  # summed over the epoch so far
    history: list[dict[str, float]] = field(default_factory=list)  # a row for each ended epoch
    finished: bool = False  # the weights are then the final ones, and the optimizer is gone
    seconds: float = 0.0  # of a run's `minutes` that are used
    share: float = 0.0  # of such a run's schedule that is done
    input_means: list[list[float]] = field(default_factory=list)  # see `centring`


class Snapshot:
    """A copy of the variables on the host, which can be saved while training goes on.

    It is taken while the device is idle. From a busy GPU, each variable would wait for a step.
    """

    def __init__(self, model: Detector, position: Position) -> None:
        self.step = position.step
        self.header = json.dumps({"format_version": FORMAT_VERSION, **asdict(position)})
        self.arrays = {name: value.numpy() for name, value in _variables(model, position).items()}

    def save(self, path: Path, previous: Path | None = None) -> None:
        """The file that is at `path` moves to `previous`, to fall back on."""
        check_finite(self.arrays.values(), self.step)
        if previous is not None:
            previous.unlink(missing_ok=True)  # first, so that there are never three
        with replacing(path) as place:
            np.savez(place, header=self.header, **self.arrays)
            if previous is not None and path.exists():
                path.replace(previous)


class DivergenceError(InputError):
    def __init__(self, what: str, step: int) -> None:
        remedy = "go on with --resume and a lower --learning-rate"
        super().__init__(f"{what} not finite at step {step}; {remedy}")
        self.step = step


def check_finite(weights: Iterable[np.ndarray], step: int) -> None:
    if not all(np.isfinite(weight).all() for weight in weights):
        raise DivergenceError("the weights are", step)


def restore_checkpoint(path: Path, model: Detector) -> Position:
    """`model` needs a built optimizer."""
    with reading(path, "checkpoint", zipfile.BadZipFile, EOFError), np.load(path) as arrays:
        header = json.loads(arrays["header"].item())
        if (version := header.pop("format_version")) > FORMAT_VERSION:
            raise FileError(path, f"has format version {version}; upgrade kdet to open it")
        position = Position(**header)
        variables = _variables(model, position)
        # Another kind of device may train in another precision, with or without a loss scale.
        if any(not name.startswith(("loss_scale", "header")) for name in variables.keys() ^ arrays):
            raise FileError(path, "its variables are not those of this model and optimizer")
        for name in variables.keys() & arrays:
            variables[name].assign(arrays[name])
    return position


def _variables(model: Detector, position: Position) -> dict[str, keras.Variable]:
    """By place, since Keras numbers the names of layers anew in each process."""
    groups = {"model": model.variables}  # random state included
    if not position.finished:
        optimizer = model.optimizer
        inner: Any = getattr(optimizer, "inner_optimizer", optimizer)
        groups["optimizer"] = inner.variables
        groups["loss_scale"] = optimizer.variables[: -len(inner.variables)]
    return {
        f"{group}.{number}": variable
        for group, variables in groups.items()
        for number, variable in enumerate(variables)
    }
