"""Write the models of a new format version: python -m tests.stored.make tests/stored/VERSION

Later releases must open these, so the files of a released version are never written again.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np

import kdet
from kdet.networks.conv_norm import ConvNorm

NAMES = ["cat", "élan"]
HEAD = {"width": 4, "head_width": 8, "max_proposals": 16}
KERAS_MODELS = {
    "retinanet": {"width": 4, "depth": 1},
    "ssd300": {"width": 1 / 32},
    "rcnn": HEAD | {"crop_size": 32},
    "fast-rcnn": HEAD,
    "faster-rcnn": HEAD,
    "faster-rcnn-fpn": HEAD,
}
YOLOS = ("yolov1", "yolov2", "yolo9000", "yolov3-spp")


def inputs(model):
    y, x = np.mgrid[:64, :64]
    images = np.uint8([np.dstack([x * y % 251, 4 * x, (x // 9 + y // 13) % 2 * 255])])
    boxes = np.float32([[[4, 4, 30, 40], [20, 10, 60, 36], [30, 36, 56, 62]]])
    return {"images": images, "proposals": boxes} if model.search_size else images


def backbone():
    x = images = keras.Input((None, None, 3))
    x, features = keras.layers.Rescaling(1 / 255)(x), {}
    for level in range(1, 6):
        x = features[f"C{level}"] = keras.layers.LeakyReLU()(ConvNorm(4, 3, 2)(x))
    return keras.Model(images, features, name="tiny")


def tiny(name, preset="small", **changes):
    options = {"score_threshold": 0.0, "max_detections": 5, **KERAS_MODELS.get(name, {})}
    model = kdet.build(name, NAMES, preset, backbone(), None, 64, **options | changes)
    if name in YOLOS:
        sections = [
            {**section, "filters": 4} if section.get("batch_normalize") else section
            for section in model.sections
        ]
        model = type(model).from_config({**model.get_config(), "sections": sections})
    rng = np.random.default_rng(0)
    for weight in model.network.weights:  # so that every one of them shows in the detections
        if weight.name == "kernel":
            weight.assign(rng.normal(0, np.prod(weight.shape[:-1]) ** -0.5, weight.shape))
        elif weight.shape:
            weight.assign(weight + rng.uniform(0, 0.2, weight.shape))
    return model


if __name__ == "__main__":
    folder, expected = Path(sys.argv[1]), {}
    for name in (*KERAS_MODELS, *YOLOS):
        model = tiny(name)
        model.save(folder / f"{name}.keras", overwrite=False)
        found = model.predict_on_batch(inputs(model))
        expected[name] = {key: values[0].round(5).tolist() for key, values in found.items()}
    (folder / "detections.json").write_text(json.dumps(expected) + "\n")
