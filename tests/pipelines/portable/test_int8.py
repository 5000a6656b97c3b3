"""Quantisation: the plan, and its effect on a trained model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kdet
from kdet.evaluation.types import Detections
from kdet.pipelines.exporting import calibration
from kdet.pipelines.portable.formats import PORTABLE
from kdet.pipelines.portable.quantization import Kind, Planner, Step, kernel_codes
from tests.helpers.commands import run
from tests.helpers.datasets import CLASS_NAMES, scenes, write_voc
from tests.helpers.runtimes import file_in, in_onnxruntime, in_openvino, operations
from tests.helpers.support import tiny_backbone
from tests.pipelines.portable.conftest import PIXELS

pytestmark = pytest.mark.xdist_group("portable")


def test_output_layers_decoding_and_normalisation_stay_in_float():
    kinds = [Kind.WEIGHTED, Kind.MOVING, Kind.WEIGHTED, Kind.OTHER, Kind.ELEMENTWISE]
    kinds += [Kind.WEIGHTED, Kind.WEIGHTED, Kind.ELEMENTWISE, Kind.CHOOSING]
    steps = [Step(kind, [n], [n + 1]) for n, kind in enumerate(kinds)]
    images = [np.float32([-1, 2]), np.float32([-3, 4.2])]
    planner = Planner(steps, lambda names: ([x * (n + 1) for n in names] for x in images))
    assert [planner.plan(share).steps for share in (0, 0.25, 1)] == [{0, 1, 2, 5}, {2, 5}, set()]
    assert planner.scales[0] == (pytest.approx(5.1 / 255), 100)
    assert planner.scales[2] == planner.scales[1] != planner.scales[0]


def test_each_output_channel_has_its_own_step():
    kernel = np.random.default_rng(0).normal(size=(3, 50)) * [[1], [0.01], [0]]
    codes, steps = kernel_codes(kernel, 0, 64)
    assert np.abs(codes).max(axis=1).tolist() == [64, 64, 0] and steps.min() > 0
    assert (np.abs(codes * steps[:, None] - kernel) <= steps[:, None] / 2).all()


@pytest.mark.parametrize(("shape", "window"), [((6, 5, 3, 3), (2, 3)), ((6, 5, 5, 4), (1, 2))])
def test_the_rounding_errors_in_a_window_cancel(shape, window):
    kernel = np.random.default_rng(0).normal(size=shape)
    codes, steps = kernel_codes(kernel, 0, window=window)
    exact = kernel / steps[:, None, None, None]
    assert np.abs((codes - exact).sum(axis=window)).max() <= 0.5
    assert np.abs((exact.round() - exact).sum(axis=window)).max() > 1
    assert np.abs(codes - exact).max() < 1 and (codes - exact).std() < 0.35


def test_drift_counts_changed_and_lost_detections():
    first = Detections(np.float32([[0, 0, 10, 10]]), np.float32([0.8]), np.int32([1]))
    moved = Detections(np.float32([[0, 0, 10, 8]]), np.float32([0.7]), np.int32([1]))
    none = first.select(slice(0))
    drifts = [calibration.drift([x], [first]) for x in (first, moved, none)]
    assert drifts == pytest.approx([0, 0.1 + 0.2 / 2, 0.8 + 0.5])
    assert calibration.drift([first], [none]) == 0


def test_more_layers_stay_in_float_until_the_boxes_stay(versions, format, tmp_path, monkeypatch):
    content = file_in(versions[format]).read_bytes()
    file, counts = tmp_path / PORTABLE[format].file_name, []
    for drifts in ([0, 0], [0, 1, 1, 1, 0.04], [0, 1, 1, 1, 1, 1]):
        file.write_bytes(content)
        monkeypatch.setattr(calibration, "drift", lambda *_, rest=drifts: rest.pop(0))
        calibration.quantize(file, PORTABLE[format], PIXELS)
        assert not drifts and file.stat().st_size < 0.4 * len(content)
        counts.append(sum(name in ("QUANTIZE", "QuantizeLinear") for name in operations(file)))
    assert counts[0] >= counts[1] > counts[2] == 0


@pytest.mark.slow
def test_the_command_prints_ap_latency_and_size(tmp_path):
    model = kdet.build("yolov2", CLASS_NAMES, "small", tiny_backbone(), None, 64)
    model.save(file := tmp_path / "a.keras")
    data = write_voc(tmp_path / "data", scenes())
    options = ["--format", "litert", "--int8", "--data", data, "--out", tmp_path]
    header, before, after, version = run("export", file, *options).splitlines()
    assert (header.split(), version) == (["AP", "ms", "MB"], str(tmp_path / "1"))
    ap, milliseconds, size = map(float, after.removeprefix("litert, int8").split())
    assert ap == pytest.approx(kdet.evaluate(version, data)["AP"], abs=1e-3) and milliseconds > 0
    assert size == pytest.approx(file_in(tmp_path / "1").stat().st_size / 1e6, abs=0.05)
    assert float(before.split()[-1]) > 3 * size


@pytest.mark.slow
def test_a_trained_model_keeps_its_ap(fastest, format, real_data, tmp_path):
    model, files = fastest
    data = kdet.load_dataset(real_data / "coco30")
    canvases = calibration.training_canvases(model, data)
    (file := tmp_path / files[format].name).write_bytes(files[format].read_bytes())
    calibration.quantize(file, PORTABLE[format], canvases)
    before, after = (kdet.evaluate(path, data, "all")["AP"] for path in (files[format], file))
    assert before > 0.1 and before - after <= 0.015
    assert {"QUANTIZE", "QuantizeLinear"}.intersection(operations(file))
    if format == "onnx":
        ours, theirs = (run(file, canvases[:4]) for run in (in_openvino, in_onnxruntime))
        assert_allclose(ours["scores"][:, 0], theirs["scores"][:, 0], atol=0.1)
