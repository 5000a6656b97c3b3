"""What `kdet predict` writes: datasets, odd pictures and videos, stores and full disks."""

import json
import shutil
from pathlib import Path

import cv2
import fsspec
import matplotlib
import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from PIL import Image

import kdet
from kdet.cli import main
from kdet.pipelines.images import fonts
from kdet.pipelines.images.drawing import draw_boxes
from kdet.pipelines.images.video import read_frames, video_writer, writable_rate
from kdet.pipelines.inference.results import Prediction
from tests.helpers.commands import run
from tests.helpers.disks import files_limited_to
from tests.helpers.support import python
from tests.pipelines.inference.test_prediction import WhiteBlocks, picture

BOX = [8, 16, 40, 48]


@pytest.fixture(autouse=True)
def blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kdet.pipelines.inference.opening.load_model", lambda _: WhiteBlocks())


def photos(*names, size=(64, 64)):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(size, [BOX])).save(name)


def film(name, rate=12, count=3, size=(64, 64)):
    writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*"MJPG"), rate, size[::-1])
    for _ in range(count):
        writer.write(picture(size, [BOX]))
    writer.release()


def assert_clean(folder, count):
    """The dataset there has `count` images, each with its box and without colour."""
    dataset = kdet.load_dataset(folder)
    records = [record for split in dataset.stated.values() for record in split]
    assert len(records) == count
    for record in records:
        assert_allclose(record.truth.boxes, [BOX], atol=0.01)
        assert np.ptp(np.asarray(Image.open(record.path)), axis=-1).max() < 9


@pytest.mark.parametrize(
    "names", [("a.png", "classes.png"), ("x/images/a.png", "y/images/a.png"), ("a.png", "a.jpg")]
)
def test_yolo_labels_pair_with_clean_images(names):
    photos(*(f"in/{name}" for name in names))
    film("in/film.avi")
    run("predict", "MODEL", "in", "--format", "yolo", "--out", "out")
    assert_clean("out", 5)
    assert len([*Path("out/drawn").rglob("*.jpg"), *Path("out/drawn").rglob("*.mp4")]) == 3


@pytest.mark.parametrize("formats", [("jsonl", "yolo"), ("yolo", "jsonl")])
@pytest.mark.parametrize("out", ["out", "data", "data/images"])
def test_no_other_run_puts_drawn_pictures_among_the_labelled(formats, out):
    photos(*(inputs := ("data/images/a.png", "data/images/b.png")))
    for format in formats:
        run("predict", "MODEL", *inputs, "--format", format, "--out", out)
    (labels,) = Path(out).rglob("labels")
    assert_clean(labels.parent, 2)
    if out == "out":
        assert_clean(out, 2)


def test_labels_follow_the_folders_of_images_that_are_in_place():
    photos("data/images/train/a.png", "data/images/val/b.png")
    run("predict", "MODEL", "data", "--format", "yolo", "--out", "data")
    assert_clean("data", 2)
    assert len(list(Path("data").rglob("*.png"))) == 2


def test_odd_pictures_cost_no_detections(monkeypatch):
    photos("in/a.png", size=(20, 70_000))
    photos("in/b.png", "in/d.png")
    film("in/c.avi", size=(64, 8200))  # MPEG-4 stops at 8191
    draw = Prediction.draw

    def failing(self, pixels=None):
        if self.name == "b":
            raise MemoryError
        return draw(self, pixels)

    monkeypatch.setattr("kdet.pipelines.inference.results.Prediction.draw", failing)
    run("predict", "MODEL", "in", "--out", "out")
    lines = Path("out/detections.jsonl").read_text().splitlines()
    assert [Path(json.loads(line)["image"]).stem for line in lines] == [*"abcccd"]
    assert {p.name for p in Path("out").glob("[!.]*")} == {"a.png", "d.jpg", "detections.jsonl"}
    assert Image.open("out/a.png").size == (70_000, 20)


@pytest.mark.parametrize(
    ("rate", "nearest"),
    [(119.947, 119.948), (29.97, 29.97), (1000.37, 1000.375), (9e4, 65_535), (0, 25)],
)
def test_every_frame_rate_is_written(rate, nearest):
    assert writable_rate(rate) == nearest
    film("a.avi", rate := min(rate, 999) or 25)
    with video_writer(Path("b.mp4"), Path("a.avi"), (64, 64)) as write:
        for frame in read_frames(Path("a.avi")):
            write(frame)
    assert cv2.VideoCapture("b.mp4").get(cv2.CAP_PROP_FPS) == pytest.approx(rate, abs=0.002)


def test_a_video_that_lacks_only_its_last_byte_is_not_kept():
    def copy(name):
        with video_writer(Path(name), Path("a.avi"), (64, 64)) as write:
            write(picture((64, 64), [BOX]))
        return Path(name).stat().st_size

    film("a.avi")
    with pytest.raises(OSError, match="too large"), files_limited_to(copy("b.mp4") - 1):
        copy("c.mp4")
    assert not Path("c.mp4").exists()


def test_results_go_to_a_store_and_overwrite_nothing(tmp_path):
    photos("a.png")
    for _ in range(2):
        run("predict", "MODEL", "a.png", "--out", url := f"memory://{tmp_path}/out")
    stored = dict(fsspec.get_mapper(url))
    assert set(stored) == {"a.jpg", "a-2.jpg", "detections.jsonl", "detections-2.jsonl"}
    assert json.loads(stored["detections.jsonl"])["detections"][0]["box"] == BOX
    run("predict", "MODEL", "a.png", "--format", "yolo", "--out", f"{url}2")
    assert_clean(f"{url}2", 1)
    assert list(tmp_path.iterdir()) == [tmp_path / "a.png"]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "options",
    [
        "a.png",
        "a.avi",
        "a.avi --no-pictures --format jsonl --format coco",
        "a.png --no-pictures --format yolo",
        "a.avi --no-pictures --format csv",
        "a.png --no-pictures --format voc",
    ],
)
def test_a_full_disk_gives_one_message_and_nothing_that_looks_whole(options):
    photos("a.png")
    film("a.avi")
    with files_limited_to(20):
        result = CliRunner().invoke(
            main, f"predict MODEL {options} --out out", catch_exceptions=False
        )
    (message,) = result.stderr.splitlines()
    assert result.exit_code == 1 and message.endswith(": File too large")
    assert all(".partial" in path.name for path in Path("out").glob("[!.]*"))


def drawn(text, label=0):
    """Where the picture has text, whatever the class's colour."""
    canvas, boxes = Image.new("RGB", (1000, 200), "white"), np.float32([[10, 50, 190, 190]])
    return (np.asarray(draw_boxes(canvas, boxes, np.array([label]), [text])).max(-1) < 99).tobytes()


@pytest.fixture
def installed(monkeypatch):
    """The system's font files."""
    monkeypatch.setattr(fonts, "_system_files", lambda: files)
    fonts._file_with.cache_clear()
    fonts._warn_of_missing_font.cache_clear()
    yield (files := [])
    fonts._file_with.cache_clear()


def test_accents_and_cyrillic_need_no_system_font(installed, caplog):
    assert len({drawn(text) for text in ("é", "è", "кот", "пёс", "#0")}) == 5
    assert drawn("e\u0301") == drawn("é") and not caplog.text


def test_a_system_font_supplies_what_dejavu_lacks(installed, tmp_path, caplog):
    (tmp_path / "broken.ttf").write_text("not a font")
    stix = shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf"), tmp_path)
    installed += [tmp_path / "broken.ttf", Path(stix)]
    runs = fonts.runs_of("の 0.90", 12, "#0")
    assert [(run, font.getname()[0]) for run, font in runs] == [
        ("の", "STIXGeneral"),
        (" 0.90", "DejaVu Sans"),
    ]
    assert drawn("の") != drawn("é") and not caplog.text


def test_without_a_font_classes_go_by_their_numbers(installed, caplog):
    assert [run for run, _ in fonts.runs_of("小猫 0.90", 12, "#7")] == ["#7", " 0.90"]
    assert drawn("猫", 1) == drawn("#1", 1) != drawn("狗", 2)
    assert caplog.text.count("fonts-noto-cjk") == 1


def test_ascii_labels_do_not_import_matplotlib():
    script = """
import sys
from kdet.pipelines.images.fonts import runs_of
runs_of("cat 0.90", 12, "#0")
print("matplotlib" in sys.modules)
"""
    assert python("-c", script).strip() == "False"
