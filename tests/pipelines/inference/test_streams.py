"""Live and fast iterators, and the thresholds of a prediction."""

import json
import sqlite3
import threading

import numpy as np
import pytest
from PIL import Image

import kdet
from kdet.pipelines.inference import batching, pacing
from tests.helpers.commands import run
from tests.pipelines.inference.test_prediction import WhiteBlocks, picture

NEVER = 60  # seconds; only a failing test waits so long


def frame(n):
    return picture((64, 64), [[n, 0, n + 9, 9]])


@pytest.fixture
def batches(monkeypatch):
    """The rows of each batch that has run."""
    seen, original = [], batching._run

    def noting(model, batch, rows, *limits):
        seen.append(rows)
        return original(model, batch, rows, *limits)

    monkeypatch.setattr(batching, "_run", noting)
    monkeypatch.setattr(batching.processor, "is_slow_on_one_image", lambda: False)
    return seen


@pytest.mark.parametrize("bursts", [[1, 1, 1], [3, 1, 10, 2]])
def test_no_result_waits_for_a_later_frame(bursts, batches, monkeypatch):
    monkeypatch.setattr(pacing, "SLOW_SECONDS", NEVER)  # so only blocking shows the pauses
    results = threading.Semaphore(0)

    def camera():
        numbers = iter(range(sum(bursts)))
        for count in bursts:
            yield from (frame(next(numbers)) for _ in range(count))
            assert all(results.acquire(timeout=NEVER) for _ in range(count))

    for n, found in enumerate(kdet.stream_predictions(WhiteBlocks(), camera(), batch_size=8)):
        assert found.boxes.tolist() == [[n, 0, n + 9, 9]]
        results.release()
    assert n == sum(bursts) - 1 and set(batches) <= {1, 8}


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_slow_source_is_never_read_ahead(batch_size, batches, monkeypatch):
    monkeypatch.setattr(pacing, "SLOW_SECONDS", -1)
    taken = []
    camera = (taken.append(n) or frame(n) for n in range(5))
    found = kdet.stream_predictions(WhiteBlocks(), camera, batch_size=batch_size)
    assert [len(taken) for _ in found] == [1, 2, 3, 4, 5]
    assert batches == [1] * 5


def test_a_fast_iterator_keeps_full_batches(batches, monkeypatch):
    monkeypatch.setattr(pacing, "SLOW_SECONDS", NEVER)
    monkeypatch.setattr(pacing, "PATIENCE_SECONDS", NEVER)
    found = kdet.stream_predictions(WhiteBlocks(), map(frame, range(19)), batch_size=8)
    assert [p.boxes[0, 0] for p in found] == list(range(19))
    assert batches == [8, 8, 8]


def test_an_iterators_error_follows_the_results_before_it():
    def camera():
        yield frame(0)
        raise OSError("unplugged")

    found = kdet.stream_predictions(WhiteBlocks(), camera())
    assert len(next(found).boxes) == 1
    with pytest.raises(OSError, match="unplugged"):
        next(found)
    assert list(kdet.stream_predictions(WhiteBlocks(), iter([]))) == []


def test_an_iterator_can_stay_in_its_own_thread():
    def frames():
        return (frame(n) for (n,) in sqlite3.connect(":memory:").execute("values (1), (2)"))

    assert len(kdet.predict(WhiteBlocks(), frames())) == 2
    assert len(list(kdet.stream_predictions(WhiteBlocks(), frames(), batch_size=1))) == 2


class Overlapping(WhiteBlocks):
    """Scores of 0.9, 0.4 and 0.2. The first two boxes have an IoU of 1/3."""

    def blocks_in(self, images):
        boxes = np.float32([[[0, 0, 20, 20], [10, 0, 30, 20], [40, 40, 60, 60]]] * len(images))
        scores = np.float32([[0.9, 0.4, 0.2]] * len(images))
        return boxes, scores, np.zeros(scores.shape, "int32")


@pytest.mark.parametrize("tile", [None, 64])
@pytest.mark.parametrize(
    ("stored", "options", "count"),
    [(None, {}, 2), (0.5, {}, 1), (0.0, {}, 3), (0.5, {"score": 0.1}, 3), (None, {"iou": 0.3}, 1)],
)
def test_the_models_threshold_is_the_default(tile, stored, options, count, tmp_path, monkeypatch):
    model = Overlapping(report_threshold=stored, tile=tile)
    Image.fromarray(frame(0)).save(path := tmp_path / "a.png")
    assert len(kdet.predict(model, path, **options)[0].boxes) == count
    assert len(next(kdet.stream_predictions(model, path, **options)).boxes) == count
    assert (model.report_threshold, model.nms_threshold) == (stored, 0.5)
    monkeypatch.setattr("kdet.pipelines.inference.opening.load_model", lambda _: model)
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert len(json.loads(run("predict", "MODEL", path, "--json", *flags))["detections"]) == count
