"""Claiming a folder for a training run, and keeping its best and last model."""

import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import keras

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.pipelines.files import unused_path
from kdet.reading import StrPath

log = logging.getLogger(__name__)


@contextmanager
def new_run_folder(out: StrPath | None, model: str) -> Iterator[Path]:
    """`out`, which must be new or empty, or else runs/<model>, runs/<model>-2, ...

    A run that fails before it has a model clears up, so that the same command can be run again.
    """
    folder = unused_path(Path("runs", model)) if out is None else Path(out)
    existed = folder.exists()
    if existed and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: already exists; choose another --out, or delete it")
    folder.mkdir(parents=True, exist_ok=existed)
    (folder / "config.yaml").touch(exist_ok=False)  # no second run can take the folder now
    try:
        yield folder
    except BaseException:
        if not (folder / "last.keras").exists():
            for name in ("data", "logs"):
                shutil.rmtree(folder / name, ignore_errors=True)
            for name in ("config.yaml", "history.csv"):
                (folder / name).unlink(missing_ok=True)
            if not existed:
                with suppress(OSError):
                    folder.rmdir()
        raise


class KeepBestAndLast(keras.callbacks.Callback):
    """Saves after each validation, and stops after `patience` of them without a better AP.

    The files hold no optimizer state, which would make them four times as large.
    """

    def __init__(self, model: Detector, folder: Path, patience: int) -> None:
        super().__init__()
        self.uncompiled = type(model).from_config(model.get_config())
        self.folder = folder
        self.patience = patience
        self.best = -1.0
        self.waited = 0

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if not math.isfinite(logs["loss"]):
            raise InputError(f"the loss diverged in epoch {epoch + 1}; lower learning_rate")
        if "val_AP" not in logs:
            return
        self.uncompiled.network.set_weights(self.model.network.get_weights())
        partial = self.folder / "partial.keras"
        self.uncompiled.save(partial)
        last = partial.replace(self.folder / "last.keras")
        # Until something is detected, later is better and there is no plateau to stop on.
        if logs["val_AP"] > self.best or self.best == 0:
            self.best, self.waited = logs["val_AP"], 0
            shutil.copyfile(last, partial)
            partial.replace(self.folder / "best.keras")
        else:
            self.waited += 1
        if self.patience and self.waited >= self.patience:
            log.info("Stopping early: no better AP in %d validations", self.waited)
            self.model.stop_training = True
