"""`kdet check`, the scan of the images, and the limits."""

import json
import shutil
import struct
import time
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import kdet
from kdet.cli import main
from kdet.pipelines.datasets import scan
from kdet.pipelines.datasets.records import MAX_BOXES
from tests.helpers.commands import refusal, run
from tests.helpers.datasets import WRITERS, scenes, write, write_coco, write_voc, write_yolo

ON_DISK = ["VOC", "COCO", "YOLO", "CSV"]


def check(*arguments):
    result = CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout) if "--json" in arguments else result.stdout


def counts(report):
    return {name: (split["images"], split["boxes"]) for name, split in report["splits"].items()}


def places(report):
    return sorted((Path(problem["file"]).name, problem["line"]) for problem in report["problems"])


def test_real_datasets(real_data):
    code, bccd = check(real_data / "bccd", "--json")
    assert (code, bccd["format"], bccd["classes"]) == (0, "voc", ["Platelets", "RBC", "WBC"])
    assert places(bccd) == [("BloodImage_00338.xml", 158), ("BloodImage_00343.xml", 50)]
    assert all("no area" in problem["message"] for problem in bccd["problems"])
    code, aquarium = check(real_data / "aquarium", "--json")
    assert (code, counts(aquarium)) == (0, {"train": (448, 3324), "val": (127, 909)})


def test_the_figures(tmp_path):
    small, large = [0, 0, 10, 20], [0, 0, 100, 100]
    train = {"a": (160, 100, [(0, small), (1, large)]), "b": (99, 99, [])}
    root = write_coco(tmp_path, {"train": train, "val": {"c": (320, 100, [(1, [0, 0, 40, 50])])}})
    code, report = check(root, "--json")
    assert (code, report["problems"], report["divided"]) == (0, [], None)
    per_class = {"cat": 1, "dog": 1, "élan": 0}
    expected = {"images": 2, "boxes": 2, "background": 1, "most_boxes": 2, "per_class": per_class}
    assert report["splits"]["train"] == expected
    sizes = report["box_sizes"]
    assert [sizes[key] for key in ("small", "medium", "large")] == [1, 1, 1]
    assert [sizes["height"][key] for key in ("min", "median", "max")] == [20, 50, 100]
    assert report["anchors"]["sizes"] == [[40, 80], [80, 100], [400, 400]]  # at 640 px
    assert report["anchors"]["mean_iou"] == pytest.approx(1)
    assert "1 small, 1 medium and 1 large" in check(root)[1]


def test_a_set_without_splits_is_shown_as_training_divides_it(tmp_path):
    write_coco(tmp_path, {"x": scenes(count=10)["train"]})
    report = check(tmp_path, "--json")[1]
    assert {name: images for name, (images, _) in counts(report).items()} == {"train": 8, "val": 2}


def test_every_mistake_is_listed_and_fails_the_command(tmp_path):
    root = write_yolo(tmp_path, scenes())
    write(root / "labels/train/train.0.txt", "0 .5 .5 .1 .1\n3 .5 .5 .1 .1\n\n0 9 9 9 9")
    write(root / "labels/val/val.2.txt", "0 .5 .5 nan .1\n\x1b[2J")
    code, report = check(root, "--json")
    assert code == 1
    assert places(report) == [
        ("train.0.txt", 2),
        ("train.0.txt", 4),
        ("val.2.txt", 1),
        ("val.2.txt", 2),
    ]
    code, text = check(root)
    assert (code, text.count("error: "), "\x1b" in text) == (1, 4, False)
    with pytest.raises(kdet.InputError, match=r"line 2: .*count from 1.*and 3 more"):
        kdet.load_dataset(root)


def test_what_training_refuses_fails_the_command(tmp_path):
    root = write_yolo(tmp_path, {**scenes(), "val": {"a": (50, 50, [])}})
    assert check(root, "--json")[1]["problems"][0]["message"] == "the val images have no boxes"
    shutil.rmtree(root / "labels")
    code, text = check(root)
    assert code == 1 and "no boxes were found" in text
    assert "not a dataset" in refusal("check", root / "images")


@pytest.mark.parametrize("format", ON_DISK)
def test_missing_and_truncated_images_are_named_and_left_out(format, tmp_path, caplog):
    root = WRITERS[format](tmp_path, scenes())
    next(root.rglob("val.2.jpg")).unlink()
    (cut := next(root.rglob("train.0.jpg"))).write_bytes(cut.read_bytes()[:1500])
    dataset = kdet.load_dataset(root)
    assert "3 train, 3 val images, 2 without objects, 2 left out" in str(dataset)
    assert "val.2.jpg: the image is missing" in caplog.text
    assert f"{cut}: the image is truncated" in caplog.text
    code, report = check(root, "--json")
    assert (code, report["left_out"], counts(report)) == (0, 2, {"train": (3, 6), "val": (3, 4)})


def test_a_validation_image_is_not_trained_on(tmp_path):
    root = write_yolo(tmp_path, scenes())
    shutil.copy(root / "images/train/train.2.jpg", root / "images/val/val.1.jpg")
    code, report = check(root, "--json")
    assert (code, report["shared_images"], places(report)) == (0, 1, [("val.1.jpg", None)])
    assert "train.2.jpg" in report["problems"][0]["message"]
    assert [r.path.stem[-1] for r in kdet.load_dataset(root).split("train")] == ["0", "1", "3"]
    write(root / "data.yaml", "train: images/train\nval: images/train\nnames: [a, b, c]")
    assert len(kdet.load_dataset(root).split("train")) == 4
    assert check(root, "--json")[1]["shared_images"] == 4


def test_copies_of_a_file_fall_on_one_side_of_a_seeded_split(tmp_path):
    copies = {f"{k}{n}": (50 + n, 50, [(0, [1, 1, 9, 9])]) for n in range(10) for k in "abc"}
    splits = kdet.load_dataset(write_yolo(tmp_path, {"train": copies})).splits
    train, val = ({record.size for record in splits[name]} for name in ("train", "val"))
    assert (len(train), len(val), len(train | val)) == (8, 2, 10)


def test_the_scan_is_cached_outside_the_dataset(tmp_path, monkeypatch):
    root, scanned, real = write_voc(tmp_path / "set", scenes()), [], scan._scan
    monkeypatch.setattr(scan, "_scan", lambda path: scanned.append(path.name) or real(path))
    monkeypatch.setenv("KDET_CACHE", str(tmp_path / "cache"))
    before = {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}
    kdet.load_dataset(root), kdet.load_dataset(root)
    assert len(scanned) == 8
    assert before == {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}

    Image.new("RGB", (200, 100)).save(root / "JPEGImages/val.0.jpg")
    assert kdet.load_dataset(root).splits["val"][0].size == (100, 200)
    assert scanned[8:] == ["val.0.jpg"]
    next((tmp_path / "cache").rglob("*.json")).write_text("[damaged")
    assert len(kdet.load_dataset(root).splits["val"]) == 4
    monkeypatch.setenv("KDET_CACHE", str(root / "JPEGImages/val.0.jpg"))  # cannot be written
    assert len(kdet.load_dataset(root).splits["val"]) == 4


def test_processes_scan_as_threads_do(tmp_path, monkeypatch):
    paths = sorted(write_voc(tmp_path, scenes()).rglob("*.jpg"))
    expected = scan.scan_images(paths, tmp_path / "one")
    monkeypatch.setattr(scan, "MANY_IMAGES", 1)
    monkeypatch.setattr(scan, "CHUNK", 3)
    assert scan.scan_images(paths, tmp_path / "two") == expected


def test_drawn_samples_follow_the_augmentation(tmp_path):
    content = {
        s: {f"{s}{n}": (80, 96, [(0, [10, 20, 40, 60])]) for n in range(2)} for s in scenes()
    }
    root = write_yolo(tmp_path / "set", content)
    for n, path in enumerate(root.rglob("*.jpg")):
        (picture := Image.new("RGB", (96, 80), (n, n, n))).paste("lime", (10, 20, 40, 60))
        picture.save(path)
    write(tmp_path / "c.yaml", "model: yolov3-tiny\npreset: small\nmosaic: 0\nmulti_scale: false")
    options = ["--config", tmp_path / "c.yaml", "--image-size", 192, "--samples", 5, "--json"]
    report = json.loads(run("check", root, "--draw", tmp_path / "drawn", *options))
    assert report["model_anchors"]["model"] == "yolov3-tiny"
    assert 0 < report["model_anchors"]["mean_iou"] < report["anchors"]["mean_iou"]
    lefts = []
    for path in (tmp_path / "drawn").iterdir():
        red, green, _ = np.asarray(Image.open(path), int).transpose(2, 0, 1)
        block, frame = (np.argwhere(mask) for mask in (green - red > 80, red - green > 35))
        assert (
            np.abs(
                [block[:, 0].max() - frame[:, 0].max(), block[:, 1].min() - frame[:, 1].min()]
            ).max()
            < 6
        )
        lefts.append(block[:, 1].min())
    assert len(lefts) == 5 and np.ptp(lefts) > 10
    assert "lies in the dataset" in refusal("check", root, "--draw", root / "images/train")


def assert_refused_quickly(root, message):
    start = time.process_time()
    with pytest.raises(kdet.InputError, match=message):
        kdet.load_dataset(root)
    assert time.process_time() - start < 2


def test_entities_and_aliases_that_expand_are_refused(tmp_path):
    root = write_voc(tmp_path / "voc", scenes())
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 9}">' for n in range(9))
    text = f'<!DOCTYPE annotation [<!ENTITY e0 "x">{entities}]><annotation>&e9;</annotation>'
    write(root / "Annotations/val.0.xml", text)
    assert_refused_quickly(root, r"val\.0\.xml, line 1: declares an XML entity")
    root = write_yolo(tmp_path / "yolo", scenes())
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))
    for text in (f"a0: &a0 x\n{aliases}names: *a9", "names: &a [*a]"):
        write(root / "data.yaml", text)
        assert_refused_quickly(root, "aliases expand")
    write(root / "data.yaml", "names: " + "[" * 2000)
    assert_refused_quickly(root, "not valid YAML")
    write(root / "data.yaml", "train: &a images/train\nval: *a\nnames: [a, b, c]")
    assert len(kdet.load_dataset(root).splits["val"]) == 4


@pytest.mark.parametrize(
    ("format", "pattern", "megabytes"),
    [
        ("COCO", "*val2017.json", 1024),
        ("CSV", "val_labels.csv", 1024),
        ("VOC", "val.0.xml", 16),
        ("YOLO", "val.0.txt", 16),
        ("YOLO", "data.yaml", 1),
    ],
)
def test_files_past_the_limit(format, pattern, megabytes, tmp_path):
    with next(WRITERS[format](tmp_path, scenes()).rglob(pattern)).open("r+b") as file:
        file.truncate((megabytes << 20) + 1)
    assert_refused_quickly(tmp_path, f"limit of {megabytes:,} MB")


@pytest.mark.parametrize("format", ["COCO", "YOLO"])
def test_boxes_per_image(format, tmp_path):
    boxes = [(0, [n / 1000, 1, 40, 40]) for n in range(MAX_BOXES + 1)]
    root = WRITERS[format](tmp_path, {"train": {"a": (50, 50, boxes[:3000])}})
    assert len(kdet.load_dataset(root).splits["all"][0].truth.boxes) == 3000
    WRITERS[format](tmp_path, {"train": {"a": (50, 50, boxes)}})
    assert_refused_quickly(root, "limit of 20,000 boxes")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_pixels_per_image(tmp_path):
    image = write_yolo(tmp_path, scenes()) / "images/val/val.0.jpg"
    Image.new("L", (12_240, 8_200)).save(image)
    assert kdet.load_dataset(tmp_path).splits["val"][0].size == (8_200, 12_240)
    data = image.read_bytes()
    for side in (13_000, 60_000):
        image.write_bytes(
            data.replace(struct.pack(">HH", 8_200, 12_240), struct.pack(">HH", side, side), 1)
        )
        assert_refused_quickly(tmp_path, r"val\.0\.jpg: .*limit of 160 megapixels")


def test_loading_runs_no_code(tmp_path):
    root, trace = write_yolo(tmp_path / "set", scenes()), str(tmp_path / "ran")
    with (root / "data.yaml").open("a") as file:
        file.write(f"download: touch {trace}\nx: !!python/object/apply:os.mkdir [{trace}]\n")
    assert len(kdet.load_dataset(root).splits["val"]) == 4
    layer = keras.layers.Lambda(lambda x, trace=trace: (open(trace, "w").close(), x)[1], (1,))
    config = {"class_name": "Sequential", "module": "keras", "config": {"name": "a"}}
    config["config"]["layers"] = [keras.saving.serialize_keras_object(layer)]
    with zipfile.ZipFile(tmp_path / "a.keras", "w") as archive:
        archive.writestr("config.json", json.dumps(config))
    with pytest.raises(kdet.InputError, match="Lambda"):
        kdet.load_model(tmp_path / "a.keras")
    assert not Path(trace).exists()
