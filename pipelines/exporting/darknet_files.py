"""A YOLO model as Darknet's cfg, weights and names."""

from pathlib import Path

from kdet.detectors.base import Detector
from kdet.detectors.yolo.base import Yolo
from kdet.errors import InputError
from kdet.weights.darknet_binary import write_weights
from kdet.weights.darknet_cfg import Cfg, cfg_text
from kdet.weights.darknet_rewrite import rewritten
from kdet.weights.wordtree import WordTree, tree_text


def write_darknet(model: Detector, folder: Path) -> None:
    """Write model.cfg, model.weights, model.names and, for a class tree, model.tree."""
    if not isinstance(model, Yolo):
        raise InputError(f"{model.name} is not a YOLO model, so Darknet cannot run it")
    if "backbone" in (first := model.sections[0]):
        raise InputError(f"Darknet cannot run the backbone {first['name']}")
    texts = {"names": "".join(" ".join(name.splitlines()) + "\n" for name in model.class_names)}
    if model.parents:
        texts["tree"] = tree_text(WordTree(model.class_names, list(model.parents)))
    tree = "model.tree" if model.parents else None
    sections, changed = rewritten(model.sections, model.network)
    texts["cfg"] = cfg_text(Cfg(model.image_size, model.resize != "stretch", sections, tree))
    folder.mkdir()
    for suffix, text in texts.items():
        (folder / f"model.{suffix}").write_text(text, encoding="utf-8")
    write_weights(folder / "model.weights", model.network, sections, model.image_size, changed)
