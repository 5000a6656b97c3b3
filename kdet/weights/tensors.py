"""Copying PyTorch's named tensors into Keras layers, strictly."""

import re
from collections.abc import Callable, Mapping

import keras
import numpy as np

from kdet.errors import InputError
from kdet.networks.conv_norm import EPSILON, ConvNorm


class Tensors:
    """Each tensor is taken once. One that is missing, misshapen or left over is an error."""

    def __init__(self, tensors: Mapping[str, np.ndarray], misfit: str) -> None:
        self.left = dict(tensors)
        self.misfit = misfit  # how every message starts

    def peek(self, key: str) -> np.ndarray:
        if key not in self.left:
            raise InputError(f"{self.misfit}: {key} is missing")
        return self.left[key]

    def take(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        """Remove a tensor, and return it transposed to `shape`, which is in Keras's order."""
        axes = {4: (2, 3, 1, 0), 2: (1, 0)}.get(len(shape), tuple(range(len(shape))))
        expected = tuple(shape[axis] for axis in np.argsort(axes))
        if (found := self.peek(key).shape) != expected:
            raise InputError(f"{self.misfit}: {key} has shape {found}, not {expected}")
        return self.left.pop(key).astype("float32", copy=False).transpose(axes)

    def load(self, layer: keras.layers.Layer, name: str) -> None:
        """Load a convolution or a dense layer. PyTorch may hold the latter as a 1x1 convolution."""
        key, shape = f"{name}.weight", tuple(layer.kernel.shape)
        stored = (1, 1, *shape) if len(shape) == 2 and self.peek(key).ndim > 2 else shape
        layer.kernel.assign(self.take(key, stored).reshape(shape))
        layer.bias.assign(self.take(f"{name}.bias", tuple(layer.bias.shape)))

    def load_conv_norm(
        self, layer: ConvNorm, conv: str, norm: str, epsilon: float = EPSILON
    ) -> None:
        kernel = self.take(f"{conv}.weight", tuple(layer.kernel.shape))
        gamma, beta, mean, variance = (
            self.take(f"{norm}.{part}", (layer.filters,))
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        if epsilon != EPSILON:
            gamma = gamma * np.sqrt((variance + EPSILON) / (variance + epsilon + 1e-30))
        layer.set_weights([kernel, gamma, beta, mean, variance])

    def load_backbone(
        self, backbone: keras.Model, rename: Callable[[str], str] = str, epsilon: float = EPSILON
    ) -> None:
        """The backbone's layers must carry PyTorch's names, with "-" in place of "."."""
        for layer in backbone.layers:
            name = layer.name.replace("-", ".")
            if isinstance(layer, ConvNorm):
                self.load_conv_norm(layer, rename(name), rename(_norm_name(name)), epsilon)
            elif layer.weights:
                self.load(layer, rename(name))

    def finish(self, unused: str = "$^") -> None:
        """Refuse any key that is left, except batch norm's counters and those matching `unused`."""
        for key in sorted(self.left):
            if not re.search(f"{unused}|num_batches_tracked$", key):
                raise InputError(f"{self.misfit}: there is no place for {key}")


def _norm_name(conv: str) -> str:
    block, dot, last = conv.rpartition(".")
    order = ["conv_dw", "conv_pw"] if block == "blocks.0.0" else ["conv_pw", "conv_dw", "conv_pwl"]
    if last in order:
        return f"{block}.bn{order.index(last) + 1}"
    if last in ("conv", "conv_stem"):
        return f"{block}{dot}bn1"
    return conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
