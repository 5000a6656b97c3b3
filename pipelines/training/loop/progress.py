"""Training progress, on standard error and in the run's log file."""

import sys
from collections.abc import Mapping
from pathlib import Path

from tqdm import tqdm

from kdet.pipelines.training.loop.deadline import Deadline
from kdet.pipelines.training.loop.run_ahead import Stretch

ESTIMATE_AFTER = 1.0  # seconds of steps, not counting those that compile
STARVED_SHARE, STARVED_SECONDS = 0.2, 5.0  # of waiting for data; both together get a warning


def say(log_file: Path, line: str) -> None:
    tqdm.write(line, file=sys.stderr)
    log_file.parent.mkdir(exist_ok=True)
    with log_file.open("a", encoding="utf-8", errors="backslashreplace") as file:
        print(line, file=file)


class Progress:
    """The expected time, a line for each epoch and, on a terminal, a bar for the whole stage.

    Args:
        steps: In one epoch.
        done: Steps before a resume.
        validations: How many are still to come.
        deadline: If the clock ends the run, and not `epochs`.
    """

    def __init__(
        self,
        log_file: Path,
        epochs: int,
        steps: int,
        done: int,
        validations: int,
        deadline: Deadline | None = None,
    ) -> None:
        self.deadline = deadline
        self.log_file, self.epochs, self.steps = log_file, epochs, steps
        self.done = done
        self.validations, self.validation_seconds = validations, 0.0
        self.timed_steps, self.seconds, self.starved = 0, 0.0, 0.0
        self.has_estimated = self.has_warned = self.has_validated = False
        self.bar = tqdm(
            total=epochs * steps,
            initial=done,
            disable=None,
            leave=False,
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}% |{bar}| {desc}",
        )

    def stepped(self, stretch: Stretch, means: Mapping[str, float], is_timed: bool) -> None:
        if is_timed:
            self.timed_steps += len(stretch.losses)
            self.seconds += stretch.seconds
            self.starved += stretch.starved
        self.done += len(stretch.losses)
        if self.seconds >= ESTIMATE_AFTER:
            self._estimate()
        if not self.has_warned and self.starved > max(
            STARVED_SHARE * self.seconds, STARVED_SECONDS
        ):
            self.has_warned = True
            say(
                self.log_file,
                f"The device waits for data {self.starved / self.seconds:.0%} of the time. "
                "More cores, a faster disk or smaller image files would shorten the run",
            )
        if not self.bar.disable:
            self.bar.set_description_str(self._line(means), refresh=False)
            total = self.epochs * self.steps
            done = self.deadline.position.share * total if self.deadline else self.done
            self.bar.update(done - self.bar.n)

    def validated(self, seconds: float) -> None:
        self.validations -= 1
        if self.has_validated:  # the first one compiles
            self.validation_seconds = seconds
        self.has_validated = True

    def end_epoch(self, row: Mapping[str, float]) -> None:
        self._estimate()
        say(self.log_file, self._line(row))

    def close(self) -> None:
        self.bar.close()

    def _estimate(self) -> None:
        if self.timed_steps and not self.has_estimated:
            self.has_estimated = True
            pace = 1000 * self.seconds / self.timed_steps
            say(self.log_file, f"A step takes {pace:.0f} ms, so expect {self._left()} of training")

    def _left(self) -> str:
        if self.deadline:
            return tqdm.format_interval(self.deadline.seconds_left())
        pace = self.seconds / max(self.timed_steps, 1)
        steps = self.epochs * self.steps - self.done
        return tqdm.format_interval(pace * steps + self.validation_seconds * self.validations)

    def _line(self, row: Mapping[str, float]) -> str:
        epoch, width = (self.done - 1) // self.steps + 1, len(str(self.epochs))
        parts = [f"epoch {epoch}" if self.deadline else f"epoch {epoch:{width}}/{self.epochs}"]
        for name, value in row.items():
            # A part that this stage does not train has a loss of 0.
            if name.startswith("val_") or (value and name != "loss"):
                parts.append(f"{name} {value:.3f}")
        if self.seconds:
            parts += [f"data wait {self.starved / self.seconds:.0%}", f"{self._left()} left"]
        return "  ".join(parts)
