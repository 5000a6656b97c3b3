"""This machine's NVIDIA cards as the driver sees them, and why the backend may not."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import keras

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA, DISPLAY = "0x10de", "0x03"  # the PCI vendor and class
PATIENCE = 60  # seconds, since a broken driver can hang whatever asks it

# For each backend: a program that looks for a GPU, and what to install.
_PROBES = {
    "tensorflow": (
        "import tensorflow as tf; tf.config.list_physical_devices('GPU')",
        "TensorFlow's CUDA libraries come with kdet's `cuda` extra, on Linux and WSL 2",
    ),
    "jax": (
        "import jax; jax.devices('cuda')",
        "JAX's CUDA libraries come with `pip install 'jax[cuda13]'`",
    ),
}
_COMPLAINT = re.compile(
    r"could not (load|find)|cannot dlopen|failed call|CUDA_ERROR|does not match|Error: ", re.I
)


class Card(NamedTuple):
    name: str
    mebibytes: int  # 0 if it shares the host's memory
    driver: str


@functools.cache
def _query() -> tuple[list[Card], str]:
    """The cards, or else the driver's complaint."""
    if shutil.which("nvidia-smi") is None:
        return [], "nvidia-smi was not found, so its driver is missing or out of reach"
    fields = "--query-gpu=name,memory.total,driver_version"
    succeeded, text = _output("nvidia-smi", fields, "--format=csv,noheader,nounits")
    if not succeeded:
        return [], " ".join(text.split())
    rows = re.findall(r"^(.+), (?:(\d+)|\[.*\]), (\S+)$", text, re.MULTILINE)
    return [Card(name, int(size or 0), driver) for name, size, driver in rows], ""


def cards() -> list[Card]:
    return _query()[0]


def unusable_card() -> str | None:
    """For a backend without a GPU: why, if there is a card that the user has not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    found, complaint = _query()
    if not found:
        return f"An NVIDIA card is present, but unusable: {complaint}" if _is_on_the_bus() else None
    # This process has passed the point where the backend says why, and has kept it quiet.
    program, remedy = _PROBES[keras.backend.backend()]
    talkative = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"}
    lines = _output(sys.executable, "-c", program, **talkative)[1].splitlines()
    reasons = [line.split("] ", 1)[-1].partition("; LD_LIBRARY_PATH")[0] for line in lines]
    reasons = [f"  {reason}" for reason in dict.fromkeys(reasons) if _COMPLAINT.search(reason)]
    opening = f"{found[0].name} is present, with driver {found[0].driver}, but unusable:"
    return "\n".join([opening, *reasons, remedy])


def _is_on_the_bus() -> bool:
    return any(
        (device / "vendor").read_text().startswith(NVIDIA)
        and (device / "class").read_text().startswith(DISPLAY)
        for device in PCI_DEVICES.glob("*")
    )


def _output(*command: str, **environment: str) -> tuple[bool, str]:
    """Whether it succeeded, and all that it printed."""
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | environment,
            timeout=PATIENCE,
        )
    except (subprocess.TimeoutExpired, OSError) as error:
        return False, f"{type(error).__name__}: {error}"
    return done.returncode == 0, done.stdout + done.stderr
