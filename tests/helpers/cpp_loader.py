"""Runs a SavedModel through TensorFlow's C++ loader and session, as TF Serving does.

`run` starts this file as a script, in a process that imports neither kdet nor TensorFlow.
"""

import ctypes
import importlib.util
import pickle
import subprocess
import sys
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

TYPES = {1: np.dtype("float32"), 3: np.dtype("int32"), 4: np.dtype("uint8"), 7: np.dtype(object)}
STRING_BYTES = 24  # the size of a TF_TString


def meta_graph(folder):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    (graph,) = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
    return graph


def run(folder, requests):
    """For each (signature, {input: array}), {output: array}, or the message of its error."""
    signatures = meta_graph(folder).signature_def
    calls = [
        (
            {signatures[name].inputs[key].name: array for key, array in inputs.items()},
            {key: tensor.name for key, tensor in signatures[name].outputs.items()},
        )
        for name, inputs in requests
    ]
    command = [sys.executable, "-I", __file__, folder]
    done = subprocess.run(command, input=pickle.dumps(calls), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


class Port(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


class Session:
    def __init__(self, folder):
        wheel = Path(importlib.util.find_spec("tensorflow").origin).parent
        self.library = ctypes.CDLL(wheel / "libtensorflow_cc.so.2")
        self.status, self.graph = self.c("NewStatus"), self.c("NewGraph")
        options, tags = self.c("NewSessionOptions"), (c_char_p * 1)(b"serve")
        arguments = (options, None, str(folder).encode(), tags, 1, self.graph, None, self.status)
        self.session = self.c("LoadSessionFromSavedModel", *arguments)
        assert not self.error(), self.error()

    def c(self, name, *arguments, gives=c_void_p):
        function = getattr(self.library, f"TF_{name}")
        function.restype = gives
        result = function(*arguments)
        return c_void_p(result) if gives is c_void_p else result

    def error(self):
        return self.c("Message", self.status, gives=c_char_p).decode()

    def run(self, feeds, fetches):
        values = (c_void_p * len(feeds))(*map(self.tensor, feeds.values()))
        results = (c_void_p * len(fetches))()
        inputs = (self.ports(feeds), values, len(feeds))
        outputs = (self.ports(fetches.values()), results, len(fetches))
        self.c("SessionRun", self.session, None, *inputs, *outputs, None, 0, None, self.status)
        return self.error() or dict(zip(fetches, map(self.array, results), strict=True))

    def ports(self, names):
        ports = [
            Port(self.c("GraphOperationByName", self.graph, operation.encode()), int(index))
            for operation, index in (name.split(":") for name in names)
        ]
        return (Port * len(ports))(*ports)

    def tensor(self, array):
        code = next(code for code, dtype in TYPES.items() if dtype == array.dtype)
        size = c_size_t(array.size * STRING_BYTES if array.dtype == object else array.nbytes)
        tensor = self.c(
            "AllocateTensor", code, (c_int64 * array.ndim)(*array.shape), array.ndim, size
        )
        data = self.c("TensorData", tensor).value
        if array.dtype != object:
            ctypes.memmove(data, array.tobytes(), array.nbytes)
            return tensor
        for n, text in enumerate(array.flat):
            self.c("StringInit", string := c_void_p(data + n * STRING_BYTES))
            self.c("StringCopy", string, text, c_size_t(len(text)))
        return tensor

    def array(self, address):
        tensor = c_void_p(address)
        dtype = TYPES[self.c("TensorType", tensor, gives=c_int)]
        rank = self.c("NumDims", tensor, gives=c_int)
        shape = [self.c("Dim", tensor, axis, gives=c_int64) for axis in range(rank)]
        data, count = self.c("TensorData", tensor).value, int(np.prod(shape))
        if dtype.kind != "O":
            return np.ndarray(shape, dtype, ctypes.string_at(data, count * dtype.itemsize))
        texts = [
            ctypes.string_at(
                self.c("StringGetDataPointer", string),
                self.c("StringGetSize", string, gives=c_size_t),
            )
            for string in (c_void_p(data + n * STRING_BYTES) for n in range(count))
        ]
        return np.array(texts, object).reshape(shape)


if __name__ == "__main__":
    session = Session(sys.argv[1])
    pickle.dump([session.run(*call) for call in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
    assert not {"kdet", "keras", "tensorflow"} & set(sys.modules)
