"""Starting steps ahead of the device, and reading their losses now and then."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kdet.ops.types import Tensor
from kdet.pipelines.training.loop.steps import Step

MOST_STEPS, MOST_SECONDS = 32, 0.5  # between readings


class Stretch(NamedTuple):
    """The steps between two readings."""

    losses: np.ndarray  # [steps, losses]
    seconds: float
    starved: float  # the seconds of those in which the device had no data


class RunAhead:
    def __init__(self, step: Step, batches: Iterator[Any]) -> None:
        self.step, self.batches = step, batches
        self.unread: list[Tensor] = []
        self.began = self.fed = self.waited = 0.0
        self.pace = MOST_SECONDS  # of a step

    def start_step(self) -> None:
        asked = time.perf_counter()
        if not self.unread:
            self.began, self.waited = asked, 0.0
        batch = next(self.batches)
        self.fed = time.perf_counter()
        self.waited += self.fed - asked
        self.unread.append(self.step(batch))

    def is_due(self) -> bool:
        """It goes by the last pace, since the host's clock says little about a device behind it."""
        return len(self.unread) >= MOST_STEPS or len(self.unread) * self.pace >= MOST_SECONDS

    def read(self) -> Stretch:
        """Wait for the steps that were started since the last reading. There must be one."""
        losses = np.array([np.asarray(vector) for vector in self.unread], "float64")
        self.unread, now = [], time.perf_counter()
        # While the host waits for data, the device may still have earlier steps to do. The time
        # since the last batch came is at least one step, and just that if the device had none.
        busy = len(losses) * (now - self.fed)
        seconds = now - self.began
        self.pace = seconds / len(losses)
        return Stretch(losses, seconds, min(self.waited, max(seconds - busy, 0.0)))
