"""An export's thresholds, and where it is written."""

import errno
import json
import logging
import resource
from contextlib import contextmanager

import fsspec
import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import kdet
from kdet.pipelines.exporting.export import _thresholds
from kdet.pipelines.exporting.tensorflow_process import _in_new_process
from kdet.pipelines.inference.opening import open_model
from tests.helpers.commands import refusal, run
from tests.helpers.serving import assert_matches, unpadded
from tests.helpers.support import ROOT, tiny_backbone

pytestmark = pytest.mark.xdist_group("export")

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), dtype="uint8")
FILES = [tf.io.encode_png(image).numpy() for image in PIXELS]


def build(**options):
    keras.utils.set_random_seed(0)
    return kdet.build("yolov3-tiny", ["a", "b"], "small", tiny_backbone(), None, 64, **options)


@pytest.fixture(scope="module")
def darknet():
    return kdet.build("yolov3-tiny", ["a"], "small", weights=None, image_size=64)


@pytest.mark.slow
def test_two_signatures_cut_at_the_report_threshold_and_the_long_list_stays(tmp_path):
    model = build(score_threshold=0.0, max_detections=20, nms_threshold=0.1)
    long = kdet.predict(model, PIXELS, 0.0)
    model.report_threshold = cut = float(np.mean(long[0].scores[4:6]))
    model.nms_threshold = 0.9
    served = open_model(kdet.export(model, tmp_path, iou=0.1))
    assert model.nms_threshold == 0.9
    assert (served.score_threshold, served.report_threshold, served.nms_threshold) == (0, cut, 0.1)

    short = [found.detections.select(found.scores > cut) for found in long]
    assert len(short[0].scores) == 5 < len(long[0].scores)
    signatures = served._loaded.signatures
    assert set(signatures) == {"serving_default", "pixels", "object_detection"}
    for found in (
        signatures["serving_default"](image_bytes=tf.constant(FILES)),
        signatures["pixels"](images=tf.constant(PIXELS)),
    ):
        assert_matches(unpadded(found), short)
        for key, padding in {"boxes": 0, "scores": 0, "labels": -1, "class_names": b""}.items():
            assert_array_equal(found[key][0, 5:], padding)
    api = signatures["object_detection"](input_tensor=tf.constant(PIXELS))
    assert_allclose(api["num_detections"], [len(found.scores) for found in long])
    assert_matches(served.detect(FILES), long)
    assert_matches(kdet.predict(served, PIXELS, 0.0), long)


@pytest.mark.parametrize(
    ("report", "score", "iou", "expected"),
    [
        (None, None, None, (0.005, 0.3, 0.45)),
        (0.4, None, None, (0.005, 0.4, 0.45)),
        (0.4, 0.6, 0.0, (0.005, 0.6, 0.0)),
        (0.4, 0.0, 0.7, (0.0, 0.0, 0.7)),
        (None, 0.001, None, (0.001, 0.001, 0.45)),
    ],
)
def test_which_thresholds_an_export_gets(report, score, iou, expected):
    assert _thresholds(build(report_threshold=report), score, iou) == expected


@pytest.mark.slow
def test_the_command_sets_the_thresholds_and_uploads(tmp_path):
    build(report_threshold=0.4).save(file := tmp_path / "a.keras")
    url = f"memory://{tmp_path.name}/export"
    assert run("export", file, "--out", url, "--score", 0.6, "--iou", 0.2) == f"{url}/1\n"
    fsspec.filesystem("memory").get(f"{url}/1", str(tmp_path / "1"), recursive=True)
    served = open_model(tmp_path / "1")
    assert (served.report_threshold, served.nms_threshold) == (0.6, 0.2)
    assert json.loads((tmp_path / "1/assets.extra/kdet.json").read_text())["format_version"] == 2


def test_settings_that_cannot_be_exported_are_refused(darknet, tmp_path):
    for options, message in [
        ({"score": 30}, "score must be from 0 to 1"),
        ({"iou": float("nan")}, "iou must be from 0 to 1"),
        ({"score": 0.5, "format": "darknet"}, "Darknet files hold no score"),
    ]:
        with pytest.raises(kdet.InputError, match=message):
            kdet.export(darknet, tmp_path, **options)
    too_many = refusal("export", "unopened", "--out", tmp_path, "--max-detections", 2 * 10**9)
    assert "max_detections must be from 1 to 100,000" in too_many
    assert not list(tmp_path.iterdir())


def test_a_remote_export_takes_the_next_number_in_the_store(darknet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/export"
    store.pipe(f"{url}/9/model.cfg", b"older")
    assert kdet.export(darknet, f"{url}/", "darknet") == f"{url}/10"
    assert not list(tmp_path.iterdir())
    local = kdet.export(darknet, tmp_path, "darknet")
    expected = {f"10/{file.name}": file.read_bytes() for file in local.iterdir()}
    found = {path.partition("/export/")[2]: store.cat(path) for path in store.find(url)}
    assert found == expected | {"9/model.cfg": b"older"}


def warn_and_refuse(model, folder):
    logging.getLogger("kdet.writer").warning("100%% of %s", model.class_names)
    raise kdet.InputError("one line\nand another")


@pytest.mark.slow
def test_messages_come_back_from_the_process_that_exports_for_jax(tmp_path, caplog, monkeypatch):
    monkeypatch.chdir(ROOT)  # where that process finds this module
    with pytest.raises(kdet.InputError, match=r"^one line\nand another$"):
        _in_new_process(warn_and_refuse, build(), tmp_path / "model")
    assert caplog.record_tuples[-1][1:] == (logging.WARNING, "100% of ['a', 'b']")


@contextmanager
def room_for(size):
    """A real failure of the system's `write`, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("format", ["darknet", pytest.param("savedmodel", marks=pytest.mark.slow)])
def test_a_full_disk_gives_one_error_and_leaves_no_version(darknet, format, tmp_path):
    with pytest.raises(OSError) as caught, room_for(100_000):
        kdet.export(darknet, tmp_path, format)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path))
    assert not list(tmp_path.iterdir())
