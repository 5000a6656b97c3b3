"""torchvision's published COCO checkpoints: where they are, and what their labels mean."""

import hashlib
import http.client
import shutil
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
from tqdm import tqdm

from kdet.errors import InputError
from kdet.weights.torch_files import read_checkpoint

SERVER = "https://download.pytorch.org/models"
TIMEOUT = 60  # seconds without an answer

# By torchvision's name for the model: how the file's SHA-256 starts, which is part of its name.
HASHES = {
    "retinanet_resnet50_fpn": "eeacb38b",
    "fasterrcnn_resnet50_fpn": "258fb6c6",
    "ssd300_vgg16": "b556d3b4",
}

# COCO's categories from label 1. `None` marks a label that the dataset leaves unused.
CATEGORIES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat",
    "traffic light", "fire hydrant", None, "stop sign", "parking meter", "bench", "bird", "cat",
    "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", None, "backpack",
    "umbrella", None, None, "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard",
    "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard",
    "tennis racket", "bottle", None, "wine glass", "cup", "fork", "knife", "spoon", "bowl",
    "banana", "apple", "sandwich", "orange", "broccoli", "carrot", "hot dog", "pizza", "donut",
    "cake", "chair", "couch", "potted plant", "bed", None, "dining table", None, None, "toilet",
    None, "tv", "laptop", "mouse", "remote", "keyboard", "cell phone", "microwave", "oven",
    "toaster", "sink", "refrigerator", None, "book", "clock", "vase", "scissors", "teddy bear",
    "hair drier", "toothbrush",
)  # fmt: skip


def checkpoint_url(name: str) -> str:
    return f"{SERVER}/{name}_coco-{HASHES[name]}.pth"


def fetch_checkpoint(name: str) -> dict[str, np.ndarray]:
    """The file is not kept, since the cache holds the detector that is made from it."""
    url = checkpoint_url(name)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, url.rpartition("/")[2])
        try:
            _download(url, path, HASHES[name])
        except (OSError, http.client.HTTPException) as error:
            raise InputError(
                f"could not fetch {url} ({error}). Download it, run "
                f"`kdet import torchvision FILE --model {name} --out coco.keras`, "
                "and pass --weights coco.keras, or coco.keras as MODEL"
            ) from error
        return read_checkpoint(path)


def _download(url: str, path: Path, hash_start: str) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT) as response, path.open("w+b") as file:
        with tqdm.wrapattr(file, "write", response.length, desc=path.name, disable=None) as counted:
            shutil.copyfileobj(response, counted)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if not digest.startswith(hash_start):
        raise OSError(f"the SHA-256 of what arrived starts with {digest[:8]}, not {hash_start}")
