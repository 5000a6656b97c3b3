"""Which operations of a graph run in int8, and at what scales. It is the same for every format.

Three things stay in float: the layers that give the logits and box values, with all that follows
them; operations without a good int8 form, such as normalisation; and any operation on a tensor
whose channels differ so much in range that one scale would wipe out the quiet ones.
"""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

log = logging.getLogger(__name__)

MOST_NOISE = 0.01  # the variance that rounding may add to a tensor's channels, as a mean share
LEAST_PACKED = 16_384  # values; a float layer's kernel of this size is still stored in int8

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


# For each calibration image, the values of the named tensors, with channels last.
Observer = Callable[[list[Name]], Iterable[Sequence[np.ndarray]]]


def planned(steps: Sequence[Step], observe: Observer) -> Plan:
    """`steps` are in an order in which they can run."""
    decoding = _decoding(steps)
    possible = list(_joined(steps, lambda place: place not in decoding))
    names = list(dict.fromkeys(name for place in possible for name in _tensors(steps[place])))
    spreads = {name: _Spread() for name in names}
    for values in observe(names) if names else ():
        for name, value in zip(names, values, strict=True):
            spreads[name].add(value)
    scales = {name: spread.scale() for name, spread in spreads.items()}
    for step in (steps[place] for place in possible if steps[place].kind is Kind.MOVING):
        scales[step.outputs[0]] = scales[step.inputs[0]]
    safe = {name for name in names if spreads[name].noise(scales[name]) <= MOST_NOISE}
    chosen = set(_joined(steps, lambda n: n in possible and safe.issuperset(_tensors(steps[n]))))
    layers = [place for place, step in enumerate(steps) if step.kind is Kind.WEIGHTED]
    log.info("%d of %d layers compute in int8", len(chosen.intersection(layers)), len(layers))
    used = (name for place in sorted(chosen) for name in _tensors(steps[place]))
    return Plan(chosen, {name: scales[name] for name in used})


def kernel_codes(kernel: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """int8 codes, and the step of each output channel along `axis`."""
    others = tuple(n for n in range(kernel.ndim) if n != axis)
    reach = np.abs(kernel).max(axis=others, keepdims=True)
    # The floor keeps the bias of a channel without weights within 32 bits.
    steps = (np.maximum(reach, 1e-4 * (reach.max() or 1.0)) / 127).astype("float32")
    return np.round(kernel / steps).astype("int8"), steps.ravel()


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


def _joined(steps: Sequence[Step], is_allowed: Callable[[int], bool]) -> Iterator[int]:
    """The allowed layers, and the allowed steps whose inputs are then in int8 already."""
    in_int8: set[Hashable] = set()
    for place, step in enumerate(steps):
        follows = step.kind in (Kind.MOVING, Kind.ELEMENTWISE) and in_int8.issuperset(step.inputs)
        if (follows or step.kind is Kind.WEIGHTED) and is_allowed(place):
            in_int8.update(step.outputs)
            yield place


class _Spread:
    """The range of a tensor's values over all images, and the variance of each channel."""

    def __init__(self) -> None:
        self.low = self.high = 0.0  # padding needs an exact 0
        self.count = 0
        self.sums: Any = 0.0
        self.squares: Any = 0.0

    def add(self, value: np.ndarray) -> None:
        rows = value.reshape(-1, value.shape[-1])
        self.low, self.high = min(self.low, float(rows.min())), max(self.high, float(rows.max()))
        self.count += len(rows)
        self.sums += rows.sum(axis=0).astype(float)
        self.squares += np.einsum("nc,nc->c", rows, rows).astype(float)

    def scale(self) -> Scale:
        step = float(np.float32((self.high - self.low) / 255)) or 1.0
        return Scale(step, round(-self.low / step))

    def noise(self, scale: Scale) -> float:
        """Rounding's variance as a share of a channel's own, on average over those that vary."""
        variances = self.squares / self.count - (self.sums / self.count) ** 2
        varying = variances[variances > 0]
        shares = np.minimum(scale.step**2 / 12 / varying, 1.0)
        return float(shares.mean()) if len(shares) else 0.0
