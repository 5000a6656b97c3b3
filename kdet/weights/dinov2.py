"""DINOv2's weights from timm's file."""

import keras
import numpy as np

from kdet.networks.backbones.dinov2 import PACE, PATCH, WIDTH, TransformerBlock
from kdet.weights.tensors import Tensors

OWN_PATCH = 14


def load_dinov2(backbone: keras.Model, tensors: Tensors) -> None:
    """The backbone then gives what DINOv2 does for the image shrunk bilinearly to 14/16."""
    for layer in backbone.layers:
        prefix = f"{layer.name}-" if isinstance(layer, TransformerBlock) else ""
        for name, weight in getattr(layer, "kept", {}).items():
            key = (prefix + name).replace("-", ".")
            if weight.ndim == 4:
                values = _widened(tensors.take(key, (OWN_PATCH, OWN_PATCH, 3, WIDTH)))
            else:
                values = tensors.take(key, tuple(weight.shape))
            weight.assign(values / PACE)


def _widened(kernel: np.ndarray) -> np.ndarray:
    """Shrinking a patch and then applying `kernel` is one linear map."""
    samples = (np.arange(OWN_PATCH) + 0.5) * PATCH / OWN_PATCH - 0.5
    shrink = np.maximum(1 - np.abs(samples[:, None] - np.arange(PATCH)), 0)
    return np.einsum("ay,bx,abio->yxio", shrink, shrink, kernel, optimize=True)
