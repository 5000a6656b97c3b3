"""Writing an export on Keras's TensorFlow backend, whichever this process has."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.factory import load_model

Writer = Callable[[Detector, Path], None]

_REFUSED = 3  # the exit status for an `InputError`, whose message is the last line printed


def on_tensorflow(write: Writer) -> Writer:
    """A process has one Keras backend, and only TensorFlow's gives stock TensorFlow operations."""
    return write if keras.backend.backend() == "tensorflow" else partial(_in_new_process, write)


def _in_new_process(write: Writer, model: Detector, folder: Path) -> None:
    model.save(file := folder.with_suffix(".keras"))
    done = subprocess.run(
        [sys.executable, "-m", __name__, str(file), str(folder)],
        input=pickle.dumps(write),
        env={**os.environ, "KERAS_BACKEND": "tensorflow"},
        capture_output=True,
    )
    if done.returncode == _REFUSED:
        raise InputError(done.stdout.decode().splitlines()[-1])
    if done.returncode:
        trace = done.stderr.decode(errors="replace")
        raise RuntimeError(f"exporting on the TensorFlow backend failed:\n{trace}")


if __name__ == "__main__":
    try:
        pickle.load(sys.stdin.buffer)(load_model(sys.argv[1]), Path(sys.argv[2]))
    except InputError as error:
        print(error)
        sys.exit(_REFUSED)
