"""Detectors by name, and from files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from kdet.detectors.base import Detector
from kdet.detectors.catalog import find_preset, preset_for
from kdet.detectors.multi_scale import sides_around
from kdet.detectors.origin import Origin, weights_mark
from kdet.errors import InputError
from kdet.networks.backbones.stages import check_strides
from kdet.storage.atomic import replacing
from kdet.storage.cache import cache_folder
from kdet.storage.reading import StrPath
from kdet.storage.remote import is_remote, local_file
from kdet.weights.keras_files import load_keras
from kdet.weights.pretrained import new_detector
from kdet.weights.torchvision import published_detector
from kdet.weights.transfer import with_classes

COCO_CACHE = "coco-1"
GIVEN_WEIGHTS = "given"  # what settings call the weights of a model that is given as an object


def build(
    model: str,
    class_names: Sequence[str],
    preset: str = "paper",
    backbone: str | keras.Model | None = None,
    weights: StrPath | keras.Model | None = "imagenet",
    image_size: int | Sequence[int] | None = None,
    box_loss: keras.losses.Loss | str | None = None,
    box_weight: float | None = None,
    multi_scale: bool | Sequence[int] | None = None,
    freeze: int | None = None,
    **options: Any,
) -> Detector:
    """A new detector from the table that `kdet models` prints. `None` means the preset's choice.

    Args:
        backbone: A name, or a model whose weights are used as they are.
        weights: See `build_backbone`. A Darknet backbone takes a Darknet weights file or a
            classifier, and only "darknet53" also takes timm's weights. Or a detector of the same
            kind, which then supplies the whole network: "coco" is torchvision's. Models may be
            given as `.keras` files.
        freeze: How many stages of the backbone are not trained, from 0 to 5.
        multi_scale: Whether to train at several sizes around `image_size`, or their longer sides.
        **options: Constructor arguments, such as `loss` and `augmentation`.
    """
    find_preset(model, preset)  # a mistake should not wait for a download
    asked, weights = weights, open_weights(weights, model)
    start = weights if isinstance(weights, Detector) else None
    chosen = preset_for(model, preset, start)
    if start is not None and not chosen.can_start_from(start):
        raise InputError(f"the weights are of a {start.name} model, so use --model {start.name}")
    size = image_size or inherited_size(asked, start) or chosen.image_size
    side = size if isinstance(size, int) else max(size)
    left_open = {"augmentation"} - options.keys()
    if multi_scale is None:
        multi_scale = bool(start.multi_scale) if start else chosen.multi_scale
    if isinstance(multi_scale, bool):
        left_open.add("multi_scale")
        multi_scale = sides_around(side, *chosen.scale_range) if multi_scale else ()
    arguments: dict[str, Any] = {
        "name": start.name if start else model,
        "image_size": size,
        "multi_scale": multi_scale,
        "augmentation": chosen.augmentation(),
    }
    if start is None or box_loss is not None or box_weight is not None:
        held, like = (chosen, chosen.loss) if start is None else (start.loss_settings(),) * 2
        box_weight = held.box_weight if box_weight is None else box_weight
        arguments |= chosen.detector.box_loss_options(box_loss or held.box_loss, box_weight, like)
    if isinstance(weights, keras.Model) and backbone is not None:
        raise InputError("a model given as weights brings its own backbone")

    if start is None:
        for given in (backbone, weights):
            if isinstance(given, keras.Model):
                check_strides(given)
        arguments |= chosen.options | options
        detector = new_detector(chosen, class_names, backbone, weights, arguments)
    else:
        detector = with_classes(start, class_names, **arguments | options)
    if freeze is not None:
        detector.freeze_stages(freeze)
    if image_size is None and _takes_any_size(detector):
        left_open.add("image_size")
    names = _source_names(asked, weights, backbone or chosen.backbone)
    mark = weights_mark(detector.network)
    detector.origin = Origin(model, preset, *names, start, left_open, mark)
    return detector


def _takes_any_size(detector: Detector) -> bool:
    shapes = (x.shape for x in detector.network.inputs if len(x.shape) == 4)
    return detector.resize == "letterbox" and all(shape[1] is None for shape in shapes)


def _source_names(asked: Any, opened: Any, backbone: str | keras.Model) -> tuple[str | None, str]:
    """The backbone and the weights, as a run's settings would name them."""
    weights = GIVEN_WEIGHTS if isinstance(asked, keras.Model) else str(asked or "none")
    if isinstance(opened, keras.Model):
        return None if isinstance(opened, Detector) else opened.name, weights
    if isinstance(backbone, keras.Model):
        return backbone.name, GIVEN_WEIGHTS if asked else weights
    return backbone, weights


def inherited_size(weights: object, start: Detector | None) -> tuple[int, int] | None:
    """That of a user's detector. torchvision's are far larger than the presets."""
    return None if start is None or weights == "coco" else start.image_size


def open_weights(weights: StrPath | keras.Model | None, model: str) -> StrPath | keras.Model | None:
    """The detector that "coco" means for `model`, or a `.keras` file's. Others pass through."""
    if weights == "coco":
        if (file := cache_folder(COCO_CACHE) / f"{model}.keras").exists():
            return load_keras(file)
        detector = published_detector(model)
        with replacing(file) as place:
            detector.save(place)
        return detector
    is_file = not isinstance(weights, keras.Model | None) and str(weights).endswith(".keras")
    if not is_file:
        return weights
    return load_keras(local_file(str(weights)) if is_remote(weights) else Path(str(weights)))


def load_model(model: Detector | StrPath) -> Detector:
    """Open a `.keras` file, or a run folder's best model, uncompiled. A detector passes through."""
    if isinstance(model, Detector):
        return model
    if is_remote(url := model):
        url = str(url)
        model = local_file(url if url.endswith(".keras") else url.rstrip("/") + "/best.keras")
    path = Path(model)
    if path.is_dir():
        path /= "best.keras"
    if not isinstance(loaded := load_keras(path), Detector):
        raise InputError(f"{path}: a Keras model, but not a kdet detector")
    return loaded
