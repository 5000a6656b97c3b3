"""Multi-scale training (Redmon and Farhadi, 2017) through plain `model.fit`."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
from keras import ops

from kdet.ops.types import Batch

BATCHES_PER_SIZE = 10
MAX_SIZES = 10

Size = tuple[int, int]


def sides_around(side: int, least: float, greatest: float) -> list[int]:
    """At most ten multiples of 32, from `least` to `greatest` times `side`."""
    low, high = (max(round(side * share / 32), 1) for share in (least, greatest))
    step = -(-(high - low + 1) // MAX_SIZES)
    return [32 * cells for cells in range(low, high + 1, step)]


def scaled_size(size: Size, longer_side: int) -> Size:
    height, width = (32 * max(round(side * longer_side / max(size) / 32), 1) for side in size)
    return height, width


def resized(batch: Batch, size: Size) -> Batch:
    height, width = batch.images.shape[1:3]
    if (height, width) == size:
        return batch
    stretch = ops.array([size[1] / width, size[0] / height] * 2, "float32")
    images = ops.image.resize(batch.images, size, data_format="channels_last")
    return batch._replace(images=images, boxes=batch.boxes * stretch)


class SizeSwitch:
    """A train function that holds one compiled step for each size, and draws among them.

    One step that branched on the size would keep every size's activations at once, and batches
    of changing shape would make TensorFlow give up static shapes.
    """

    def __init__(self, model: keras.Model, sizes: Sequence[Size]) -> None:
        self.steps: dict[Size, Callable[..., Any]] = {}
        for size in sizes:
            # JAX caches by function, so each size needs a function object of its own.
            model.train_step = partial(type(model).train_step, model)
            keras.Model.make_train_function(model, force=True)
            self.steps[size] = model.train_function
            del model.train_step
        self.draws = random.Random(random.getrandbits(32))  # follows `set_random_seed`
        self.size = max(sizes)  # first, so that a lack of memory shows at once
        self.calls = 0

    def __call__(self, *arguments: Any) -> Any:
        result = self.steps[self.size](*arguments)
        self.calls += 1
        if self.calls % BATCHES_PER_SIZE == 0:
            self.size = self.draws.choice(list(self.steps))
        return result
