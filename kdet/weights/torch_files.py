"""Everything that needs torch, which is optional. No file that it loads can run code."""

import argparse
import importlib
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from kdet.errors import InputError
from kdet.reading import StrPath

WRAPPERS = ("model", "state_dict", "model_state_dict")  # where training scripts keep the tensors


def read_checkpoint(path: StrPath) -> dict[str, np.ndarray]:
    if not Path(path).is_file():
        raise InputError(f"{path}: no such checkpoint file")
    torch = _imported("torch")
    try:
        # torchvision's training script stores its arguments, which are only data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive and a refused pickle share no base class
        raise InputError(
            f"{path}: damaged, or holds more than tensors ({type(error).__name__}). "
            "Save the model with torch.save(model.state_dict(), FILE)"
        ) from error
    if isinstance(content, Mapping):
        content = next((content[key] for key in WRAPPERS if key in content), content)
    if not isinstance(content, Mapping) or not all(map(torch.is_tensor, content.values())):
        raise InputError(f"{path}: not a state_dict, nor has one under {', '.join(WRAPPERS)}")
    return _arrays(content)


def fetch_published(name: str) -> dict[str, np.ndarray]:
    weights = _imported("torchvision.models").get_model_weights(name).COCO_V1
    try:
        with redirect_stdout(sys.stderr):  # it announces the download
            return _arrays(weights.get_state_dict(check_hash=True, weights_only=True))
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"could not fetch {weights.url} ({error}). Download it, run "
            f"`kdet import torchvision FILE --model {name} --out coco.keras`, "
            "and pass --weights coco.keras"
        ) from error


def coco_categories() -> list[str]:
    weights = _imported("torchvision.models").get_model_weights("ssd300_vgg16").COCO_V1
    return list(weights.meta["categories"])


def _arrays(state: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """DistributedDataParallel puts "module." before every key."""
    return {str(k).removeprefix("module."): v.detach().float().numpy() for k, v in state.items()}


def _imported(module: str) -> Any:
    if "tensorflow" in sys.modules:
        # Triton, which torch imports if it can, crashes beside TensorFlow's copy of LLVM.
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            "torchvision's checkpoints need torch and torchvision: pip install 'kdet[torch]'"
        ) from error
