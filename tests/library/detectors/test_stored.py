"""What a release has stored opens in this one."""

import json

import pytest
from numpy.testing import assert_allclose

import kdet
from tests.helpers.support import ROOT
from tests.stored.make import NAMES, inputs

FILES = sorted((ROOT / "tests/stored").glob("*/*.keras"))


@pytest.mark.one_backend
@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_a_stored_model_gives_the_detections_that_it_gave(file):
    expected = json.loads(file.with_name("detections.json").read_text())[file.stem]
    model = kdet.load_model(file)
    assert (model.name, model.class_names) == (file.stem, NAMES)
    assert expected["count"] > 0
    for key, values in model.predict_on_batch(inputs(model)).items():
        assert_allclose(values[0], expected[key], atol=1e-2 if key == "boxes" else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["retinanet", "rcnn", "faster-rcnn-fpn", "yolov1", "yolo9000"])
def test_a_stored_model_predicts_in_mixed_precision(name):
    (file,) = (file for file in FILES if (file.parent.name, file.stem) == ("1", name))
    expected = json.loads(file.with_name("detections.json").read_text())[name]
    model = kdet.load_model(file)
    model.predict_in("mixed_bfloat16")
    found = model.predict_on_batch(inputs(model))
    assert found["boxes"].dtype == "float32"
    assert 0 < abs(found["scores"][0, 0] - expected["scores"][0]) < 0.02
    assert type(model).from_config(model.get_config()).inference_precision == "mixed_bfloat16"
