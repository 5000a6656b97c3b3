"""Cameras and streams. The stream is a server of the test's own, and the camera is a stand-in."""

import io
import json
import signal
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from queue import SimpleQueue

import cv2
import pytest
from PIL import Image

import kdet
from kdet.pipelines.images.live import LiveSource
from kdet.pipelines.images.video import read_frames
from tests.helpers.commands import refusal, run
from tests.helpers.serving import local_server
from tests.pipelines.inference.test_prediction import WhiteBlocks, picture

NEVER = 60  # seconds; only a failing test waits so long


def frame(number):
    return picture((64, 64), [[number, 16, number + 16, 32]])


@pytest.fixture(autouse=True)
def blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kdet.pipelines.inference.opening.load_model", lambda _: WhiteBlocks())


class Camera:
    """In place of `cv2.VideoCapture`. It gives the numbers' frames, and ends at a None."""

    def __init__(self, *numbers):
        self.numbers, self.asked, self.is_released = SimpleQueue(), SimpleQueue(), False
        for number in numbers:
            self.numbers.put(number)

    def read(self):
        self.asked.put(None)
        number = self.numbers.get(timeout=NEVER)
        return (False, None) if number is None else (True, frame(number))

    def get(self, key):
        return {cv2.CAP_PROP_FPS: 30.0, cv2.CAP_PROP_FRAME_COUNT: -1.0}[key]

    def release(self):
        self.is_released = True


def plug_in(camera, monkeypatch):
    usual = cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda *given: usual(*given) if given[1:] else camera)


def test_frames_that_come_while_the_model_is_busy_are_dropped(monkeypatch):
    plug_in(camera := Camera(0), monkeypatch)
    found = kdet.stream_predictions(WhiteBlocks(), 0)
    seen = [next(found)]
    camera.asked.get(), camera.asked.get(timeout=NEVER)
    for burst in ([1, 2, 3], [4], [5, 6]):
        for number in burst:
            camera.numbers.put(number)
            camera.asked.get(timeout=NEVER)  # for the next, so this one has arrived
        seen.append(next(found))
    camera.numbers.put(None)
    assert list(found) == [] and camera.is_released
    assert [(p.frame, p.boxes[0, 0]) for p in seen] == [(0, 0), (3, 3), (4, 4), (6, 6)]
    assert 0 == seen[0].time < seen[1].time < seen[2].time < seen[3].time < NEVER
    assert seen[1].draw().size == (64, 64) and seen[1].stem == "camera0_000003"


def test_ctrl_c_ends_a_camera_and_completes_its_results(monkeypatch):
    camera, before = Camera(0), signal.getsignal(signal.SIGINT)
    plug_in(camera, monkeypatch)

    def interrupting(message):
        if camera.asked.qsize() <= 2 and "frame 0" in message:
            signal.raise_signal(signal.SIGINT)
            camera.numbers.put(1)  # the camera itself never ends

    monkeypatch.setattr("click.echo", interrupting)
    run("predict", "MODEL", 0, "--out", "out")
    lines = [*map(json.loads, Path("out/detections.jsonl").read_text().splitlines())]
    assert {line["image"] for line in lines} == {"camera 0"}
    assert len(list(read_frames(Path("out/camera0.mp4")))) == len(lines)
    assert camera.is_released and signal.getsignal(signal.SIGINT) is before


class MotionJpeg(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith("/video"):
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        for number in range(40):
            Image.fromarray(frame(number)).save(file := io.BytesIO(), "JPEG", quality=95)
            head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {file.tell()}\r\n\r\n"
            self.wfile.write(head.encode() + file.getvalue() + b"\r\n")


def test_a_stream_goes_to_every_output_without_its_password():
    with local_server(MotionJpeg) as url:
        secret = url.replace("//", "//me:secret@")
        options = ["--json", "--format", "yolo", "--out", "out"]
        printed = run("predict", "MODEL", f"{secret}video?key=secret", *options)
        refused = refusal("predict", "MODEL", f"{secret}absent")
    lines = [*map(json.loads, printed.splitlines())]
    assert (lines[0]["frame"], lines[-1]["frame"], lines[0]["image"]) == (0, 39, f"{url}video")
    assert all(line["detections"][0]["box"][0] == line["frame"] for line in lines)
    assert len(list(Path("out/images").glob("stream_*.jpg"))) == len(lines)
    assert len(list(read_frames(Path("out/drawn/stream.mp4")))) == len(lines)
    assert refused == f"Error: {url}absent: cannot be opened, or gives no video"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://me:se@cret@host:554/live?key=secret", "rtsp://host:554/live"),
        ("http://host/video?user=me@example.org&password=secret", "http://"),
        ("rtsp://me:secret?@host/live", "rtsp://"),
    ],
)
def test_no_part_of_a_password_or_query_is_shown(url, shown):
    assert str(LiveSource(url)) == shown


def test_what_names_a_live_source(monkeypatch):
    Path("7").mkdir()
    names = [
        LiveSource.named_by(given) for given in ("1", 2, "/dev/video3", "7", "a.mp4", Path("0"))
    ]
    assert [*map(str, names)] == ["camera 1", "camera 2", "camera 3", "None", "None", "None"]
    assert "give it alone" in refusal("predict", "MODEL", 0, 1)
    with pytest.raises(kdet.InputError, match="may never end"):
        kdet.predict(WhiteBlocks(), 0)
    plug_in(Camera(None), monkeypatch)
    assert "camera 5: cannot be opened" in refusal("predict", "MODEL", 5)
