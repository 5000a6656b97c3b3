"""Chosen classes, tables, times, grey arrays, notebooks, and the model called coco."""

import base64
import csv
import io
import json
import re
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import kdet
from kdet.cli import main
from kdet.pipelines.images.video import time_of_frame
from kdet.pipelines.inference.class_choice import chosen_labels
from kdet.pipelines.inference.opening import means_published
from kdet.pipelines.inference.outputs.tables import as_text
from kdet.weights import coco_checkpoints
from tests.helpers.commands import refusal, run
from tests.helpers.serving import local_server
from tests.pipelines.inference.test_outputs import BOX, film, photos
from tests.pipelines.inference.test_prediction import WhiteBlocks, picture


class Animals(WhiteBlocks):
    """Sees two of its first class, one of its second and one of its third in every picture."""

    def __init__(self, names=("cat", "dog", "fox", "owl"), **options):
        super().__init__(**options)
        self.class_names = list(names)

    def blocks_in(self, images):
        boxes = np.float32([[x, 0, x + 9, 9] for x in (0, 10, 20, 30)])
        columns = boxes, np.float32([0.9, 0.8, 0.7, 0.6]), np.int32([0, 1, 0, 2])
        return [np.stack([column] * len(images)) for column in columns]


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Sets what MODEL is."""
    monkeypatch.chdir(tmp_path)
    target = "kdet.pipelines.inference.opening.load_model"
    return lambda model: monkeypatch.setattr(target, lambda _: model)


def table(file):
    assert Path(file).read_bytes().startswith(b"\xef\xbb\xbf")
    with open(file, encoding="utf-8-sig", newline="") as lines:
        return list(csv.reader(lines))


def test_other_classes_take_no_place_under_the_cap():
    model, pixels = Animals(max_detections=2), picture((64, 64), [])
    (found,) = kdet.predict(model, pixels, 0.0, classes=["fox", "dog"])
    assert (found.class_names, found.labels.tolist()) == (["dog", "fox"], [1, 2])
    assert found.boxes[:, 0].tolist() == [10, 30]
    assert next(kdet.stream_predictions(model, iter([pixels]), classes="owl")).class_names == []


def test_the_names_of_classes():
    names = ["animal", "dog", "terrier", "sofa", "nuts, mixed"]
    model = SimpleNamespace(class_names=names, parents=[-1, 0, 1, -1, -1])
    assert chosen_labels(model, "couch, terrier,sofa") == [3, 2]
    assert chosen_labels(model, ["nuts, mixed", "animal"]) == [4, 0, 1, 2]
    for classes, message in [
        ("Dogs", "no class 'Dogs'; did you mean 'dog'"),
        ("yeti", "no class 'yeti'; it has animal, dog"),
        ([], "at least one"),
    ]:
        with pytest.raises(kdet.InputError, match=message):
            chosen_labels(model, classes)


def test_an_unknown_class_leaves_no_files(use):
    use(Animals())
    photos("a.png")
    assert "did you mean 'cat'" in refusal("predict", "MODEL", "a.png", "--classes", "cats")
    assert not Path("runs").exists()


def test_tables_of_detections_and_counts(use):
    use(Animals(["élan", "=1+1", "fox", "total"]))
    photos('@a, "b".png')
    film("film.avi", rate=8, count=2)
    options = ["--format", "csv", "--classes", "=1+1,élan", "--classes", "total", "--out", "out"]
    printed = run("predict", "MODEL", "*", *options)
    assert printed.splitlines()[2] == "film.avi, frame 1 (0:00.12): 2 élan, 1 =1+1"
    assert table("out/counts.csv") == [
        ["image", "frame", "time", "total", "'=1+1", "élan", "total (class)"],
        ['\'@a, "b".png', "", "", "3", "1", "2", "0"],
        ["film.avi", "0", "0.0", "3", "1", "2", "0"],
        ["film.avi", "1", "0.125", "3", "1", "2", "0"],
    ]
    headings, *rows = table("out/detections.csv")
    assert headings == ["image", "frame", "time", "class", "score", "x1", "y1", "x2", "y2"]
    assert len(rows) == 9
    assert rows[7] == ["film.avi", "1", "0.125", "'=1+1", "0.8", "10.0", "0.0", "19.0", "9.0"]


def test_a_picture_of_nothing_has_its_counts(use):
    use(Animals())
    photos("caf\udce9.png")
    run("predict", "MODEL", ".", "--format=csv", "--classes=owl", "--no-pictures", "--out=out")
    assert table("out/counts.csv")[1:] == [["caf\\udce9.png", "", "", "0", "0"]]
    assert len(table("out/detections.csv")) == 1


def test_text_stays_text_in_a_spreadsheet():
    formulas = ["=A1", "+1", "-x", "@a", " =A1", "\t1", "\r=A1", "\uff1dA1", "'quoted"]
    values = [
        "007",
        "1.50",
        "1-2",
        "3/4",
        "1e5",
        "5%",
        "12:30",
        "1" * 16,
        "TRUE",
        "MARCH1",
        "2-Sep",
    ]
    assert [as_text(text) for text in formulas + values] == [f"'{t}" for t in formulas + values]
    plain = ["cat", "0", "17", "2024/001.jpg", "./a.jpg", "a=b", "marmot", "7up", "猫"]
    assert [as_text(text) for text in plain] == plain


def test_frames_have_times(use):
    use(Animals())
    film("film.avi", rate=8)
    lines = map(json.loads, run("predict", "MODEL", "film.avi", "--json").splitlines())
    assert [(line["frame"], line["time"]) for line in lines] == [(0, 0), (1, 0.125), (2, 0.25)]
    (found,) = kdet.predict(Animals(), picture((8, 8), []), classes="owl")
    assert found.time is None and "time" not in found.to_json()
    for seconds, shown in [(59.999, "1:00.00"), (3723.5, "1:02:03.50")]:
        late = replace(found, frame=7, time=seconds)
        assert late.summary() == f"image, frame 7 ({shown}): nothing"


def test_a_frames_own_time_stamp_wins_over_the_rate():
    def after(before, milliseconds):
        return time_of_frame({cv2.CAP_PROP_POS_MSEC: milliseconds, cv2.CAP_PROP_FPS: 4}, before)

    assert [after(None, 0), after(1.0, 1900), after(1.0, 0)] == [0, 1.9, 1.25]


def test_grey_arrays():
    grey = picture((64, 128), [BOX])[..., 0]
    model = WhiteBlocks(bit_depth=12)
    found = kdet.predict(model, [grey, grey[..., None], grey.astype("uint16") * 16])
    found += kdet.predict(model, grey) + kdet.predict(model, grey[None, ..., None])
    assert [(p.size, p.boxes.tolist()) for p in found] == [((64, 128), [BOX])] * 5
    assert found[2].draw().getpixel((24, 32)) == (255, 255, 255)
    for bad in (grey / 255, grey[0], grey[:0], np.stack([grey] * 2)):
        with pytest.raises(kdet.InputError, match=r"must be uint8 RGB \[h, w, 3\] or grey"):
            kdet.predict(model, bad)


def test_a_notebook_shows_pictures(use):
    photos("<b>.png", size=(64, 2048))
    found = kdet.predict(Animals(), ["<b>.png", *[picture((64, 64), [])] * 13], classes="cat")
    assert Image.open(io.BytesIO(found[0]._repr_jpeg_())).size == (1024, 32)
    page = found._repr_html_()
    sources = re.findall(r'base64,([^"]+)', page)
    assert len(sources) == 12 and page.endswith("and 2 more</p>")
    assert "&lt;b&gt;.png: 2 cat" in page
    assert np.asarray(Image.open(io.BytesIO(base64.b64decode(sources[1])))).max() > 200
    Path("<b>.png").unlink()
    assert found[0]._repr_jpeg_() is None and found._repr_html_().count("<img") == 11


@pytest.fixture
def published(use, monkeypatch):
    """In place of the download and the cache, which the tests of torchvision's weights cover."""
    real = [name for name in coco_checkpoints.CATEGORIES if name]
    monkeypatch.setattr("kdet.factory.open_weights", opened := Mock())
    opened.return_value = Animals([*real, "N/A 12"])
    photos("a.png")
    return opened


def test_coco_is_a_model_in_every_command(published, monkeypatch):
    printed = run("predict", "coco", "a.png", "--format", "coco", "--out", ".")
    assert printed == "a.png: 2 person, 1 bicycle, 1 car\n"
    assert len(kdet.load_dataset("coco").class_names) == 80
    command = ["eval", "coco", "--data", "coco", "--split", "all", "--json"]
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert json.loads(result.stdout)["AP"] == pytest.approx(1)
    assert "./coco holds no model, so coco means torchvision's retinanet" in result.stderr
    monkeypatch.setattr("kdet.pipelines.exporting.export.write_saved_model", write := Mock())
    write.side_effect = lambda model, folder, thresholds: folder.mkdir()
    assert run("export", "coco:ssd300") == "export/1\n"
    assert write.call_args.args[0] is published.return_value
    models = [call.args for call in published.call_args_list]
    assert models == [("coco", "retinanet")] * 2 + [("coco", "ssd300")]


@pytest.mark.parametrize(
    "file", ["coco", "coco/best.keras", "coco/3/model.onnx", "coco/2017/a.jpg"]
)
def test_a_model_at_the_path_coco_wins(file, use):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).touch()
    assert means_published("coco") == file.endswith(".jpg")
    assert not any(map(means_published, ("./coco", Path("coco"), "coco.keras")))


def test_it_is_said_when_the_users_coco_is_used(use, published, caplog):
    use(own := Animals())
    Path("coco").touch()
    assert kdet.open_model("coco") is own and not published.called
    assert "Using the model in ./coco" in caplog.text


class Absent(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)


def test_a_failed_download_and_an_unknown_name_give_one_message(use, monkeypatch):
    photos("a.png")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with local_server(Absent) as url:
        monkeypatch.setattr(coco_checkpoints, "SERVER", url.rstrip("/"))
        message = refusal("predict", "coco", "a.png")
        assert f"could not fetch {url}retinanet_resnet50_fpn_coco" in message
        assert message.endswith("coco.keras as MODEL")
        assert "ssd300, not 'yolov3'" in refusal("export", "coco:yolov3")
    assert [path.name for path in Path().iterdir()] == ["a.png"]
