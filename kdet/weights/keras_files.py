"""Opening a `.keras` file, without taking far more memory than its weights need."""

import json
import math
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras

from kdet.detectors.yolo.base import Yolo
from kdet.errors import InputError
from kdet.networks.darknet.sections import trace_shapes
from kdet.sizes import check_size
from kdet.weights.darknet_cfg import MAX_VALUES

MAX_CONFIG_BYTES = 256 << 20
SPARE_VALUES = 1 << 22  # that a network may have beyond one for each byte of its weights
MAX_COMPRESSION = 4  # that is believed of weights. Keras itself does not compress them
MAX_LEVEL = 16

_DAMAGE = (OSError, LookupError, TypeError, ValueError, ArithmeticError, RuntimeError)
_one_at_a_time = threading.RLock()


def load_keras(path: Path) -> keras.Model:
    """The uncompiled model in a local file."""
    if not path.is_file():
        raise InputError(f"{path}: no such model file")
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise InputError(f"{path}: not a .keras model file, or a damaged one")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.getinfo("config.json").file_size > MAX_CONFIG_BYTES:
                raise InputError(f"its config is larger than {MAX_CONFIG_BYTES >> 20} MB")
            json.loads(archive.read("config.json"), object_hook=_checked)
            stated = sum(
                e.file_size for e in archive.infolist() if e.filename == "model.weights.h5"
            )
        with _weights_up_to(min(stated, MAX_COMPRESSION * path.stat().st_size) + SPARE_VALUES):
            model = keras.saving.load_model(path, compile=False)
        if isinstance(model, Yolo):
            _check_maps(model)
    except (*_DAMAGE, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: cannot load the model: {_reason(error)}") from error
    return model


def _checked(entry: dict[str, Any]) -> dict[str, Any]:
    """One object of the config. kdet's own are checked before any constructor sees them."""
    is_ours = str(entry.get("registered_name") or entry.get("class_name")).startswith("kdet>")
    if is_ours and isinstance(settings := entry.get("config"), dict):
        for name, value in settings.items():
            check_size(name, _plain(value))
        for section in _plain(settings.get("sections", ())):
            if dict(section).get("level", 0) > MAX_LEVEL:
                raise InputError(f"a backbone has no level {section['level']}")
    return entry


def _plain(value: Any) -> Any:
    """A list for Keras's form of a tuple or an array."""
    kind = value.get("class_name") if isinstance(value, dict) else None
    if kind == "__tuple__":
        return value["config"]
    return value["config"]["value"] if kind == "__numpy__" else value


@contextmanager
def _weights_up_to(values: int) -> Iterator[None]:
    """Within, this thread's layers may make weights of that many values in all.

    Keras allocates all that a config describes before it looks at the stored weights, and it has
    no hook in between. Every layer makes its weights with `add_weight`, so they are counted there.
    """
    thread, made = threading.get_ident(), 0

    def counted(layer: keras.layers.Layer, *arguments: Any, **options: Any) -> Any:
        nonlocal made
        if threading.get_ident() == thread:
            shape = arguments[0] if arguments else options.get("shape")
            made += abs(math.prod(int(side) for side in shape or ()))
            if made > values:
                raise InputError("its config describes a far larger network than its weights fill")
        return add_weight(layer, *arguments, **options)

    with _one_at_a_time:
        add_weight, keras.layers.Layer.add_weight = keras.layers.Layer.add_weight, counted
        try:
            yield
        finally:
            keras.layers.Layer.add_weight = add_weight


def _check_maps(model: Yolo) -> None:
    """Upsampling and padding make maps large without any weights."""
    for size in {model.image_size, model.training_sizes()[-1]}:
        if sum(math.prod(shape) for _, shape in trace_shapes(model.sections, size)) > MAX_VALUES:
            raise InputError(f"the layers' outputs pass {MAX_VALUES:,} values for one image")


def _reason(error: BaseException) -> str:
    """Keras wraps an error once for each object that it was building, so look for kdet's own."""
    inner: BaseException | None = error
    while inner is not None and not isinstance(inner, InputError):
        inner = inner.__context__
    return str(inner or error).partition("\n")[0].partition("Full object config")[0]
