"""Claiming a folder for a training run, and keeping its best and last model."""

import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import keras

from kdet.cache import replacing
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
            for file in (folder / "config.yaml", *folder.glob("history*.csv")):
                file.unlink(missing_ok=True)
            if not existed:
                with suppress(OSError):
                    folder.rmdir()
        raise


def save_as(model: Detector, folder: Path, first: str, *others: str) -> None:
    """Each file is replaced only by a whole one."""
    with replacing(folder / first) as place:
        model.save(place)
    for name in others:
        with replacing(folder / name) as place:
            shutil.copyfile(folder / first, place)


class StopOnDivergence(keras.callbacks.Callback):
    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if not math.isfinite(logs["loss"]):
            raise InputError(f"the loss diverged in epoch {epoch + 1}; lower learning_rate")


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
        if "val_AP" not in logs:
            return
        self.uncompiled.network.set_weights(self.model.network.get_weights())
        # Until something is detected, later is better and there is no plateau to stop on.
        if logs["val_AP"] > self.best or self.best == 0:
            self.best, self.waited = logs["val_AP"], 0
            save_as(self.uncompiled, self.folder, "last.keras", "best.keras")
        else:
            self.waited += 1
            save_as(self.uncompiled, self.folder, "last.keras")
        if self.patience and self.waited >= self.patience:
            log.info("Stopping early: no better AP in %d validations", self.waited)
            self.model.stop_training = True
