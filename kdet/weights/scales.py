"""Common scales for pretrained weights, so that one learning rate suits every checkpoint.

Batch norm leaves two scales open, and each training recipe ends up with its own. Against timm's
`a1` ResNets, which the presets' rates were tuned on, torchvision's have kernels and maps about a
tenth the size. Adam moves each weight by about the learning rate, so it changes those kernels ten
times as fast, and a new head on those maps learns far more slowly.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import keras
import numpy as np

from kdet.networks.backbones.layer_graph import calls_of, readers
from kdet.networks.backbones.resnet import RESNETS, blocks
from kdet.networks.conv_norm import EPSILON, ConvNorm
from kdet.networks.fixed_layers import FrozenNorm

LEAST_GAIN = 3.0  # about that of the stages in the `a1` ResNets, whose maps then have an RMS near 2
_CONVOLUTIONS = (keras.layers.Conv2D, keras.layers.DepthwiseConv2D, keras.layers.SeparableConv2D)


def amplify_weak_maps(backbone: keras.Model) -> None:
    """Multiply a ResNet's "C2" to "C4" by a factor each, where they are small. Only for a new head.

    A map is the sum of what its stage's norms add, so their gammas tell its size. ReLU lets a
    factor through, and the layers that read the map divide it out again.
    """
    if backbone.name not in RESNETS:  # a larger network, which may hold one
        for part in backbone.layers:
            if isinstance(part, keras.Model):
                amplify_weak_maps(part)
        return
    layers = {layer.name: layer for layer in backbone.layers if isinstance(layer, ConvNorm)}
    if not layers or not all(layer.frozen_norm for layer in layers.values()):
        return
    stages = [[block for block in blocks(backbone.name) if block.stage == n] for n in (1, 2, 3, 4)]
    for (first, *others), following in pairwise(stages):
        writers = [list(block.branch)[-1] for block in (first, *others)] + list(first.shortcut)
        readers = [*others, following[0]]
        if not first.shortcut:  # the stem's own output runs through this stage
            writers.append("conv1")
            readers.append(first)
        gain = np.sqrt(sum(np.mean(layers[name].gamma.numpy() ** 2) for name in writers))
        if not 0 < gain < LEAST_GAIN:
            continue
        factor = float(LEAST_GAIN / gain)
        for name in writers:
            for weight in (layers[name].gamma, layers[name].beta):
                weight.assign(weight.numpy() * factor)
        for block in readers:
            for name in (next(iter(block.branch)), *block.shortcut):
                if name in layers:  # Fast R-CNN's backbone ends at "C4"
                    layers[name].kernel.assign(layers[name].kernel.numpy() / factor)


def even_out_kernels(network: keras.Model, rms: float) -> None:
    """Scale each trainable kernel to an RMS of `rms`, and have its frozen norm undo the change."""
    for layer in network.layers:
        if isinstance(layer, keras.Model):
            even_out_kernels(layer, rms)
        elif isinstance(layer, ConvNorm) and layer.frozen_norm and layer.trainable:
            _rescale(layer, rms)
    for convolution, norm in _normed_convolutions(network):
        _rescale_pair(convolution, norm, rms)


def _normed_convolutions(network: keras.Model) -> Iterator[tuple[keras.layers.Layer, FrozenNorm]]:
    """The trainable convolutions of `kdet.as_backbone` whose result only a frozen norm reads."""
    if not any(isinstance(layer, FrozenNorm) for layer in network.layers):
        return
    calls = calls_of(network)
    uses = Counter(id(call.operation) for call in calls)
    maps = {id(x) for x in network.outputs}
    for (layer, *_), later in zip(calls, readers(calls), strict=True):
        if not isinstance(layer, _CONVOLUTIONS) or len(later) != 1 or id(layer.output) in maps:
            continue
        norm = calls[later[0]].operation
        is_pair = isinstance(norm, FrozenNorm) and uses[id(layer)] == uses[id(norm)] == 1
        if is_pair and layer.trainable and layer.activation is keras.activations.linear:
            yield layer, norm


def _rescale_pair(convolution: keras.layers.Layer, norm: FrozenNorm, rms: float) -> None:
    factor = 1.0
    for weight in convolution.weights:  # one kernel or two, and then any bias
        values = weight.numpy()
        if values.ndim == 1:
            weight.assign(values * factor)
        elif values.any():
            own = rms / float(np.sqrt(np.mean(values**2)))
            weight.assign(values * own)
            factor *= own
    norm.set_weights(_undoing(factor, norm.get_weights(), norm.epsilon))


def _rescale(layer: ConvNorm, rms: float) -> None:
    kernel, *norm = (w.numpy().astype("float64") for w in layer.weights)
    if not kernel.any():
        return
    factor = rms / np.sqrt(np.mean(kernel**2))
    layer.set_weights([kernel * factor, *_undoing(factor, norm, EPSILON)])


def _undoing(factor: float, norm: Sequence[np.ndarray], epsilon: float) -> list[np.ndarray]:
    """A norm's weights for an input that is `factor` times as large."""
    gamma, beta, mean, variance = norm
    scaled_variance = variance * factor**2
    # The norm's epsilon does not scale along, and gamma makes up for that.
    gamma = gamma * np.sqrt((scaled_variance + epsilon) / (variance + epsilon)) / factor
    return [gamma, beta, mean * factor, scaled_variance]
