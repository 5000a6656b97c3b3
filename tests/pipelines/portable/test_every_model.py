"""Every model that needs no selective search gives its own boxes in every runtime."""

import keras
import numpy as np
import onnx
import pytest
from PIL import Image

import kdet
from kdet.detectors.catalog import MODELS
from kdet.networks.backbones import dinov2
from kdet.networks.backbones.imagenet import standardized
from tests.helpers.runtimes import (
    RUNTIMES,
    exported,
    in_openvino,
    operations,
    whole_lists,
)
from tests.helpers.serving import assert_matches
from tests.stored.make import tiny

pytestmark = pytest.mark.slow

NAMES = [name for name in MODELS if name not in ("rcnn", "fast-rcnn")]
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), dtype="uint8")
EVERY_BOX = {"max_detections": 12, "score_threshold": 0.0}
NOT_BUILTIN = {"CUSTOM", "WHILE", "VAR_HANDLE", "Loop", "If", "Scan"}


def assert_runs_everywhere(model, pixels, files, has_ties=False):
    expected = kdet.predict(model, pixels, model.score_threshold)
    assert min(len(found.scores) for found in expected) > 1
    for format, file in files.items():
        assert_matches(whole_lists(RUNTIMES[format](file, pixels)), expected)
        assert NOT_BUILTIN.isdisjoint(operations(file))
    onnx.checker.check_model(files["onnx"], full_check=True)
    assert "NonMaxSuppression" in operations(files["onnx"])
    if not has_ties:  # OpenVINO sorts equal scores in an order of its own
        assert_matches(whole_lists(in_openvino(files["onnx"], pixels)), expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_float_export_gives_the_models_boxes(name, tmp_path, monkeypatch):
    keras.utils.set_random_seed(0)
    options = {"preset": "paper", "width": 1 / 64} if name == "ssd512" else {}
    model = tiny(name, max_detections=12, **options)
    if name == "faster-rcnn-fpn":  # so that its head takes the regions in two parts
        monkeypatch.setattr(type(model), "regions_at_once", 9)
    assert_runs_everywhere(model, PIXELS, exported(model, tmp_path), name == "faster-rcnn")


def test_roi_pooling_in_openvino(tmp_path):
    """Near regions pool the same cells, and so tie. With every box kept, their order is moot."""
    model = tiny("faster-rcnn", max_detections=32, nms_threshold=1.0)
    found = in_openvino(kdet.export(model, tmp_path, "onnx", 0.0) / "model.onnx", PIXELS)
    assert found["count"].min() > 12
    assert_matches(whole_lists(found), kdet.predict(model, PIXELS, 0.0))


def test_mobilenet_keeps_its_fast_operations(tmp_path):
    keras.utils.set_random_seed(0)
    model = kdet.build("retinanet", ["a", "b"], "nano", "mobilenetv3", None, 64, **EVERY_BOX)
    for weight in model.network.weights:  # untrained, its scores would all round to 1
        if weight.name == "gamma":
            weight.assign(0.8 * weight)
    for layer in model.get_backbone().layers:  # one gate keeps a new layer's bias of zeros
        if "-se-" in layer.name and not layer.name.startswith("blocks-2-0"):
            layer.bias.assign_add(np.full(layer.bias.shape, 0.01, "float32"))
    assert_runs_everywhere(model, PIXELS, files := exported(model, tmp_path))
    in_onnx, in_litert = operations(files["onnx"]), operations(files["litert"])
    assert (in_onnx.count("HardSwish"), in_onnx.count("HardSigmoid")) == (20, 8)
    assert (in_litert.count("HARD_SWISH"), in_litert.count("DEPTHWISE_CONV_2D")) == (20, 15)
    gates = [place for place, name in enumerate(in_onnx) if name == "GlobalAveragePool"]
    assert [in_onnx[n + 1 : n + 4] for n in gates[1:]] == [["Conv", "Relu", "Conv"]] * 7


def test_the_large_preset_with_a_transformer_block(tmp_path):
    keras.utils.set_random_seed(0)
    images = keras.Input((None, None, 3))
    x = dinov2.PatchTokens()(standardized(images))
    x = dinov2.TransformerBlock()(x)
    backbone = keras.Model(images, {"C4": dinov2.TokenMap()([x], images)})
    model = kdet.build("retinanet", ["a", "b"], "large", backbone, None, 64, **EVERY_BOX)
    assert_runs_everywhere(model, PIXELS, exported(model, tmp_path))


@pytest.mark.xdist_group("portable")
def test_an_imported_darknet_model_on_photos(fastest, real_data):
    model, files = fastest
    photos = sorted((real_data / "coco30").rglob("*.jpg"))[:3]
    pixels = np.stack([Image.open(p).convert("RGB").resize(model.image_size[::-1]) for p in photos])
    assert_runs_everywhere(model, pixels, files)
    for file in files.values():
        assert_matches(kdet.predict(file, photos, 0.1), kdet.predict(model, photos, 0.1))


@pytest.mark.xdist_group("portable")
def test_a_centred_model_on_photos_whose_boxes_reach_the_padding(fastest, real_data, monkeypatch):
    """The files stretch, so it is kdet and not their graph that drops the boxes on the padding."""
    model, files = fastest
    photos = [real_data / f"coco30/val2017/{number:012}.jpg" for number in (6818, 297343, 311303)]
    exports = [kdet.open_model(file) for file in files.values()]
    for opened in (model, *exports):
        monkeypatch.setattr(opened, "resize", "centred")
    expected = kdet.predict(model, photos, model.score_threshold)
    for export in exports:
        assert_matches(kdet.predict(export, photos, model.score_threshold), expected)
