"""Detectors from Darknet's files."""

from pathlib import Path, PureWindowsPath
from typing import Any

from kdet.detectors.yolo.base import Yolo
from kdet.detectors.yolo.v1 import YoloV1
from kdet.detectors.yolo.v2 import YoloV2
from kdet.detectors.yolo.v3 import YoloV3
from kdet.detectors.yolo.v9000 import Yolo9000
from kdet.errors import InputError
from kdet.storage.reading import StrPath
from kdet.weights.darknet_binary import WeightsFile
from kdet.weights.darknet_cfg import read_cfg
from kdet.weights.wordtree import read_names, read_tree

_BY_HEAD: dict[str, tuple[str, type[Yolo]]] = {
    "detection": ("yolov1", YoloV1),
    "region": ("yolov2", YoloV2),
    "yolo": ("yolov3", YoloV3),
}


def import_darknet(
    cfg: StrPath, weights: StrPath, names: StrPath | None = None, resize: str | None = None
) -> Yolo:
    """A detector from Darknet's files.

    Args:
        names: A file with one class name on each line. Default: the tree's, or "0", "1", ...
        resize: "stretch" or "letterbox". Default: stretch, unless the cfg has `letter_box=1`.
    """
    parsed = read_cfg(Path(cfg))
    stored = WeightsFile(Path(weights), parsed.sections, parsed.size)
    head = next(section for section in parsed.sections if section["type"] in _BY_HEAD)
    name, detector = _BY_HEAD[head["type"]]
    class_names = [str(label) for label in range(head["classes"])]
    options: dict[str, Any] = {"prior_images": 0} if detector is YoloV2 else {}

    def checked(found: list[str], file: StrPath) -> list[str]:
        if len(found) != head["classes"]:
            raise InputError(f"{file}: has {len(found)} classes, and {cfg} has {head['classes']}")
        return found

    if parsed.tree is not None:
        file = _find_tree(Path(cfg), parsed.tree)
        tree = read_tree(file)
        name, detector, class_names = "yolo9000", Yolo9000, checked(tree.names, file)
        options["parents"] = tree.parents
    if names is not None:
        class_names = checked(read_names(names), names)
    if resize == "letterbox" or (resize is None and parsed.letterbox):
        resize = "centred"
    resize = resize or "stretch"
    model = detector(
        class_names, parsed.sections, image_size=parsed.size, resize=resize, name=name, **options
    )
    stored.load_into(model.network)
    return model


def _find_tree(cfg: Path, stated: str) -> Path:
    """Darknet takes the path from its working folder, which is usually the one above cfg/."""
    folder = cfg.absolute().parent
    for path in (folder / stated, folder.parent / stated, folder / PureWindowsPath(stated).name):
        if path.is_file():
            return path
    raise InputError(f"{cfg}: cannot find its tree {stated}; put that file beside the cfg")
