"""Training progress on standard error."""

import sys
import time
from typing import Any

import keras
from tqdm import tqdm


class Progress(keras.callbacks.Callback):
    """A line for each epoch and, on a terminal, a bar for the whole run."""

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        self.total = self.params["epochs"] * self.params["steps"]
        self.started: tuple[float, int] | None = None
        self.done = self.ended = 0
        self.pace = 0.0
        self.bar = tqdm(
            total=self.total,
            disable=None,
            leave=False,
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}% |{bar}| {desc}",
        )

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self.epoch = epoch
        if self.ended == 1:  # the first validation includes compilation
            self.started = time.monotonic(), self.done

    def on_train_batch_end(self, batch: int, logs: dict[str, Any]) -> None:
        self.done = self.epoch * self.params["steps"] + batch + 1
        self.started = self.started or (time.monotonic(), self.done)  # and so does the first step
        since, steps = self.started
        self.pace = (time.monotonic() - since) / max(self.done - steps, 1)
        if not self.bar.disable:
            self.bar.set_description_str(self._line(logs), refresh=False)
            self.bar.update(self.done - self.bar.n)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        self.done, self.ended = (epoch + 1) * self.params["steps"], self.ended + 1
        tqdm.write(self._line(logs), file=sys.stderr)

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self.bar.close()

    def _line(self, logs: dict[str, Any]) -> str:
        # A part that this stage does not train has a loss of 0.
        names = (*(name for name in self.model.loss_names if logs[name]), "val_AP", "val_AP50")
        figures = "  ".join(f"{name} {float(logs[name]):.3f}" for name in names if name in logs)
        left = tqdm.format_interval(self.pace * (self.total - self.done))
        epochs = str(self.params["epochs"])
        return f"epoch {self.epoch + 1:{len(epochs)}}/{epochs}  {figures}  {left} left"
