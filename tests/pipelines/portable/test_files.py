"""A portable file as its users meet it: its contents, the commands, and the refusals."""

import json
import shutil
import sys

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal
from PIL import Image

import kdet
from kdet.padding import DARKNET_GREY, FILL
from kdet.pipelines.exporting import portable_files
from kdet.pipelines.exporting.picture_extent import reaches_picture
from kdet.pipelines.images.canvas import fitted
from kdet.pipelines.portable import formats
from tests.helpers.commands import refusal, run
from tests.helpers.datasets import scenes, write_voc
from tests.helpers.runtimes import RUNTIMES, file_in, whole_lists
from tests.helpers.serving import assert_matches, mixed_pictures, unpadded
from tests.helpers.support import python, tiny_backbone
from tests.pipelines.portable.conftest import NAMES, PIXELS, build

pytestmark = pytest.mark.xdist_group("portable")

# Runs a command as on a device that has only the packages that docs/devices.md lists.
WITH_ONLY = """
import sys
from importlib.metadata import packages_distributions
allowed = {"kdet", *sys.argv.pop(1).split()}
for module, owners in packages_distributions().items():
    if allowed.isdisjoint(owner.lower().replace("_", "-") for owner in owners):
        sys.modules.setdefault(module, None)
from kdet.cli import main
main()
"""
TO_PREDICT = "click numpy pillow pyyaml platformdirs "
RUNTIME = {
    "litert": "ai-edge-litert backports.strenum flatbuffers ml-dtypes protobuf typing-extensions",
    "onnx": "onnxruntime flatbuffers packaging protobuf",
}


def test_count_ends_at_the_report_threshold_and_the_weaker_ones_follow(model, versions, format):
    found = RUNTIMES[format](file_in(versions[format]), PIXELS)
    assert found["count"][0] == 5
    assert_matches(unpadded(found), kdet.predict(model, PIXELS))
    assert_matches(whole_lists(found), kdet.predict(model, PIXELS, model.score_threshold))
    assert [str(x.dtype) for x in found.values()] == ["float32", "float32", "int32", "int32"]


def test_pictures_of_any_size_give_the_models_boxes(model, versions, format, tmp_path):
    paths, version = mixed_pictures(PIXELS, tmp_path)[:3], versions[format]
    expected = kdet.predict(model, paths)
    assert min(len(found.scores) for found in expected) > 0
    for name in (version.parent, version, file_in(version)):
        assert_matches(kdet.predict(name, paths), expected)
    opened = kdet.open_model(version)
    assert (opened.class_names, opened.image_size, opened.tile) == (NAMES, (64, 96), None)
    assert b"0123456789ab" not in file_in(version).read_bytes()


def test_boxes_on_the_padding_take_no_place_from_those_on_the_picture(model, versions, format):
    strips = [PIXELS[0, :6], PIXELS[1, :, :9]]
    expected = kdet.predict(model, strips, 0.0)
    assert [len(found.scores) for found in expected] == [model.max_detections] * 2
    assert_matches(kdet.predict(versions[format], strips, 0.0), expected)


@pytest.mark.parametrize(
    ("resize", "expected"),
    [("letterbox", [1, 1, 0, 0, 0]), ("centred", [0, 1, 1, 0, 0]), ("stretch", [1, 1, 1, 1, 0])],
)
def test_the_padding_is_told_from_the_canvas(resize, expected):
    picture = PIXELS[0, :20].copy()
    picture[5:9], picture[:, 3:50] = FILL, DARKNET_GREY  # its own grey is no padding
    canvas = fitted(picture, (64, 96), resize).pixels
    spans = [(19.5, 22), (6, 22.5), (20, 30), (42, 64), (9, 9)]
    boxes = np.float32([[[10, top, 20, bottom] for top, bottom in spans]])
    assert_array_equal(reaches_picture(boxes, canvas[None], resize)[0], expected)
    turned = reaches_picture(boxes[..., [1, 0, 3, 2]], canvas.swapaxes(0, 1)[None], resize)
    assert_array_equal(turned[0], expected)


@pytest.mark.slow
def test_the_bit_depth_travels_with_the_file(tmp_path):
    model, grey = build(bit_depth=12), PIXELS[0, ..., 0]
    Image.fromarray(grey.astype("uint16") * 16).save(photo := tmp_path / "a.png")
    expected = kdet.predict(model, np.dstack([grey] * 3), 0.1)
    assert len(expected[0].scores) > 1
    assert_matches(kdet.predict(kdet.export(model, tmp_path, "litert"), photo, 0.1), expected)


def test_predict_needs_only_the_runtime(model, versions, format, tmp_path):
    Image.fromarray(PIXELS[0]).save(photo := tmp_path / "a.png")
    command = ["predict", versions[format], photo, "--json", "--out", tmp_path / "out"]
    command += [f"--format={name}" for name in ("csv", "coco", "voc", "yolo")]
    command += ["--classes", "élan,cat"]
    printed = json.loads(python("-c", WITH_ONLY, TO_PREDICT + RUNTIME[format], *command))
    names = [found["label"] for found in printed["detections"]]
    assert names == kdet.predict(model, photo)[0].class_names
    assert Image.open(tmp_path / "out/drawn/a.jpg").size == (96, 64)


def test_an_export_reports_only_the_chosen_classes(versions):
    (whole,) = kdet.predict(versions["onnx"], PIXELS[0], 0.0)
    for label, name in enumerate(NAMES):
        (found,) = kdet.predict(versions["onnx"], PIXELS[0], 0.0, classes=name)
        assert_array_equal(found.boxes, whole.boxes[whole.labels == label])


def test_a_small_device_is_not_told_to_install_tensorflow(versions, tmp_path, monkeypatch):
    (film := tmp_path / "film.mp4").touch()
    for module in ("cv2", "tensorflow"):
        monkeypatch.setitem(sys.modules, module, None)
    assert refusal("predict", versions["onnx"], film).endswith("install opencv-python-headless")
    assert "no LiteRT or ONNX export here" in refusal("predict", tmp_path / "mistyped", film)


def test_eval_needs_no_tensorflow(versions, tmp_path):
    """The export's own labels are the truth, so its AP must be 1."""
    (tmp_path / "images").mkdir()
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(tmp_path / f"images/{number}.png")
    run("predict", versions["onnx"], tmp_path / "images", "--format", "yolo", "--out", tmp_path,
        "--no-pictures", "--score", 0.005)  # fmt: skip
    packages = TO_PREDICT + RUNTIME["onnx"] + " faster-coco-eval joblib cloudpickle tqdm"
    command = ["eval", versions["onnx"], "--data", tmp_path, "--split", "all", "--json"]
    metrics = json.loads(python("-c", WITH_ONLY, packages, *command))
    assert metrics["AP50"] == pytest.approx(1)


@pytest.mark.slow
def test_tiles_in_every_format(tmp_path):
    model = build(tile=(48, 72), max_detections=6)
    rng = np.random.default_rng(1)
    sizes = [(150, 230), (48, 72)]
    paths = [tmp_path / f"{n}.png" for n in range(len(sizes))]
    for path, size in zip(paths, sizes, strict=True):
        Image.fromarray(rng.integers(0, 256, (*size, 3), dtype="uint8")).save(path)
    expected = kdet.predict(model, paths, model.score_threshold)
    assert len(expected[0].scores) > 3 * model.max_detections
    for format in ("litert", "onnx", "savedmodel"):
        version = kdet.export(model, tmp_path / "export", format, model.score_threshold)
        assert kdet.open_model(version).tile == (48, 72)
        assert_matches(kdet.predict(version.parent, paths, model.score_threshold), expected)

    serve = (loaded := tf.saved_model.load(version)).signatures["serving_default"]
    found = serve(image_bytes=tf.constant([paths[0].read_bytes(), b"", paths[1].read_bytes()]))
    first, bad, last = unpadded(found)
    assert_matches([first, last], expected)
    assert (len(bad.scores), bool(found["error"][1].numpy())) == (0, True)
    assert_array_equal(found["labels"][2, len(last.scores) :], -1)
    found = loaded.signatures["pixels"](images=np.asarray(Image.open(paths[0]))[None])
    assert_matches(unpadded(found), expected[:1])


@pytest.mark.slow
def test_the_file_does_not_depend_on_the_process_or_the_precision(model, versions, tmp_path):
    copy = model.rebuilt(inference_precision="mixed_bfloat16")
    copy.set_weights(model.get_weights())
    for format, version in versions.items():
        again = kdet.export(copy, tmp_path, format)
        assert file_in(again).read_bytes() == file_in(version).read_bytes()
    assert copy.inference_precision == "mixed_bfloat16"


def test_foreign_and_broken_files_are_refused(versions, format, tmp_path):
    content = (original := file_in(versions[format])).read_bytes()
    for changed, message in [
        (b"", "incomplete or damaged"),
        (content[: len(content) // 2], "incomplete or damaged"),
        (content.replace(b"kdet", b"else"), "not a model that kdet exported"),
        (content.replace(b'"format_version": 2', b'"format_version": 9'), "upgrade kdet"),
        (content.replace(b"[64, 96]", b"[64, 32]"), "incomplete or damaged"),
        (content.replace(b'"class_names"', b'"other_names"'), "'class_names' is missing"),
    ]:
        (file := tmp_path / original.name).write_bytes(changed)
        assert message in refusal("predict", file, tmp_path)
    assert "No such file" in refusal("predict", file.with_stem("absent"), tmp_path)
    Image.fromarray(PIXELS[0]).save(tmp_path / "a.png")
    assert "part of its graph" in refusal("predict", original, tmp_path, "--iou", 0.3)
    assert "an export already" in refusal("export", original, "--out", tmp_path)


def test_an_onnx_file_cannot_read_other_files(versions, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(file_in(versions["onnx"])), "a.onnx", save_as_external_data=True)
    with pytest.raises(kdet.InputError, match="incomplete or damaged"):
        kdet.open_model("a.onnx")


def test_mistakes_give_one_message_and_no_version(model, versions, tmp_path, monkeypatch):
    model.save(file := tmp_path / "a.keras")
    command = ["export", file, "--out", out := tmp_path / "out"]
    for options, message in [
        (["--format", "onnx", "--int8"], "int8 needs --data"),
        (["--int8", "--data", tmp_path], "int8 is for the formats litert and onnx"),
        (["--format", "litert", "--precision", "mixed_float16"], "computes in float32"),
        (["--format", "litert", "--int8", "--data", tmp_path / "absent"], "absent"),
    ]:
        assert message in refusal(*command, *options)
    only_dogs = ["--data", write_voc(tmp_path / "data", scenes()), "--classes", "dog"]
    assert "does not have its classes" in refusal(*command, "--format", "litert", *only_dogs)
    searching = kdet.build("fast-rcnn", NAMES, "small", tiny_backbone(), None, 64)
    with pytest.raises(kdet.InputError, match="needs selective search"):
        kdet.export(searching, out, "onnx")
    monkeypatch.setattr(formats, "find_spec", lambda name: None)
    assert "pip install 'kdet[onnx]'" in refusal(*command, "--format", "onnx")
    assert "pip install ai-edge-litert" in refusal("predict", versions["litert"], tmp_path)
    assert not list(out.glob("*"))


def test_a_wrong_conversion_is_caught(model, versions, tmp_path, monkeypatch):
    other = model.rebuilt()  # has new weights
    converted = file_in(versions["litert"]).read_bytes()
    monkeypatch.setattr(portable_files, "portable_function", lambda *_: None)
    monkeypatch.setattr("kdet.pipelines.portable.litert_file.converted", lambda *_: converted)
    with pytest.raises(kdet.InputError, match="gives other boxes"):
        kdet.export(other, tmp_path, "litert")
    assert not list(tmp_path.iterdir())
    shutil.rmtree(kdet.export(model, tmp_path, "litert"))


@pytest.mark.slow
def test_an_operation_that_a_format_lacks_is_named(format, tmp_path):
    class Igamma(keras.layers.Layer):
        def call(self, x):
            return tf.math.igamma(x + 1, x)

    images = keras.Input((None, None, 3))
    backbone = keras.Model(images, tiny_backbone()(Igamma()(images)), name="odd")
    model = kdet.build("ssd300", NAMES, "small", backbone, None, 64, width=1 / 64)
    with pytest.raises(kdet.InputError, match=f"converted to {format}: .*Igamma"):
        kdet.export(model, tmp_path, format)
    assert not list(tmp_path.iterdir())
