"""A schedule that follows the clock, for a run that is given `minutes`."""

import time

from kdet.pipelines.training.loop.checkpoint import Position
from kdet.pipelines.training.optimizer import make_schedule
from kdet.pipelines.training.settings import VALIDATIONS, TrainConfig

TICKS = 1000  # of the schedule, which stand in for steps
VALIDATING = 0.1  # the share of the time that validations before the last may take
WRITING_SECONDS = 4.0  # for the models, the report and the samples


class Deadline:
    """It moves `position.share` from 0 to 1 over the time that is left for steps.

    Args:
        began: The `time.monotonic()` at which this command began.
        steps: The most that the run may take. If they run out first, the schedule follows them.
        validation_steps: How many steps take as long as a validation, until one is measured.
    """

    def __init__(
        self,
        config: TrainConfig,
        position: Position,
        began: float,
        steps: int,
        validation_steps: float,
    ) -> None:
        assert config.minutes
        self.position, self.steps, self.validation_steps = position, steps, validation_steps
        self.began = began - position.seconds  # a resumed run has used some time already
        self.end = self.began + 60 * config.minutes
        self.schedule = make_schedule(
            config.model_copy(update={"warmup_steps": TICKS // 10}), TICKS
        )
        self.validations: list[float] = []  # the seconds of each
        self.validated_at = -1.0  # the share at the last one
        self.compiling = self.pace = self.predicting = 0.0

    def rate(self) -> float:
        return float(self.schedule(self.position.share * TICKS))

    def seconds_left(self) -> float:
        return max(self.end - time.monotonic(), 0.0)

    def is_up(self) -> bool:
        return self.position.share >= 1

    def stepped(self, steps: int, seconds: float, is_timed: bool) -> None:
        """Steps that compile are not timed, so that they do not use up the warm-up."""
        position = self.position
        position.seconds = time.monotonic() - self.began
        position.share = max(position.share, position.step / self.steps)
        if not is_timed:
            self.compiling = seconds
            return
        self.pace = seconds / steps
        left = self.seconds_left() - self._ending()
        position.share = 1 - (1 - position.share) * left / (left + seconds) if left > 0 else 1.0

    def wants_validation(self) -> bool:
        """At the end of an epoch."""
        is_due = self.position.share - self.validated_at >= 1 / VALIDATIONS
        spent = sum(self.validations[1:])  # the first is mostly compiling, which happens once
        another = self.validations[-1] if len(self.validations) > 1 else 0.0
        return is_due and spent + another <= VALIDATING * self.position.seconds

    def validated(self, seconds: float, on_norms: float) -> None:
        """`on_norms` of the `seconds` went into batch norm's statistics."""
        if not self.validations:
            self.predicting = seconds - on_norms
        self.validations.append(seconds)
        self.validated_at = self.position.share

    def _ending(self) -> float:
        """The seconds for the last validation and the report.

        The report compiles and predicts as the first validation did, and also draws samples.
        """
        if self.validations:
            return self.validations[-1] + 2.5 * self.predicting + WRITING_SECONDS
        return 3 * self.pace * self.validation_steps + self.compiling + WRITING_SECONDS
