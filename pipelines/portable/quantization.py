"""Which operations of a graph run in int8, and at what scales. It is the same for every format.

The layers that give the logits and box values compute in float, and so do decoding, NMS, and
operations without a good int8 form, such as normalisation.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

LEAST_PACKED = 4096  # values; from this size, a float layer's kernel is stored in int8 too

Name = Any  # whatever identifies a tensor in the format


class Kind(Enum):
    WEIGHTED = auto()  # a convolution or dense layer with a constant kernel
    MOVING = auto()  # its output holds values of its one input, so both have one scale
    ELEMENTWISE = auto()  # a sum or an activation that the runtime has in int8
    CHOOSING = auto()  # a sort or NMS, which marks where decoding ends
    OTHER = auto()


class Step(NamedTuple):
    kind: Kind
    inputs: Sequence[Name]  # without constants
    outputs: Sequence[Name]


class Scale(NamedTuple):
    """A value is `step * (code - zero)`, with codes from 0 to 255."""

    step: float
    zero: int


class Plan(NamedTuple):
    steps: set[int]  # those that run in int8, by their places
    scales: dict[Name, Scale]  # of their inputs and outputs


# For each calibration image, the values of the named tensors.
Observer = Callable[[list[Name]], Iterable[Sequence[np.ndarray]]]


class Planner:
    """Calibrates once, and then gives plans. `steps` are in an order in which they can run."""

    def __init__(self, steps: Sequence[Step], observe: Observer) -> None:
        self.steps = steps
        possible = list(_in_int8(steps, _decoding(steps)))
        names = list(dict.fromkeys(name for place in possible for name in _tensors(steps[place])))
        self.scales = dict(zip(names, _scales(observe(names)), strict=True)) if names else {}
        for step in (steps[place] for place in possible if steps[place].kind is Kind.MOVING):
            self.scales[step.outputs[0]] = self.scales[step.inputs[0]]

    def plan(self, float_share: float) -> Plan:
        """With that share of the layers in float too: the first, whose errors travel furthest."""
        layers = [place for place, step in enumerate(self.steps) if step.kind is Kind.WEIGHTED]
        in_float = _decoding(self.steps).union(layers[: math.ceil(float_share * len(layers))])
        return Plan(set(_in_int8(self.steps, in_float)), self.scales)


def kernel_codes(
    kernel: np.ndarray, axis: int, most: int = 127, window: tuple[int, int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """int8 codes from -`most` to `most`, and the step of each output channel along `axis`.

    `window` names the axes of the height and the width, if the kernel is a convolution's.
    """
    others = tuple(n for n in range(kernel.ndim) if n != axis)
    reach = np.abs(kernel).max(axis=others, keepdims=True)
    # The floor keeps the bias of a channel without weights within 32 bits.
    steps = (np.maximum(reach, 1e-4 * (reach.max() or 1.0)) / most).astype("float32")
    exact = kernel / steps
    codes = _keeping_sums(exact, window) if window and kernel.ndim == 4 else np.round(exact)
    return codes.clip(-most, most).astype("int8"), steps.ravel()


def _keeping_sums(exact: np.ndarray, window: tuple[int, int]) -> np.ndarray:
    """Round so that each window's sum is right too, as in SQuant (Guo et al., 2022).

    Neighbouring cells of a map are alike, so a window's errors add up. The values nearest to
    halfway go the other way, until they cancel.
    """
    windows = np.moveaxis(exact, window, (-2, -1))
    values = windows.reshape(*windows.shape[:-2], -1)
    codes = np.round(values)
    excess = np.round((codes - values).sum(axis=-1, keepdims=True))
    ranks = (np.sign(excess) * (values - codes)).argsort(stable=True).argsort()
    codes -= np.sign(excess) * (ranks < np.abs(excess))
    return np.moveaxis(codes.reshape(windows.shape), (-2, -1), window)


def bias_codes(bias: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return np.round(bias.astype(float) / steps).clip(-(2**30), 2**30).astype("int32")


def _tensors(step: Step) -> list[Name]:
    return [*step.inputs, *step.outputs]


def _decoding(steps: Sequence[Step]) -> set[int]:
    """The steps on the way to a sort or NMS, from the last layer before it."""
    places: set[int] = set()
    needed: set[Hashable] = set()
    for place, step in reversed(list(enumerate(steps))):
        if step.kind is Kind.CHOOSING or needed.intersection(step.outputs):
            places.add(place)
            if step.kind is not Kind.WEIGHTED:
                needed.update(step.inputs)
    return places


def _in_int8(steps: Sequence[Step], in_float: set[int]) -> Iterator[int]:
    """The layers that are not `in_float`, and the steps whose inputs are then in int8 already."""
    coded: set[Hashable] = set()
    for place, step in enumerate(steps):
        follows = step.kind in (Kind.MOVING, Kind.ELEMENTWISE) and coded.issuperset(step.inputs)
        if (follows or step.kind is Kind.WEIGHTED) and place not in in_float:
            coded.update(step.outputs)
            yield place


def _scales(images: Iterable[Sequence[np.ndarray]]) -> Iterator[Scale]:
    """From the mean of the images' extremes. The extremes of all would waste codes on outliers."""
    extremes = [[(x.min(initial=0), x.max(initial=0)) for x in values] for values in images]
    for low, high in np.mean(extremes, axis=0).tolist():
        step = float(np.float32((high - low) / 255)) or 1.0
        yield Scale(step, round(-low / step))
