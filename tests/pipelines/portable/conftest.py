import keras
import numpy as np
import pytest

import kdet
from tests.helpers.runtimes import FORMATS, exported
from tests.helpers.support import tiny_backbone

NAMES = ["cat", "élan"]
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 64, 96, 3), dtype="uint8")


def build(**options):
    keras.utils.set_random_seed(0)
    options = {"max_detections": 20, "score_threshold": 0.0, **options}
    model = kdet.build("yolov3-tiny", NAMES, "small", tiny_backbone(), None, (64, 96), **options)
    rng = np.random.default_rng(0)
    for weight in model.network.weights:  # so that scores differ, and depend on the picture
        if weight.name == "kernel":
            weight.assign(rng.normal(0, 1.3 * np.prod(weight.shape[:-1]) ** -0.5, weight.shape))
        elif weight.name == "bias":
            weight.assign(0 * weight)
    return model


@pytest.fixture(scope="session")
def model():
    """Five of its twenty detections in the first picture are above its report threshold."""
    model = build(inference_precision="float32")
    model.report_threshold = float(kdet.predict(model, PIXELS[0], 0.0)[0].scores[4:6].mean())
    model.trained_on = "0123456789ab:42"
    return model


@pytest.fixture(scope="session")
def versions(model, tmp_path_factory):
    return {name: kdet.export(model, tmp_path_factory.mktemp(name), name) for name in FORMATS}


@pytest.fixture(params=FORMATS)
def format(request):
    return request.param


@pytest.fixture(scope="session")
def fastest(real_data, tmp_path_factory):
    """Yolo-Fastest, which has depthwise convolutions and is hard to quantise, and its files."""
    stem = real_data / "yolo-fastest/yolo-fastest-1.1"
    model = kdet.import_darknet(f"{stem}.cfg", f"{stem}.weights", stem.with_name("coco.names"))
    return model, exported(model, tmp_path_factory.mktemp("fastest"))
