import pytest

from tests.helpers.support import ROOT, python

CHECK = """
import keras
names = {"RetinaNet", "ConvNorm", "ColorJitter", "FlipScaleCrop", "FocalLoss", "CIoULoss"}
print(all(keras.saving.get_registered_object(f"kdet>{name}") for name in names))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "first",
    [
        "import kdet",
        "import keras, kdet",
        "import kdet, tensorflow",
        "import kdet.ops.nms",
        "from kdet.losses import FocalLoss",
        "from kdet.augment import ColorJitter",
        "import kdet.networks.backbones.resnet",
        "import kdet.backend.precision",
        "import kdet.backend.cpu",
        "from kdet import parts",
        "import kdet.detectors.base",
    ],
)
def test_classes_are_registered_whatever_is_imported_first(first):
    if "tensorflow" not in first:  # importing it takes most of the time
        first = f"import sys; sys.modules['tensorflow'] = None; {first}"
    backend = "tensorflow" if "kdet, tensorflow" in first else "jax"
    assert python("-c", first + CHECK, KERAS_BACKEND=backend).strip() == "True"


@pytest.mark.slow
def test_the_library_trains_on_jax_without_tensorflow():
    script = """
import sys
sys.modules["tensorflow"] = None
import kdet, numpy as np
from tests.helpers.support import tiny_backbone
model = kdet.build("retinanet", ["a"], "small", tiny_backbone())
model.compile("sgd")
x = np.zeros((1, 32, 32, 3), "uint8")
y = {"boxes": np.float32([[[4, 4, 24, 24]]]), "labels": np.int32([[0]])}
print(*model.fit(x, y, verbose=0, callbacks=[kdet.MeanAveragePrecision((x, y))]).history)
"""
    logged = python("-c", script, cwd=ROOT, KERAS_BACKEND="jax").split()
    assert set(logged) == {"loss", "class_loss", "box_loss", "val_AP", "val_AP50"}
