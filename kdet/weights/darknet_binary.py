"""Darknet's .weights files: a header, then bare float32 values in the order of the layers."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from kdet.errors import InputError
from kdet.networks.darknet.graph import layer_name
from kdet.networks.darknet.sections import Section, trace_shapes
from kdet.storage.reading import reading

_STATISTICS = ("gamma", "moving_mean", "moving_variance")


class Stored(NamedTuple):
    """One array of the file."""

    section: int
    layer: str
    variable: str
    shape: tuple[int, ...]  # in the file
    axes: tuple[int, ...] = (0,)  # the transposition to Keras's order


def layout(
    sections: Sequence[Section], size: Sequence[int], transposed: bool = False
) -> Iterator[Stored]:
    """A file's arrays in order. The oldest files hold their dense matrices `transposed`."""
    for index, (before, after) in enumerate(trace_shapes(sections, size)):
        section = sections[index]
        name, vector = layer_name(index, section), after[-1:]
        normalised = section.get("batch_normalize")
        window = (section.get("size", 0),) * 2
        if section["type"] == "convolutional":
            for variable in ("beta", *_STATISTICS) if normalised else ("bias",):
                yield Stored(index, name, variable, vector)
            shape = (*vector, before[2] // section["groups"], *window)
            yield Stored(index, name, "kernel", shape, (2, 3, 1, 0))
        elif section["type"] == "connected":
            norm, inputs = f"{name}_norm", math.prod(before)
            layer, bias = (norm, "beta") if normalised else (name, "bias")
            yield Stored(index, layer, bias, vector)
            if transposed:
                yield Stored(index, name, "kernel", (inputs, *vector), (0, 1))
            else:
                yield Stored(index, name, "kernel", (*vector, inputs), (1, 0))
            if normalised:
                yield from (Stored(index, norm, variable, vector) for variable in _STATISTICS)
        elif section["type"] == "local":
            yield Stored(index, name, "bias", (*vector, *after[:2]), (1, 2, 0))
            yield Stored(index, name, "kernel", (*after, before[2], *window), (0, 1, 4, 5, 3, 2))


class WeightsFile:
    """A file whose length has been checked against `sections`, before any network is built.

    A `partial` one, such as darknet53.conv.74, may end after any whole layer.
    """

    def __init__(
        self, path: Path, sections: Sequence[Section], size: Sequence[int], partial: bool = False
    ) -> None:
        with reading(path, "Darknet weights"):
            if path.stat().st_size < 16:
                raise ValueError("the header is missing")
            major, minor, _ = np.fromfile(path, "<i4", 3).tolist()
            wide_counter = major * 10 + minor >= 2 and major < 1000 and minor < 1000
            self.path, self.start = path, 20 if wide_counter else 16
            length = path.stat().st_size

        wanted = list(layout(sections, size, transposed=major > 1000 or minor > 1000))
        counts = itertools.accumulate(math.prod(array.shape) for array in wanted)
        ends = [self.start + 4 * count for count in counts]
        self.arrays = [array for array, end in zip(wanted, ends, strict=True) if end <= length]
        sizes = f"it has {length:,} bytes, and the network takes {ends[-1]:,}"
        if length > ends[-1]:
            raise InputError(f"{path}: longer than the network's weights: {sizes}")
        if length < ends[-1]:
            cut = wanted[len(self.arrays)].section
            whole = self.arrays and self.arrays[-1].section < cut and length in ends
            if not (whole and partial):
                place = f"{'before' if whole else 'inside'} layer {cut} [{sections[cut]['type']}]"
                raise InputError(f"{path}: the weights end {place}: {sizes}")

    def load_into(self, network: keras.Model, skip: Collection[str] = ()) -> None:
        layers = {layer.name: layer for layer in network.layers if layer.name not in skip}
        with self.path.open("rb") as file:
            file.seek(self.start)
            for array in self.arrays:
                values = np.fromfile(file, "<f4", math.prod(array.shape)).reshape(array.shape)
                if not np.isfinite(values).all():
                    where = f"{self.path}: layer {array.section}"
                    raise InputError(f"{where} has weights that are not numbers")
                if array.layer in layers:  # a layer that feeds no head is not in the network
                    variable = getattr(layers[array.layer], array.variable)
                    variable.assign(values.transpose(array.axes))


def write_weights(
    path: Path,
    network: keras.Model,
    sections: Sequence[Section],
    size: Sequence[int],
    changed: Mapping[str, Mapping[str, np.ndarray]],
) -> None:
    """`changed` has weights, by layer and name, to write in place of the network's."""
    layers = {layer.name: layer for layer in network.layers}
    with path.open("wb") as file:
        file.write(np.array([0, 2, 0, 0, 0], "<i4").data)  # version 0.2.0, and no images seen
        for array in layout(sections, size):
            file_order = np.argsort(array.axes)
            if array.layer in changed:
                values = changed[array.layer][array.variable].transpose(file_order)
            elif array.layer in layers:
                values = getattr(layers[array.layer], array.variable).numpy().transpose(file_order)
            else:
                values = np.ones(array.shape)
            # NumPy's `tofile` would not say that the disk is full.
            file.write(np.ascontiguousarray(values, "<f4").data)
