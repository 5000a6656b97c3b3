"""The models that go by a name in place of a path: torchvision's COCO detectors."""

import logging
import os
import re
from typing import TYPE_CHECKING

from kdet.errors import InputError

if TYPE_CHECKING:
    from kdet.detectors.base import Detector

log = logging.getLogger(__name__)

USUAL_MODEL = "retinanet"

_NAME = re.compile(r"coco(:[\w-]+)?")


def is_published_name(model: object) -> bool:
    """Whether it is "coco" or like "coco:ssd300". A `Path` is always a path."""
    return isinstance(model, str) and bool(_NAME.fullmatch(model))


def open_published(name: str) -> "Detector":
    """The detector that `--weights coco` starts from, which is fetched once."""
    from kdet.detectors.base import Detector
    from kdet.factory import open_weights

    model = name.partition(":")[2] or USUAL_MODEL
    if os.path.lexists(name):
        log.warning("./%s holds no model, so %s means torchvision's %s", name, name, model)
    if not isinstance(detector := open_weights("coco", model), Detector):
        raise InputError(f"the cached COCO {model} is not a detector; delete kdet's cache")
    return detector


def real_classes() -> list[str]:
    """COCO's 80. The detectors also have outputs for labels that the dataset leaves unused."""
    from kdet.weights.coco_checkpoints import CATEGORIES

    return [name for name in CATEGORIES if name]
