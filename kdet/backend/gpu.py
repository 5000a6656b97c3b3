"""Setting up the backend for a GPU, and naming the device that it uses."""

import functools
import hashlib
import importlib.metadata
import os
import shutil
from contextlib import suppress

import keras
import tensorflow as tf

from kdet.backend import processor
from kdet.backend.nvidia import cards
from kdet.storage.cache import cache_folder

COMPILED_CACHE = "compiled-1"
LEAST_FREE_BYTES = 2 << 30
_TF_CACHE_FLAG = "--tf_xla_persistent_cache_directory"


@functools.cache
def set_up_devices() -> None:
    """Take GPU memory as it is needed, and keep compiled steps for later commands.

    The user's own settings win. So does a backend that has started, which has read these already.
    """
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if cards():
        with suppress(OSError):  # as in a container without a home folder
            _keep_compiled_steps()
    if keras.backend.backend() != "tensorflow":  # TensorFlow then only reads and suppresses
        with suppress(RuntimeError):
            tf.config.set_visible_devices([], "GPU")


def _keep_compiled_steps() -> None:
    backend = importlib.import_module(keras.backend.backend())
    # TensorFlow's own key holds nothing but the program.
    libraries = sorted(
        f"{package.name} {package.version}"
        for package in importlib.metadata.distributions()
        if str(package.name).startswith(("nvidia", "jax", "tensorflow"))
    )
    settings = [os.getenv(name) for name in ("CUDA_VISIBLE_DEVICES", "XLA_FLAGS")]
    machine = repr((libraries, settings, cards(), processor.name()))
    folder = cache_folder(COMPILED_CACHE) / hashlib.sha256(machine.encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    # TensorFlow fails a step whose compilation it cannot store.
    if not os.access(folder, os.W_OK) or shutil.disk_usage(folder).free < LEAST_FREE_BYTES:
        return
    if backend is not tf:
        if backend.config.jax_compilation_cache_dir is None:
            backend.config.update("jax_compilation_cache_dir", str(folder))
    elif _TF_CACHE_FLAG not in (flags := os.environ.get("TF_XLA_FLAGS", "")):
        quoted = str(folder).replace("\\", "\\\\").replace('"', '\\"')
        os.environ["TF_XLA_FLAGS"] = f'{flags} {_TF_CACHE_FLAG}="{quoted}"'.strip()


def gpu_names() -> list[str]:
    """Of those that the backend can use."""
    if keras.backend.backend() == "jax":
        devices = importlib.import_module("jax").devices()
        return [device.device_kind for device in devices if device.platform == "gpu"]
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return [gpu.get("device_name", "GPU") for gpu in details]


def device_name() -> str:
    if names := gpu_names():
        return " and ".join(dict.fromkeys(names))
    return f"the CPU ({processor.name()}, {os.cpu_count()} cores)"
