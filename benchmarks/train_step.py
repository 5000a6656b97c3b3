"""Time a training step in kdet and in torchvision, on whatever device is present.

Both do the same work: 80 classes, 8 boxes in each image, random pixels and weights, SGD with
momentum, frozen batch norm and the same frozen stages. Only kdet augments, pads its boxes to 100
and copies each batch to the device. Every setting runs in a process of its own.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

CLASSES, BOXES, PADDED_BOXES, BLOCKS = 80, 8, 100, 3
RATE = 1e-6  # keeps a random network with frozen batch norm finite
# The backbone, batch and image size of each model on a GPU.
WORK = {
    "retinanet": ("resnet50", 16, 640),
    "faster-rcnn-fpn": ("resnet50", 16, 640),
    "ssd300": ("vgg16", 32, 300),
}

Timing = tuple[str, list[float], float]  # setting, seconds of each block (warm-up first), loss


def random_batch(count: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    corner = rng.uniform(0, 0.6 * size, (count, BOXES, 2))
    far_corner = corner + rng.uniform(0.05 * size, 0.4 * size, corner.shape)
    return (
        rng.integers(0, 256, (count, size, size, 3), dtype="uint8"),
        np.concatenate([corner, far_corner], axis=-1).astype("float32"),
        rng.integers(0, CLASSES, (count, BOXES)),
    )


def time_kdet(args: argparse.Namespace) -> Timing:
    sys.path.insert(0, str(Path(__file__).parent.parent))  # a checkout needs no install
    import keras

    import kdet
    from kdet.networks.backbones import NETWORKS

    model = kdet.build(
        args.model,
        [str(n) for n in range(CLASSES)],
        backbone=NETWORKS[args.backbone](True),
        image_size=args.size,
        freeze=1 if args.model == "ssd300" else 2,
    )
    model.compile(keras.optimizers.SGD(RATE, momentum=0.9))
    x, boxes, labels = random_batch(args.batch, args.size)
    padding = [(0, 0), (0, PADDED_BOXES - BOXES)]
    y = {
        "boxes": np.pad(boxes, [*padding, (0, 0)]),
        "labels": np.pad(labels, padding, constant_values=-1).astype("int32"),
    }

    def batches() -> Any:
        while True:
            yield x, y

    data = batches()
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        data = tf.data.Dataset.from_tensors((x, y)).repeat()
    marks = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: marks.append(time.perf_counter())
    )
    history = model.fit(
        data, epochs=1 + BLOCKS, steps_per_epoch=args.steps, callbacks=[clock], verbose=0
    )
    backend = keras.backend.backend()
    compiled = ", XLA" if model.jit_compile else ""
    setting = f"kdet: {backend}, {model.dtype_policy.name}{compiled}"
    return setting, np.diff(marks).tolist(), history.history["loss"][-1]


def torchvision_model(args: argparse.Namespace) -> tuple[Any, list[Any]]:
    """The model, and its parts that have static shapes."""
    from torchvision.models import detection
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

    if args.model == "ssd300":
        model = detection.ssd300_vgg16(weights_backbone=None, num_classes=CLASSES + 1)
        model.backbone.features[:10].requires_grad_(False)
        return model, [model.backbone, model.head]
    pyramid = partial(
        resnet_fpn_backbone, backbone_name=args.backbone, weights=None, trainable_layers=3
    )
    if args.model == "faster-rcnn-fpn":
        model = detection.FasterRCNN(
            pyramid(), CLASSES + 1, args.size, args.size, rpn_post_nms_top_n_train=1000
        )
        return model, [model.backbone, model.rpn.head, model.roi_heads.box_head]
    c5 = 512 if args.backbone in ("resnet18", "resnet34") else 2048
    backbone = pyramid(returned_layers=[2, 3, 4], extra_blocks=LastLevelP6P7(c5, 256))
    model = detection.RetinaNet(backbone, CLASSES, args.size, args.size)
    return model, [model.backbone, model.head]


def time_torchvision(args: argparse.Namespace, bfloat16: bool, compiled: bool) -> Timing:
    import torch
    import torchvision

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    model, static_parts = torchvision_model(args)
    model = model.to(device, memory_format=torch.channels_last).train()
    for part in static_parts if compiled else ():
        part.compile()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(weights, RATE, momentum=0.9, fused=True)
    x, boxes, labels = (torch.tensor(a, device=device) for a in random_batch(args.batch, args.size))
    images = list(x.permute(0, 3, 1, 2) / 255)
    labels += args.model != "retinanet"  # 0 is the background
    targets = [{"boxes": b, "labels": k} for b, k in zip(boxes, labels, strict=True)]

    seconds = []
    for _ in range(1 + BLOCKS):
        start = time.perf_counter()
        for _ in range(args.steps):
            with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
                loss = sum(model(images, targets).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        last_loss = loss.item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    how = ("bfloat16" if bfloat16 else "float32") + (", torch.compile" if compiled else "")
    return f"torchvision {torchvision.__version__}: {device}, {how}", seconds, last_loss


SETTINGS: dict[str, Callable[[argparse.Namespace], Timing]] = {
    "kdet": time_kdet,
    "float32": partial(time_torchvision, bfloat16=False, compiled=False),
    "bfloat16": partial(time_torchvision, bfloat16=True, compiled=False),
    "compiled": partial(time_torchvision, bfloat16=True, compiled=True),
}


def main() -> None:
    gpu = shutil.which("nvidia-smi") is not None
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=WORK, default="retinanet")
    parser.add_argument("--backbone", help="a ResNet; SSD has only VGG16")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--size", type=int)
    parser.add_argument("--steps", type=int, default=30 if gpu else 8, help="in each timed block")
    parser.add_argument("--only", choices=SETTINGS, help="run one setting here and print JSON")
    args = parser.parse_args()
    backbone, batch, size = WORK[args.model]
    if not gpu:
        backbone, batch, size = (backbone, 2, size) if backbone == "vgg16" else ("resnet18", 4, 256)
    args.backbone, args.batch, args.size = (
        args.backbone or backbone,
        args.batch or batch,
        args.size or size,
    )
    if args.only:
        print(json.dumps(SETTINGS[args.only](args)))
        return

    print(f"{args.model} {args.backbone}, batch {args.batch}, {args.size} px: images/s (range)")
    medians = {}
    for name in SETTINGS:
        command = [sys.executable, *sys.argv, "--only", name]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr}")
        setting, (warm_up, *blocks), loss = json.loads(done.stdout.splitlines()[-1])
        rates = [args.batch * args.steps / seconds for seconds in blocks]
        medians[name] = statistics.median(rates)
        figures = f"{medians[name]:7.1f} ({min(rates):.1f} to {max(rates):.1f})"
        print(f"{setting:58}{figures}  warm-up {warm_up:.0f} s  loss {loss:.3g}", flush=True)
    ours = medians.pop("kdet")
    print(f"kdet / torchvision's fastest: {ours / max(medians.values()):.2f}")
    if not gpu:
        print("No GPU: the GPU figure was not measured.")


if __name__ == "__main__":
    main()
