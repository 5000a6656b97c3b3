"""The work that speed.py times, in kdet and in its peers.

Each has 80 classes, 8 boxes in each image, random pixels and weights, and SGD with momentum.
Backbones other than YOLO's have frozen batch norm and the same frozen stages. Only kdet augments,
pads its boxes to 100 and copies each batch to the device.
"""

import itertools
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from parts import wait_for_turn

sys.path.insert(0, str(Path(__file__).parent.parent))  # a checkout needs no install
from kdet.backend import processor

CLASSES, BOXES, PADDED_BOXES, BLOCKS = 80, 8, 100, 3
RATE = 1e-6  # keeps a random network with frozen batch norm finite


class Work(NamedTuple):
    task: str  # "train" or "predict"
    model: str
    backbone: str
    batch: int
    size: int
    steps: int  # in each timed block


class Timing(NamedTuple):
    setting: str
    seconds: list[float]  # of each block, the warm-up first
    peak_bytes: int  # on the GPU, or else of the process
    flops: float = 0.0  # of one step, as torch counts them


def random_batch(work: Work) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng, count, size = np.random.default_rng(0), work.batch, work.size
    corner = rng.uniform(0, 0.6 * size, (count, BOXES, 2))
    far_corner = corner + rng.uniform(0.05 * size, 0.4 * size, corner.shape)
    return (
        rng.integers(0, 256, (count, size, size, 3), dtype="uint8"),
        np.concatenate([corner, far_corner], axis=-1).astype("float32"),
        rng.integers(0, CLASSES, (count, BOXES)),
    )


def timed(step: Callable[[], Any], steps: int, wait: Callable[[], Any] = int) -> list[float]:
    seconds = []
    for block in range(1 + BLOCKS):
        if block == 1:
            wait_for_turn()
        began = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        seconds.append(time.perf_counter() - began)
    return seconds


def has_bfloat16(gpu: bool) -> bool:
    return gpu or "avx512_bf16" in processor.flags()


def process_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def time_kdet(work: Work, fit: bool) -> Timing:
    import keras

    import kdet
    from kdet.networks.backbones.table import NETWORKS

    options: dict[str, Any] = {"weights": None, "multi_scale": False, "inference_precision": "auto"}
    if work.backbone in NETWORKS:
        frozen = 1 if work.model == "ssd300" else 2
        options |= {"backbone": NETWORKS[work.backbone](True), "freeze": frozen}
    model = kdet.build(work.model, [*map(str, range(CLASSES))], image_size=work.size, **options)
    model.compile(keras.optimizers.SGD(RATE, momentum=0.9))
    x, boxes, labels = random_batch(work)
    if work.task == "predict":
        name, seconds = "kdet", timed(partial(model.predict_on_batch, x), work.steps)
    else:
        name, loop = ("model.fit", _fit) if fit else ("kdet train's loop", _own_loop)
        seconds = loop(model, _repeated(x, boxes, labels), work.steps)
    backend, peak = keras.backend.backend(), process_bytes()
    if backend == "jax":
        peak = (sys.modules["jax"].devices()[0].memory_stats() or {}).get("peak_bytes_in_use", peak)
    elif (config := sys.modules["tensorflow"].config).list_logical_devices("GPU"):
        peak = config.experimental.get_memory_info("GPU:0")["peak"]
    how = model.dtype_policy.name + ", XLA" * model.jit_compile
    return Timing(f"{name}, {backend}, {how}", seconds, peak)


def as_dataset(batches: Iterator[Any]) -> Any:
    """Endless NumPy batches in the form that the backend takes."""
    import keras

    if keras.backend.backend() != "tensorflow":
        return batches
    import tensorflow as tf

    specs = tf.nest.map_structure(lambda a: tf.TensorSpec(a.shape, a.dtype), next(batches))
    return tf.data.Dataset.from_generator(lambda: batches, output_signature=specs).prefetch(2)


def _repeated(x: Any, boxes: Any, labels: Any) -> Any:
    padding = [(0, 0), (0, PADDED_BOXES - BOXES)]
    y = {
        "boxes": np.pad(boxes, [*padding, (0, 0)]),
        "labels": np.pad(labels, padding, constant_values=-1).astype("int32"),
    }
    return as_dataset((x, y) for _ in itertools.count())


def _own_loop(model: Any, data: Any, steps: int) -> list[float]:
    """As `kdet train` runs its steps."""
    from kdet.pipelines.training.loop.run_ahead import RunAhead
    from kdet.pipelines.training.loop.steps import step_for

    model.optimizer.build(model.trainable_weights)
    step = step_for(model)
    ahead = RunAhead(step, step.placed(data))

    def read() -> None:
        assert not ahead.unread or np.isfinite(ahead.read().losses).all()

    def advance() -> None:
        ahead.start_step()
        if ahead.is_due():
            read()

    return timed(advance, steps, read)


def _fit(model: Any, data: Any, steps: int) -> list[float]:
    import keras

    starts, ends = [], []

    def begin(epoch: int, _: object) -> None:
        if epoch == 1:
            wait_for_turn()
        starts.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(begin, lambda *_: ends.append(time.perf_counter()))
    history = model.fit(
        data, epochs=1 + BLOCKS, steps_per_epoch=steps, callbacks=[clock], verbose=0
    )
    assert np.isfinite(history.history["loss"]).all()
    return np.subtract(ends, starts).tolist()


def torchvision_model(work: Work) -> tuple[Any, list[Any]]:
    """The model, and its parts that have static shapes."""
    from torchvision.models import detection
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

    if work.model == "ssd300":
        model = detection.ssd300_vgg16(weights_backbone=None, num_classes=CLASSES + 1)
        model.backbone.features[:10].requires_grad_(False)
        return model, [model.backbone, model.head]
    pyramid = partial(
        resnet_fpn_backbone, backbone_name=work.backbone, weights=None, trainable_layers=3
    )
    if work.model == "faster-rcnn-fpn":
        model = detection.FasterRCNN(
            pyramid(), CLASSES + 1, work.size, work.size, rpn_post_nms_top_n_train=1000
        )
        return model, [model.backbone, model.rpn.head, model.roi_heads.box_head]
    c5 = 512 if work.backbone in ("resnet18", "resnet34") else 2048
    backbone = pyramid(returned_layers=[2, 3, 4], extra_blocks=LastLevelP6P7(c5, 256))
    model = detection.RetinaNet(backbone, CLASSES, work.size, work.size)
    return model, [model.backbone, model.head]


def _torchvision(work: Work, x: Any, boxes: Any, labels: Any, compiled: bool) -> tuple[Any, ...]:
    import torchvision

    model, static_parts = torchvision_model(work)
    for part in static_parts if compiled else ():
        part.compile()
    labels += work.model != "retinanet"  # 0 is the background
    targets = [{"boxes": b, "labels": k} for b, k in zip(boxes, labels, strict=True)]

    def forward() -> Any:
        return sum(model(list(x), targets).values()) if model.training else model(list(x))

    return f"torchvision {torchvision.__version__}", model, forward


def _ultralytics(work: Work, x: Any, boxes: Any, labels: Any, compiled: bool) -> tuple[Any, ...]:
    """Its yolov3-spp has YOLO v3's backbone and neck, but an anchor-free head and its own loss."""
    os.environ["YOLO_OFFLINE"] = "true"
    import torch
    import ultralytics
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils.ops import xyxy2xywh

    model = DetectionModel("yolov3-spp.yaml", nc=CLASSES, verbose=False)
    model.args = get_cfg()
    batch = {
        "img": x,
        "bboxes": xyxy2xywh(boxes.reshape(-1, 4)) / work.size,
        "cls": labels.reshape(-1, 1).float(),
        "batch_idx": torch.arange(work.batch, device=x.device).repeat_interleave(BOXES),
    }
    network = torch.compile(model.predict) if compiled else model.predict
    name = f"Ultralytics {ultralytics.__version__}"
    return name, model, lambda: model.loss(batch, network(x))[0].sum()


def time_peer(work: Work, compiled: bool) -> Timing:
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    gpu, training = torch.cuda.is_available(), work.task == "train"
    device, bfloat16 = "cuda" if gpu else "cpu", has_bfloat16(gpu)
    torch.backends.cudnn.benchmark = True
    x, boxes, labels = (torch.tensor(a, device=device) for a in random_batch(work))
    peer = _ultralytics if work.model == "yolov3-spp" else _torchvision
    name, model, forward = peer(work, x.permute(0, 3, 1, 2) / 255, boxes, labels, compiled)
    model.to(device, memory_format=torch.channels_last).train(training)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(weights, RATE, momentum=0.9, fused=True)

    def step() -> None:
        with torch.autocast(device, torch.bfloat16, bfloat16), torch.set_grad_enabled(training):
            result = forward()
        if training:
            optimizer.zero_grad()
            result.backward()
            optimizer.step()

    seconds = timed(step, work.steps, torch.cuda.synchronize if gpu else int)
    peak = torch.cuda.max_memory_allocated() if gpu else process_bytes()
    with FlopCounterMode(display=False) as counter:
        if not compiled:
            step()
    how = ("bfloat16" if bfloat16 else "float32") + ", torch.compile" * compiled
    return Timing(f"{name}, {how}", seconds, peak, counter.get_total_flops())


def time_matrix_product(work: Work) -> Timing:
    import torch

    gpu = torch.cuda.is_available()
    side = 8192 if gpu else 2048
    dtype = torch.bfloat16 if has_bfloat16(gpu) else torch.float32
    a = torch.randn(side, side, device="cuda" if gpu else "cpu", dtype=dtype)
    seconds = timed(lambda: a @ a, work.steps, torch.cuda.synchronize if gpu else int)
    return Timing(str(dtype).removeprefix("torch."), seconds, 0, 2 * side**3)


SETTINGS: dict[str, Callable[[Work], Timing]] = {
    "kdet": partial(time_kdet, fit=False),
    "fit": partial(time_kdet, fit=True),
    "eager": partial(time_peer, compiled=False),
    "compiled": partial(time_peer, compiled=True),
    "matrix": time_matrix_product,
}
