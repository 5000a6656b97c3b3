"""How `kdet.build` made a detector, so that training can treat it as one that it built itself."""

from dataclasses import dataclass
from typing import Any

import keras


@dataclass
class Origin:
    """It is not saved: a detector from a file counts as trained."""

    model: str
    preset: str
    backbone: str | None  # its name, unless a whole detector was given as weights
    weights: str  # as a run's settings name them
    start: Any  # the detector that was given as weights, if any
    left_open: set[str]  # settings that have the preset's value, and not the user's
    mark: bytes  # see `weights_mark`


def weights_mark(network: keras.Model) -> bytes:
    """The last layers of a new network change with any training, and with `load_weights`."""
    last = network.trainable_weights[-2:]
    return b"".join(weight.numpy().ravel()[:64].tobytes() for weight in last)
