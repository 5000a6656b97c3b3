"""Streams of pictures, tiles and output formats, with a detector whose answers are known."""

import json
import os
from dataclasses import replace

import cv2
import keras
import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage

import kdet
from kdet.cli import main
from kdet.evaluation.coco import coco_metrics
from kdet.evaluation.types import Detections, Truth, box_areas
from kdet.pipelines.feeding import feed
from kdet.pipelines.feeding.tile_records import tile_records
from kdet.pipelines.images.tiles import tiles_of
from kdet.pipelines.training.model_setup import detector_for
from kdet.pipelines.training.settings import TrainConfig
from tests.helpers.commands import refusal, run
from tests.helpers.datasets import write_yolo


class WhiteBlocks(kdet.Detector):
    """Finds every white block exactly, also one that the edge cuts."""

    loss_names = ()

    def __init__(self, **options):
        super().__init__(keras.Sequential(), ["block"], image_size=64, **options)
        self.jit_compile = False

    def shortlist(self, images):
        columns = tf.numpy_function(self.blocks_in, [images], [tf.float32, tf.float32, tf.int32])
        return dict(zip(("boxes", "scores", "labels"), columns, strict=True))

    def blocks_in(self, images):
        boxes, scores = (
            np.zeros((len(images), 32, 4), "float32"),
            np.zeros((len(images), 32), "float32"),
        )
        for image, pixels in enumerate(images):
            for n, (ys, xs) in enumerate(
                ndimage.find_objects(ndimage.label(pixels[..., 0] > 160)[0])
            ):
                boxes[image, n], scores[image, n] = (xs.start, ys.start, xs.stop, ys.stop), 0.9
        return boxes, scores, np.zeros(scores.shape, "int32")


def picture(size, boxes):
    pixels = np.zeros((*size, 3), "uint8")
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2] = 255
    return pixels


def scattered(rng, size):
    """Blocks of up to 16 px, a quarter of a tile, that do not touch."""
    cells = np.argwhere(rng.random((size[1] // 23, size[0] // 23)) < 0.5) * 23
    corners = cells + rng.integers(0, 6, cells.shape)
    return np.hstack([corners, corners + rng.integers(4, 17, cells.shape)]).tolist()


@pytest.fixture
def blocks(monkeypatch):
    """Makes MODEL, whatever it names, that detector."""
    monkeypatch.setattr("kdet.pipelines.inference.opening.load_model", lambda _: WhiteBlocks())


@pytest.mark.parametrize("size", [(30, 50), (64, 64), (65, 300), (333, 250)])
def test_tiles_give_each_object_once_and_whole(size):
    boxes = scattered(np.random.default_rng(size), size)
    model = WhiteBlocks(tile=64, max_detections=20)  # of each tile
    first, second = kdet.predict(model, [picture(size, boxes), picture(size, [])])
    assert sorted(first.boxes.tolist()) == sorted(boxes)
    assert (first.size, len(second.boxes)) == (size, 0)


@pytest.mark.parametrize("length", [1, 64, 65, 112, 113, 1000])
def test_tiles_cover_the_picture_and_overlap_by_a_quarter(length):
    starts = np.array([tile.origin[1] for tile in tiles_of((64, length), (64, 64))])
    assert (starts[0], starts[-1]) == (0, max(length - 64, 0))
    assert (np.diff(starts) <= 48).all()


def block_dataset(root, size, count=3):
    rng = np.random.default_rng(0)
    content = {
        split: {
            f"{split}{n}": (*size, [(0, box) for box in scattered(rng, size)]) for n in range(count)
        }
        for split in ("train", "val")
    }
    write_yolo(root, content)
    for split, images in content.items():
        for stem, (_, _, objects) in images.items():
            pixels = picture(size, [box for _, box in objects])
            Image.fromarray(pixels).save(root / f"images/{split}/{stem}.jpg", "PNG")
    return root


@pytest.mark.parametrize("cache", [feed.CACHE_BYTES, 5 * 64 * 64 * 3])
def test_training_tiles_have_their_boxes_on_their_pixels(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "CACHE_BYTES", cache)
    model = WhiteBlocks(tile=64)
    model.class_names = ["cat"]
    batches = kdet.batches(block_dataset(tmp_path, (100, 150)), "train", model, batch_size=2)
    epochs = [list(batches.unbatch().as_numpy_iterator()) for _ in range(2)]
    assert len(batches) == 9
    first, second = ([x.tobytes() for x, _ in epoch] for epoch in epochs)
    assert first != second and len(set(first)) == 18 and set(first) == set(second)
    for x, y in epochs[0]:
        assert_array_equal(x, picture((64, 64), y["boxes"][y["labels"] >= 0].round().astype(int)))


def test_training_saves_the_tile_and_makes_room_for_full_images(tmp_path):
    data = kdet.load_dataset(block_dataset(tmp_path, (400, 400), count=1))
    settings = {
        "model": "faster-rcnn-fpn",
        "preset": "small",
        "weights": "none",
        "data": "x",
        "tile": 64,
    }
    tiled, choices = detector_for(TrainConfig.load(None, settings), data)
    tiled = type(tiled).from_config(tiled.get_config())
    assert (tiled.tile, tiled.image_size, choices["tile"]) == ((64, 64),) * 3
    assert (tiled.max_detections, tiled.max_proposals) == (100, 128)
    assert 133 < max(len(r.truth.labels) for r in data.split("train") + data.split("val")) < 200
    whole, _ = detector_for(TrainConfig.load(None, settings | {"tile": 0}), data)
    assert (whole.tile, whole.max_detections, whole.max_proposals) == (None, 300, 600)
    with pytest.raises(kdet.InputError, match="--tile must be a multiple of 32"):
        detector_for(TrainConfig.load(None, settings | {"tile": 50}), data)
    with pytest.raises(kdet.InputError, match="larger --tile"):
        tile_records(
            [replace(r, size=(9, 9), truth=r.truth.select([-1])) for r in data.split("val")], (2, 2)
        )


def test_a_new_tile_replaces_the_image_size_of_a_runs_settings(tmp_path):
    TrainConfig(model="ssd300", data="x", image_size=300).save(tmp_path / "config.yaml")
    assert TrainConfig.load(tmp_path / "config.yaml", {"tile": 1024}).image_size == 1024


@pytest.mark.parametrize("resize", ["letterbox", "stretch"])
def test_evaluation_on_scaled_tiles_that_are_not_square(resize, tmp_path):
    model = WhiteBlocks(tile=(32, 64), resize=resize)
    model.class_names = ["cat"]
    boxes = [[x, y, x + 12, y + 7] for x in range(3, 180, 25) for y in range(2, 80, 15)]
    write_yolo(
        tmp_path, {split: {split: (90, 200, [(0, b) for b in boxes])} for split in ("train", "val")}
    )
    Image.fromarray(picture((90, 200), boxes)).save(tmp_path / "images/val/val.jpg", "PNG")
    assert kdet.evaluate(model, tmp_path)["AP"] == pytest.approx(1)


def test_outputs_keep_namesakes_apart_and_are_not_read_again(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, count in (("a", 1), ("b", 3)):
        (tmp_path / folder).mkdir()
        Image.fromarray(picture((64, 64), [[9 * n, 0, 9 * n + 5, 9] for n in range(count)])).save(
            f"{folder}/1.png"
        )
    for _ in range(2):
        printed = run(
            "predict", "MODEL", ".", "--format", "yolo", "--format", "coco", "--max-detections", 2
        )
        assert printed.splitlines() == ["a/1.png: 1 block", "b/1.png: 2 block"]
    results = json.loads((tmp_path / "runs/predict/results.json").read_text())
    assert [item["image_id"] for item in results] == ["a/1", "b/1", "b/1"]
    assert all(
        (tmp_path / "runs/predict" / name).exists()
        for name in ("drawn/b/1.jpg", "images/b/1.png", "labels/b/1.txt")
    )


def test_perfect_boxes_score_1_with_over_100_in_an_image():
    boxes = np.float32([[20 * n, 0, 20 * n + 9, 9] for n in range(250)])
    labels, flags = np.zeros(250, int), np.zeros(250, bool)
    truth = Truth(boxes, labels, flags, flags, box_areas(boxes))
    figures = coco_metrics([truth], [Detections(boxes, np.linspace(1, 0.5, 250), labels)], ["a"])
    assert (figures["AP_all"], figures["AR100"]) == pytest.approx((1, 0.4))


def test_pictures_are_read_only_a_little_ahead():
    taken = []
    endless = (taken.append(n) or picture((8, 8), []) for n in range(10**6))
    next(kdet.stream_predictions(WhiteBlocks(), endless))
    assert len(taken) <= 24


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos [1]/deep").mkdir(parents=True)
    for n in range(11):
        Image.fromarray(picture((64, 128), [[2 * n, 8, 60, 40]])).save(folder / f"{n:02}.png")
    (folder / "03.png").write_bytes((folder / "03.png").read_bytes()[:90])
    (folder / "notes.jpg").write_text("not an image")
    (folder / "film.mp4").write_text("not a video")
    return folder.parent


def test_unreadable_files_are_reported_and_the_rest_go_on(photos, caplog):
    found = kdet.predict(WhiteBlocks(), photos)
    assert [(p.stem, p.boxes[0, 0]) for p in found] == [
        (f"{n:02}", 2 * n) for n in range(11) if n != 3
    ]
    assert all(name in caplog.text for name in ("03.png", "notes.jpg", "film.mp4"))
    with pytest.raises(kdet.InputError, match=r"03\.png"):
        kdet.predict(WhiteBlocks(), [photos / "deep/02.png", photos / "deep/03.png"])


def test_patterns(photos, blocks):
    printed = run("predict", "MODEL", photos.parent / "**/0[1-4].png", "--json")
    assert [json.loads(line)["image"][-6:] for line in printed.splitlines()] == [
        "01.png",
        "02.png",
        "04.png",
    ]
    assert "no images" in refusal("predict", "MODEL", photos.parent / "*.gif")
    assert "none of the files" in refusal(
        "predict", "MODEL", photos.parent / "*/*/[nf]*", "--out", photos / "out"
    )
    assert not (photos / "out").exists()


def test_coco_results_and_yolo_labels_read_back(photos, blocks, tmp_path):
    (data := tmp_path / "data").mkdir()
    images = (photos / "deep").rename(data / "images")
    run(
        "predict",
        "MODEL",
        images,
        "--format",
        "coco",
        "--format",
        "yolo",
        "--no-pictures",
        "--out",
        data,
    )
    assert {path.name for path in data.iterdir()} == {"images", "labels", "coco", "results.json"}
    dataset = kdet.load_dataset(data)
    assert dataset.class_names == ["block"]
    assert_allclose(dataset.split("all")[1].truth.boxes, [[2, 8, 60, 40]], atol=1e-3)
    assert kdet.evaluate_results(data / "results.json", data, "all")["AP"] == pytest.approx(1)


def test_a_video_in_and_out(blocks, tmp_path):
    video = tmp_path / "film.mp4"
    writer = cv2.VideoWriter(str(video), cv2.VideoWriter.fourcc(*"mp4v"), 12, (128, 96))
    for n in range(20):
        writer.write(picture((96, 128), [[2 * n, 32, 2 * n + 48, 80]]) * np.uint8([0, 0, 1]))  # red
    writer.release()
    original = video.read_bytes()
    lines = map(
        json.loads, run("predict", "MODEL", video, video, "--json", "--out", tmp_path).splitlines()
    )
    for n, line in zip([*range(20)] * 2, lines, strict=True):
        assert (line["image"], line["frame"]) == (str(video), n)
        assert_allclose(line["detections"][0]["box"], [2 * n, 32, 2 * n + 48, 80], atol=2)
    assert video.read_bytes() == original
    drawn = cv2.VideoCapture(str(tmp_path / "film-3.mp4"))
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (20, 12)
    frame = drawn.read()[1]
    assert frame[60, 20].argmax() == 2 and frame[22:30, 5:40].max() > 150  # still red, and labelled
    assert np.asarray(kdet.predict(WhiteBlocks(), video)[15].draw())[
        60, [10, 70], 0
    ].tolist() == pytest.approx([0, 255], abs=9)


def test_a_cut_video_with_a_name_that_is_not_utf8(blocks, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "a.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 12, (64, 64))
    for frame in np.random.default_rng(0).integers(0, 99, (40, 64, 64, 3), "uint8"):
        writer.write(frame)
    writer.release()
    whole = (tmp_path / "a.avi").read_bytes()
    (cut := tmp_path / os.fsdecode(b"caf\xe9.avi")).write_bytes(whole[: len(whole) // 2])
    result = CliRunner().invoke(
        main, ["predict", "MODEL", str(cut), "--out", str(tmp_path / "out")]
    )
    assert 10 < len(result.stdout.splitlines()) < 30
    assert "of 40 frames" in result.stderr
    assert len(list(tmp_path.glob("out/*.mp4"))) == 1
