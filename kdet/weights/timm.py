"""ImageNet weights from timm's safetensors files."""

import re
from pathlib import Path

import huggingface_hub
import keras
import safetensors
import safetensors.numpy

from kdet.errors import InputError
from kdet.networks.conv_norm import ConvNorm

REPOSITORIES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet34": "timm/resnet34.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet101": "timm/resnet101.a1_in1k",
}
FILE_NAME = "model.safetensors"


def download(repository: str) -> Path:
    """The weights of a Hugging Face repository, from the hub's cache if they are there."""
    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, FILE_NAME)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(repository, FILE_NAME))
    except Exception as error:  # the hub and its HTTP client share no base class
        raise InputError(
            f"could not fetch {repository} from the Hugging Face hub ({type(error).__name__}). "
            f"Download https://huggingface.co/{repository}/resolve/main/{FILE_NAME} and pass it "
            "as --weights FILE, or train from scratch with --weights none "
            "(in Python, weights=FILE or weights=None)"
        ) from error


def load_resnet(backbone: keras.Model, path: Path) -> None:
    """Copy a timm or torchvision ResNet into `backbone`. Every tensor but the head must fit."""
    try:
        tensors = safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: not a readable safetensors file: {error}") from error
    misfit = f"{path}: not weights for {backbone.name}"

    for layer in backbone.layers:
        if not isinstance(layer, ConvNorm):
            continue
        conv = layer.name.replace("-", ".")
        norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
        variables = {
            f"{conv}.weight": layer.kernel,
            f"{norm}.weight": layer.gamma,
            f"{norm}.bias": layer.beta,
            f"{norm}.running_mean": layer.moving_mean,
            f"{norm}.running_var": layer.moving_variance,
        }
        for key, variable in variables.items():
            if key not in tensors:
                raise InputError(f"{misfit}: {key} is missing")
            stored = tensors.pop(key)
            value = stored.transpose(2, 3, 1, 0) if stored.ndim == 4 else stored
            if value.shape != tuple(variable.shape):
                raise InputError(f"{misfit}: {key} has shape {stored.shape}")
            variable.assign(value.astype("float32"))

    for key in sorted(tensors):
        if not re.search(r"^fc\.|num_batches_tracked$", key):
            raise InputError(f"{misfit}: there is no place for {key}")
