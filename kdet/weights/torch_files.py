"""The files of `torch.save`, read without torch and without running any code from them.

A file is a pickle, in which each tensor is a view of a storage, and the bytes of those storages.
Since PyTorch 1.6 these are members of a zip archive. Before, they followed one another.
"""

import functools
import inspect
import io
import math
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from kdet.errors import InputError
from kdet.storage.reading import StrPath

WRAPPERS = ("model", "state_dict", "model_state_dict")  # where training scripts keep the tensors
LEGACY_HEADER = (0x1950A86A20F9469CFC6C, 1001)  # a magic number and a version

# NumPy has no bfloat16, so its bits are read as an integer.
_NUMPY_TYPES = {
    "DoubleStorage": "f8",
    "FloatStorage": "f4",
    "HalfStorage": "f2",
    "BFloat16Storage": "u2",
    "LongStorage": "i8",
    "IntStorage": "i4",
    "ShortStorage": "i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "u1",
    "UntypedStorage": "u1",
}


class _Storage(NamedTuple):
    kind: str  # a key of `_NUMPY_TYPES`
    key: str
    length: int

    def byte_count(self) -> int:
        return self.length * np.dtype(_NUMPY_TYPES[self.kind]).itemsize


class _View(NamedTuple):
    """A tensor. Its offset and strides count values, not bytes."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Archive(NamedTuple):
    content: Any
    read: Callable[[_Storage], bytes]
    byte_order: str = "<"


def read_checkpoint(path: StrPath) -> dict[str, np.ndarray]:
    """A file's `state_dict` as float32 arrays, which may share memory and are not to be changed."""
    if not Path(path).is_file():
        raise InputError(f"{path}: no such checkpoint file")
    with open(path, "rb") as file:
        try:
            is_zip = file.read(4) == b"PK\x03\x04"
            file.seek(0)
            archive = _open_zip(file) if is_zip else _open_legacy(file)
            views = _state_dict(archive.content)
            if views is not None:
                return _arrays(views, archive, Path(path).stat().st_size)
        except Exception as error:  # a damaged pickle can raise nearly anything
            reason = " ".join(str(error).split())[:200] or type(error).__name__
            raise InputError(
                f"{path}: damaged, or holds more than tensors ({reason}). "
                "Save the model with torch.save(model.state_dict(), FILE)"
            ) from error
    raise InputError(f"{path}: not a state_dict, nor has one under {', '.join(WRAPPERS)}")


def _open_zip(file: IO[bytes]) -> _Archive:
    members = zipfile.ZipFile(file)
    names = members.namelist()
    folder = names[0].partition("/")[0]
    order = f"{folder}/byteorder"
    big_endian = order in names and members.read(order) == b"big"
    return _Archive(
        _Unpickler(io.BytesIO(members.read(f"{folder}/data.pkl"))).load(),
        lambda storage: members.read(f"{folder}/data/{storage.key}"),
        ">" if big_endian else "<",
    )


def _open_legacy(file: IO[bytes]) -> _Archive:
    if any(_Unpickler(file).load() != expected for expected in LEGACY_HEADER):
        raise ValueError("torch.save did not write it")
    _Unpickler(file).load()  # about the machine, which does not affect the format
    unpickler = _Unpickler(file)
    content = unpickler.load()
    starts = {}
    for key in _Unpickler(file).load():
        storage = unpickler.storages[key]
        if int.from_bytes(file.read(8), "little") != storage.length:
            raise ValueError(f"storage {key} has the wrong length")
        starts[key] = file.tell()
        file.seek(storage.byte_count(), io.SEEK_CUR)

    def read(storage: _Storage) -> bytes:
        file.seek(starts[storage.key])
        return file.read(storage.byte_count())

    return _Archive(content, read)


def _state_dict(content: Any) -> dict[str, _View] | None:
    if isinstance(content, dict):
        content = next((content[key] for key in WRAPPERS if key in content), content)
    if not isinstance(content, dict) or not all(isinstance(v, _View) for v in content.values()):
        return None
    # DistributedDataParallel puts "module." before every key.
    return {str(key).removeprefix("module."): view for key, view in content.items()}


def _arrays(views: dict[str, _View], archive: _Archive, file_size: int) -> dict[str, np.ndarray]:
    """Only the storages of `views` are read, so an optimizer's state costs nothing."""

    @functools.cache
    def values_of(storage: _Storage) -> np.ndarray:
        stored = archive.read(storage)
        if len(stored) != storage.byte_count():
            raise ValueError(f"storage {storage.key} has the wrong length")
        values = np.frombuffer(stored, archive.byte_order + _NUMPY_TYPES[storage.kind])
        if storage.kind == "BFloat16Storage":  # the upper half of a float32
            return (values.astype("uint32") << 16).view("float32")
        return values.astype("float32", copy=False)

    arrays = {}
    for name, view in views.items():
        numbers = (view.offset, *view.shape, *view.strides)
        if not all(isinstance(n, int) and n >= 0 for n in numbers):
            raise ValueError(f"{name} has an impossible offset, shape or stride")
        if math.prod(view.shape) > file_size:  # a stride of 0 repeats a value any number of times
            raise ValueError(f"{name} is larger than the file")
        arrays[name] = _viewed(name, view, values_of(view.storage))
    return arrays


def _viewed(name: str, view: _View, values: np.ndarray) -> np.ndarray:
    if 0 in view.shape:
        return np.empty(view.shape, "float32")
    steps = zip(view.shape, view.strides, strict=True)
    if view.offset + sum((side - 1) * stride for side, stride in steps) >= len(values):
        raise ValueError(f"{name} reaches past the end of its storage")
    strides = [stride * values.itemsize for stride in view.strides]
    return np.ndarray(view.shape, "float32", values, view.offset * values.itemsize, strides)


class _Unused:
    """Takes the place of data that kdet has no use for, such as a training script's arguments."""

    def __init__(self, *_arguments: Any) -> None:
        pass

    def __setstate__(self, _state: Any) -> None:
        pass


def _tensor(
    storage: _Storage,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    _requires_grad: bool = False,
    _hooks: Any = None,
    pending: Any = None,
) -> _View | _Unused:
    """`pending` marks a tensor that torch has yet to negate or conjugate. No weight has it."""
    return _Unused() if pending else _View(storage, offset, shape, strides)


def _parameter(tensor: _View, *_training_state: Any) -> _View:
    return tensor


def _tensor_with_attributes(_rebuild: Any, _type: Any, arguments: Any, _state: Any) -> Any:
    return _tensor(*arguments)


# All that a file may name, and what it gets in its place. Nothing is imported for it.
_ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch.storage.UntypedStorage": "UntypedStorage",
    **{f"{module}.{kind}": kind for module in ("torch", "torch.cuda") for kind in _NUMPY_TYPES},
}
_UNUSED_NAMES = {
    "__builtin__": ("bytearray", "bytes", "complex", "set"),
    "builtins": ("bytearray", "bytes", "complex", "set"),
    "_codecs": ("encode",),
    "argparse": ("Namespace",),
    "collections": ("Counter",),
    "pathlib": ("PosixPath", "WindowsPath"),
    "pathlib._local": ("PosixPath", "WindowsPath"),
    "numpy": ("dtype", "ndarray"),
    "numpy.core.multiarray": ("_reconstruct", "scalar"),
    "numpy._core.multiarray": ("_reconstruct", "scalar"),
    "torch": (
        "Size", "Tensor", "device", "bfloat16", "float16", "float32", "float64", "bool",
        "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    ),
    "torch._utils": ("_rebuild_tensor_v3",),  # for types that no detector's weights have
}  # fmt: skip


class _Unpickler(pickle.Unpickler):
    """Reads the next pickle of `file`, and leaves the file at its end."""

    def __init__(self, file: IO[bytes]) -> None:
        start = file.tell()
        for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
            # pickle would make room for every object up to this number, which can take gigabytes.
            if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > count:
                raise ValueError("its objects are misnumbered")
        length = file.tell() - start
        file.seek(start)
        super().__init__(io.BytesIO(file.read(length)), encoding="latin1")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if name in _UNUSED_NAMES.get(module, ()):
            return _Unused
        if f"{module}.{name}" not in _ALLOWED:
            raise ValueError(f"it asks for {module}.{name}")
        found = _ALLOWED[f"{module}.{name}"]
        # A pickle can set attributes of what it gets, so it never gets kdet's own functions.
        return (lambda *arguments: found(*arguments)) if inspect.isfunction(found) else found

    def persistent_load(self, reference: Any) -> _Storage:
        tag, kind, key, _device, length, *part = reference
        # Before PyTorch 0.4, a storage could itself be a part of another.
        if tag != "storage" or kind not in _NUMPY_TYPES or any(part):
            raise ValueError("it has an unknown kind of storage")
        return self.storages.setdefault(key, _Storage(kind, key, length))
