"""One export, as its server and its clients meet it. The contract test exports every model."""

import base64
import io
import json
import runpy
import shutil
import socket
import struct
import subprocess
import time
import urllib.request
from collections import Counter
from contextlib import nullcontext, suppress
from unittest.mock import Mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis.predict_pb2 import PredictResponse
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

import kdet
from kdet.evaluation.types import Detections
from kdet.pipelines.images.decoding import _stated_sides
from kdet.pipelines.inference.opening import open_model
from tests.helpers import cpp_loader
from tests.helpers.commands import refusal
from tests.helpers.serving import assert_matches, mixed_pictures, unpadded
from tests.helpers.support import ROOT, tiny_backbone

pytestmark = pytest.mark.xdist_group("serving")

NAMES = ["cat", "élan"]
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 90, 50, 3), dtype="uint8")
BATCHING = ROOT / "examples/batching.config"


def build(name, **options):
    keras.utils.set_random_seed(0)
    return kdet.build(name, NAMES, "small", tiny_backbone(), None, (64, 96), **options)


@pytest.fixture(scope="module")
def model():
    model = build("yolov3-tiny", precision="mixed_bfloat16", score_threshold=0.0, max_detections=20)
    model.compile("adam")
    model.optimizer.build(model.trainable_variables)
    model.trained_on = "0123456789ab:42"
    return model


@pytest.fixture(scope="module")
def version(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("private-folder")
    (out / "9").mkdir()
    return kdet.export(model, out, score=0.0)


@pytest.fixture(scope="module")
def served(version):
    return open_model(version.parent)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return mixed_pictures(PIXELS, tmp_path_factory.mktemp("pictures"))[:3]


@pytest.fixture(scope="module")
def expected(model, paths):
    return kdet.predict(model, paths, 0.0)


def encoded(format, size=(40, 24), mode="RGB", **options):
    Image.new(mode, size).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def warmup_requests(version):
    records = tf.data.TFRecordDataset(str(version / "assets.extra/tf_serving_warmup_requests"))
    requests = [PredictionLog.FromString(r.numpy()).predict_log.request for r in records]
    return [
        (r.model_spec.signature_name, {k: tf.make_ndarray(v) for k, v in r.inputs.items()})
        for r in requests
    ]


def test_every_signature_and_warmup_request_in_the_cpp_loader(model, version):
    requests = [("pixels", {"images": PIXELS}), ("object_detection", {"input_tensor": PIXELS})]
    requests += [("pixels", {"images": PIXELS[:, :0]})]
    requests += [("pixels", {"images": np.zeros((1, 1, 100_001, 3), "uint8")})]
    warmup = warmup_requests(version)
    pixels, api, empty, long, *warmed = cpp_loader.run(version, requests + warmup)

    predictions = kdet.predict(model, PIXELS, 0.0)
    assert_matches(unpadded(pixels), predictions)
    assert all(values.dtype == "float32" for values in api.values())
    top, left, bottom, right = np.moveaxis(api["detection_boxes"], -1, 0)
    converted = {
        "boxes": np.dstack([50 * left, 90 * top, 50 * right, 90 * bottom]),
        "scores": api["detection_scores"],
        "labels": api["detection_classes"] - 1,
        "count": api["num_detections"].astype(int),
    }
    assert converted["count"].min() > 0
    assert_matches(unpadded(converted), predictions)
    assert "the image has no pixels" in empty
    assert "a side of more than the limit" in long
    assert [name for name, _ in warmup] == ["serving_default", "pixels", "object_detection"]
    assert all(len(values) == 1 for outputs in warmed for values in outputs.values())


@pytest.mark.slow
def test_an_undecodable_file_marks_its_own_row_in_the_cpp_loader(version, paths, expected):
    first, second, third = (path.read_bytes() for path in paths)
    bad = [third[:30], third[:-3000], first[:50], b"", encoded("PNG", (100_001, 1))]
    files = np.array([first, *bad, second, third], object)
    (found,) = cpp_loader.run(version, [("serving_default", {"image_bytes": files})])

    good = [0, 6, 7]
    assert_matches(unpadded({key: rows[good] for key, rows in found.items()}), expected)
    assert found["count"][good].min() > 0 and found["error"][good].tolist() == [b""] * 3
    assert found["error"][1:4].tolist() == [b"the image is truncated or damaged"] * 3
    assert b"must be a JPEG" in found["error"][4] and b"100,000 pixels" in found["error"][5]
    for key, padding in {"count": 0, "boxes": 0, "scores": 0, "labels": -1}.items():
        assert_array_equal(found[key][1:6], padding)
    assert set(found["class_names"][1:6].flat) == {b""}


def test_predict_names_the_file_that_an_export_cannot_decode(served, paths, tmp_path):
    (path := tmp_path / "cut.jpg").write_bytes(paths[2].read_bytes()[:-3000])
    with pytest.raises(kdet.InputError, match=r"cut.jpg: the image is truncated or damaged \("):
        kdet.predict(served, path)


def test_the_graph_suits_a_server(model, version):
    graph = cpp_loader.meta_graph(version)
    for name in ("serving_default", "pixels", "object_detection"):
        signature = graph.signature_def[name]
        for tensor in (*signature.inputs.values(), *signature.outputs.values()):
            assert tensor.tensor_shape.dim[0].size == -1
    nodes = [node for function in graph.graph_def.library.function for node in function.node_def]
    operations = [node.op for node in nodes]
    assert operations.count("CombinedNonMaxSuppression") == 1  # so, one copy of the network
    assert not [op for op in operations if "PyFunc" in op or op.startswith("Xla")]
    assert {node.attr["T"].type for node in nodes if node.op == "Conv2D"} == {tf.float32}
    stored = tf.train.list_variables(str(version / "variables/variables"))
    assert sum(np.prod(shape) for _, shape in stored if shape) == model.network.count_params()
    for file in (path for path in version.rglob("*") if path.is_file()):
        private = (b"private-folder", bytes(ROOT), b"0123456789ab", b"trained_on")
        assert not any(text in file.read_bytes() for text in private)


def test_an_export_opens_as_a_model(model, version, served, paths, expected):
    assert version.name == "10"  # which sorts before 9 as text
    for key in ("name", "class_names", "score_threshold", "nms_threshold", "tile"):
        assert getattr(served, key) == getattr(model, key)
    assert (served.trained_on, served.report_threshold) == ("", 0.0)
    assert (served.max_detections, served.search_size, served.parents) == (20, False, [])
    assert_matches(served.detect([path.read_bytes() for path in paths], None), expected)
    assert open_model(served) is served and open_model(model) is model


def test_arrays_reach_an_export_unchanged(model, served):
    """Rows of any length, a view that runs backwards, and 16 bits."""
    deep = Image.fromarray(PIXELS[0, ..., 0].astype("uint16") * 257)
    arrays = [PIXELS[0], PIXELS[1, ::-1, 3:], deep]
    assert_matches(kdet.predict(served, arrays, 0.0), kdet.predict(model, arrays, 0.0))


def test_python_clients_of_the_object_detection_api_call_the_model(model, served):
    found = served._loaded(tf.constant(PIXELS[:1]))
    (expected,) = kdet.predict(model, PIXELS[0], 0.0)
    assert_allclose(found["detection_scores"][0, : len(expected.scores)], expected.scores, 1e-4)


@pytest.mark.slow
def test_an_export_with_proposals(tmp_path, paths):
    model = build("fast-rcnn", max_proposals=12, search_size=48, score_threshold=0.0)
    served = open_model(version := kdet.export(model, tmp_path, score=0.0))
    assert (served.max_proposals, served.search_size) == (12, 48)
    assert json.loads((version / "assets.extra/kdet.json").read_text())["needs_proposals"] is True
    files, proposals = [path.read_bytes() for path in paths], kdet.propose(model, paths)
    assert_matches(served.detect(files, proposals), kdet.predict(model, paths, 0.0))
    with pytest.raises(kdet.InputError, match=r"^proposals must have one row for each image$"):
        served.detect(files, proposals[:1])
    with pytest.raises(kdet.InputError, match=r"^this model takes at most 12 proposals$"):
        served.detect(files, np.ones((3, 13, 4)))
    for name, inputs in warmup_requests(version):
        outputs = served._loaded.signatures[name](**inputs)
        assert outputs.get("count", outputs.get("num_detections")) > 0


def test_refused_images_give_one_message(served):
    jpeg = encoded("JPEG")
    size = jpeg.index(b"\xff\xc0") + 5
    huge = jpeg[:size] + struct.pack(">HH", 13_000, 13_000) + jpeg[size + 4 :]
    for data, message in [
        (huge, "the image has more than the limit of 160 megapixels"),
        (encoded("PNG", (100_001, 1)), "the image has a side of more than .* 100,000 pixels"),
        (encoded("TIFF"), "image_bytes must be a JPEG, .* to PNG"),
        (jpeg[:30], r"the image is truncated or damaged \(.{9,90}\)"),
        (encoded("PNG")[:50], r"the image is truncated or damaged \(.{9,90}\)"),
    ]:
        with pytest.raises(kdet.InputError, match=f"^{message}$"):
            served.detect([jpeg, data], None)


def test_the_size_of_every_format_is_read_from_its_header():
    size = (4099, 261)
    files = [encoded(format, size) for format in ("JPEG", "PNG", "GIF", "BMP", "WEBP")]
    files += [encoded("WEBP", size, lossless=True), encoded("WEBP", size, "RGBA")]
    files += [files[3][:22] + struct.pack("<i", -size[1]) + files[3][26:]]
    assert {data[12:16] for data in files[4:7]} == {b"VP8 ", b"VP8L", b"VP8X"}
    assert [sorted(_stated_sides(tf.constant(data))) for data in files] == [[261, 4099]] * 8


def test_what_is_not_a_whole_export_is_refused(version, tmp_path):
    def copy(name):
        return shutil.copytree(version, tmp_path / name)

    (copy("foreign") / "assets.extra/kdet.json").unlink()
    (copy("newer") / "assets.extra/kdet.json").write_text('{"format_version": 99}')
    (copy("cut") / "saved_model.pb").write_bytes(b"\xff" * 9)
    (tmp_path / "darknet/1").mkdir(parents=True)
    for name, message in [
        ("foreign", "not a SavedModel that kdet exported"),
        ("darknet", "not a SavedModel that kdet exported"),
        ("newer", "upgrade kdet"),
        ("cut", "incomplete or damaged"),
        ("gone", "no such model file"),
    ]:
        with pytest.raises(kdet.InputError, match=message):
            open_model(tmp_path / name)


def test_darknet_refuses_tiles_and_a_failed_export_leaves_nothing(model, tmp_path, monkeypatch):
    build("yolov3-tiny", tile=64).save(file := tmp_path / "tiled.keras")
    assert "works on tiles" in refusal("export", file, "--out", tmp_path, "--format", "darknet")

    def interrupted(module, folder, signatures):
        tf.io.write_file(f"{folder}/saved_model.pb", "half")
        raise KeyboardInterrupt

    monkeypatch.setattr(tf.saved_model, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kdet.export(model, tmp_path)
    assert list(tmp_path.iterdir()) == [file]


@pytest.fixture
def client(paths, monkeypatch, capsys):
    def run(kind, address, paths=paths):
        monkeypatch.setattr("sys.argv", ["", address, "detector", *map(str, paths)])
        runpy.run_path(ROOT / f"examples/{kind}_client.py")
        lines = [json.loads(line)["detections"] for line in capsys.readouterr().out.splitlines()]
        rows = ([(d["box"], d["score"], NAMES.index(d["label"])) for d in line] for line in lines)
        return [Detections(*map(np.array, zip(*found, strict=True))) for found in rows]

    return run


def test_the_example_clients_with_the_transport_replaced(served, client, expected, monkeypatch):
    def over_rest(request, timeout):
        assert request.full_url == "http://unused/v1/models/detector:predict"
        (instance,) = json.loads(request.data)["instances"]
        inputs = {key: tf.constant([base64.b64decode(v["b64"])]) for key, v in instance.items()}
        outputs = served._loaded.signatures["serving_default"](**inputs)
        row = {key: values.numpy().tolist()[0] for key, values in outputs.items()}
        return io.StringIO(json.dumps({"predictions": [row]}, default=bytes.decode))

    def over_grpc(request, timeout):
        inputs = {key: tf.constant(tf.make_ndarray(v)) for key, v in request.inputs.items()}
        outputs = served._loaded.signatures[request.model_spec.signature_name](**inputs)
        return PredictResponse(outputs={k: tf.make_tensor_proto(v) for k, v in outputs.items()})

    channel = Mock(unary_unary=Mock(return_value=over_grpc))
    monkeypatch.setattr("urllib.request.urlopen", over_rest)
    monkeypatch.setattr("grpc.insecure_channel", lambda address: nullcontext(channel))
    assert_matches(client("rest", "unused"), expected)
    assert_matches(client("grpc", "unused"), expected)
    for kind in ("rest", "grpc"):
        with pytest.raises(SystemExit, match=r"batching.config: image_bytes must be a JPEG"):
            client(kind, "unused", [BATCHING])


@pytest.mark.skipif(
    not shutil.which("tensorflow_model_server"), reason="needs tensorflow_model_server on the PATH"
)
def test_the_example_clients_with_a_real_server(version, client, expected, tmp_path):
    shutil.copytree(version, tmp_path / "1")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        grpc_port, rest_port = a.getsockname()[1], b.getsockname()[1]
    command = ["tensorflow_model_server", f"--port={grpc_port}", f"--rest_api_port={rest_port}"]
    command += ["--model_name=detector", f"--model_base_path={tmp_path}"]
    command += ["--enable_batching", f"--batching_parameters_file={BATCHING}"]
    with subprocess.Popen(command) as server:
        try:
            status, deadline = b"", time.monotonic() + 120
            while b"AVAILABLE" not in status:
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
                with suppress(OSError):
                    url = f"http://127.0.0.1:{rest_port}/v1/models/detector"
                    status = urllib.request.urlopen(url, timeout=5).read()
            assert_matches(client("rest", f"127.0.0.1:{rest_port}"), expected)
            assert_matches(client("grpc", f"127.0.0.1:{grpc_port}"), expected)
        finally:
            server.kill()


@pytest.mark.slow
def test_an_export_is_the_same_graph_whichever_machine_makes_it(tmp_path, monkeypatch):
    options = {"image_size": 64, "max_proposals": 8, "inference_precision": "auto"}
    model = kdet.build("faster-rcnn-fpn", ["a"], "small", tiny_backbone(), **options)

    def operations(flags, gpus):
        monkeypatch.setattr("kdet.backend.processor.flags", lambda: frozenset(flags.split()))
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: gpus)
        saved = saved_model_pb2.SavedModel()
        saved.ParseFromString((kdet.export(model, tmp_path) / "saved_model.pb").read_bytes())
        functions = saved.meta_graphs[0].graph_def.library.function
        return Counter(node.op for function in functions for node in function.node_def)

    on_a_server = operations("avx2 avx512f avx512_bf16", [])
    assert on_a_server["Conv2D"] > 0
    assert operations("avx2 avx_vnni", []) == on_a_server
    assert operations("avx2", ["a card"]) == on_a_server
