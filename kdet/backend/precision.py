"""Which precision to train in, and switching a network to it."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras

from kdet.backend import cpu, processor
from kdet.errors import InputError

PRECISIONS = ("float32", "mixed_bfloat16", "mixed_float16")


def resolved(precision: str) -> str:
    """Turn "auto" into Keras's global policy if that is mixed, or else this machine's fastest."""
    if precision in PRECISIONS:
        return precision
    if precision != "auto":
        raise InputError(f"unknown precision {precision!r}; use auto, {', '.join(PRECISIONS)}")
    if cpu.is_exporting.get():
        return "float32"
    if (chosen := keras.config.dtype_policy().name).startswith("mixed"):
        return chosen
    if (capability := _gpu_capability()) is not None:
        if capability >= 8:
            return "mixed_bfloat16"
        return "mixed_float16" if capability >= 7 else "float32"
    fast = keras.backend.backend() == "tensorflow" and processor.has_fast_bfloat16()
    return "mixed_bfloat16" if fast else "float32"


def _gpu_capability() -> float | None:
    """The first GPU's CUDA compute capability: 0 for other makes, `None` without a GPU."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        for gpu in tf.config.get_visible_devices("GPU"):
            return tf.config.experimental.get_device_details(gpu).get("compute_capability", [0])[0]
    elif keras.backend.backend() == "jax":
        import jax

        if (device := jax.devices()[0]).platform == "gpu":
            capability = str(getattr(device, "compute_capability", ""))
            return float(capability) if capability[:1].isdigit() else 0
    return None


def set_policy(model: keras.Model, precision: str) -> None:
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            set_policy(layer, precision)
        else:
            layer.dtype_policy = precision


@contextmanager
def computing_in(model: keras.Model, precision: str) -> Iterator[None]:
    """Trace a float32 `model` in `precision`.

    Keras keeps a dtype in each layer, and one network both trains in bfloat16 and predicts in
    float32. So the layers change for the length of a trace.
    """
    if precision == "float32":
        yield
        return
    set_policy(model, precision)
    try:
        yield
    finally:
        set_policy(model, "float32")
