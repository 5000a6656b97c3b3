"""Writing an export on Keras's TensorFlow backend, whichever this process has."""

import json
import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

import keras

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.factory import load_model

log = logging.getLogger(__name__)

Writer = Callable[[Detector, Path], None]


def on_tensorflow(write: Writer) -> Writer:
    """A process has one Keras backend, and only TensorFlow's gives stock TensorFlow operations."""
    return write if keras.backend.backend() == "tensorflow" else partial(_in_new_process, write)


def _in_new_process(write: Writer, model: Detector, folder: Path) -> None:
    """The backends' own output is hidden, so kdet's messages come back through a file."""
    model.save(folder.with_suffix(".keras"))
    done = subprocess.run(
        [sys.executable, "-m", __name__, str(folder)],
        input=pickle.dumps(write),
        env={**os.environ, "KERAS_BACKEND": "tensorflow"},
        capture_output=True,
    )
    if done.returncode:
        trace = done.stderr.decode(errors="replace")
        raise RuntimeError(f"exporting on the TensorFlow backend failed:\n{trace}")
    outcome = json.loads(folder.with_suffix(".json").read_text())
    for level, message in outcome["messages"]:
        log.log(level, "%s", message)
    if outcome["refusal"] is not None:
        raise InputError(outcome["refusal"])


def _as_new_process(write: Writer, folder: Path) -> None:
    logger, kept = logging.getLogger("kdet"), BufferingHandler(sys.maxsize)
    logger.setLevel(logging.INFO)
    logger.addHandler(kept)
    refusal = None
    try:
        write(load_model(folder.with_suffix(".keras")), folder)
    except InputError as error:
        refusal = str(error)
    messages = [(record.levelno, record.getMessage()) for record in kept.buffer]
    folder.with_suffix(".json").write_text(json.dumps({"messages": messages, "refusal": refusal}))


if __name__ == "__main__":
    _as_new_process(pickle.load(sys.stdin.buffer), Path(sys.argv[1]))
