"""The table of portable formats, and what the module of each supplies."""

import importlib
import os
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from kdet.errors import InputError

if TYPE_CHECKING:  # `kdet --help` reads the table
    import numpy as np

INPUT = "images"
OUTPUTS = ("boxes", "scores", "labels", "count")
METADATA_KEY = "kdet"
MOST_THREADS = 8


class Session(Protocol):
    """An opened file. Any exception in opening or running it means that it is damaged."""

    description: str | None  # what its metadata has under `METADATA_KEY`

    def __call__(self, images: "np.ndarray") -> "list[np.ndarray]":
        """The `OUTPUTS` for a batch of one. Only one thread calls at a time."""


class FormatModule(Protocol):
    BATCH_SIZE: int | None  # None for any

    def suppress(self, boxes: Any, ranks: Any, iou: float, count: int) -> Any:
        """NMS in TensorFlow operations that become the runtime's own: rows [B, count], then -1.

        `ranks` [B, N] count down from N, and are 0 for the `boxes` [B, N, 4] that take no part.
        """

    def converted(self, function: Any, description: str) -> bytes:
        """A file from a `tf.function` without variables, which takes `INPUT` to `OUTPUTS`."""

    def quantizer(self, content: bytes, images: "Iterable[np.ndarray]") -> Callable[[float], bytes]:
        """Calibrates on batches of one. The result gives the int8 file for a `float_share`."""

    def session(self, content: bytes) -> Session: ...


class Format(NamedTuple):
    name: str  # for `--format`, and of the extra that installs its packages
    suffix: str
    module: str  # in this package
    runtime: str  # the package that runs it
    converters: tuple[str, ...] = ()  # the further packages that write it

    @property
    def file_name(self) -> str:
        return f"model{self.suffix}"

    def for_running(self) -> FormatModule:
        if not _is_installed(self.runtime):
            raise InputError(f"a {self.suffix} file needs its runtime: pip install {self.runtime}")
        return cast(FormatModule, importlib.import_module(f"{__package__}.{self.module}"))

    def for_writing(self) -> FormatModule:
        if not all(map(_is_installed, (self.runtime, *self.converters))):
            raise InputError(f"this format needs an extra: pip install 'kdet[{self.name}]'")
        return self.for_running()


_ROWS = (
    Format("litert", ".tflite", "litert_file", "ai-edge-litert"),
    Format("onnx", ".onnx", "onnx_file", "onnxruntime", ("onnx", "tf2onnx")),
)
PORTABLE = {row.name: row for row in _ROWS}
FORMAT_NAMES = ("savedmodel", *PORTABLE, "darknet")  # all that `kdet export` writes


def thread_count() -> int:
    """One for each core that this process may use. More than a few gain nothing on one image."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_THREADS)


def _is_installed(package: str) -> bool:
    return find_spec(package.replace("-", "_")) is not None
