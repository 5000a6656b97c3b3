"""Predictions as datasets, and the inputs' folders in the output."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose
from PIL import Image
from pycocotools.coco import COCO

import kdet
from kdet.pipelines.inference.outputs.saving import saving
from tests.helpers.commands import refusal, run
from tests.pipelines.inference.test_outputs import BOX, assert_clean, film, photos
from tests.pipelines.inference.test_prediction import WhiteBlocks
from tests.pipelines.inference.test_results import Animals

FORMATS = ("voc", "coco", "yolo")


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    by_name = {"MODEL": WhiteBlocks(), "ANIMALS": Animals()}
    monkeypatch.setattr("kdet.pipelines.inference.opening.load_model", by_name.get)
    return by_name


def files_in(folder):
    paths = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix() for path in paths}


def records_in(*folder, **options):
    dataset = kdet.load_dataset(*folder, **options)
    return dataset.class_names, [record for split in dataset.stated.values() for record in split]


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_a_dataset_of_clean_pictures_and_frames(format):
    photos("in/a.png", "in/north/a.png", "in/south/images/é <&> b.png", "in/film_000001.png")
    film("in/film.avi")
    run("predict", "MODEL", "in", "--format", format, "--format", "csv", "--out", "out")
    assert_clean("out", 7)
    (copy,) = (r.path for r in records_in("out")[1] if r.path.parent.name == "north")
    assert copy.read_bytes() == Path("in/north/a.png").read_bytes()
    assert run("predict", "MODEL", ".", "--json").count("\n") == 7  # the copies are not read


@pytest.mark.parametrize("format", FORMATS)
def test_a_turned_photo_and_an_empty_one(format):
    photos("upright.png", size=(64, 128))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open("upright.png").rotate(90, expand=True).save("phone.jpg", exif=exif, quality=100)
    Image.new("L", (30, 20)).save("empty.png")
    run("predict", "MODEL", "empty.png", "phone.jpg", "--format", format, "--out", "out")
    empty, phone = records_in("out")[1]
    assert (empty.size, len(empty.truth.boxes), phone.size) == ((20, 30), 0, (64, 128))
    assert_allclose(phone.truth.boxes, [BOX], atol=0.01)


@pytest.mark.parametrize("format", FORMATS)
def test_a_dataset_has_only_the_chosen_classes_and_may_leave_the_pictures(format):
    photos("in/a.png", "in/north/b.png")
    options = ["--classes", "fox,cat", "--format", format, "--no-pictures", "--out", "out"]
    run("predict", "ANIMALS", "in", *options)
    assert not [*Path("out").rglob("*.png"), *Path("out").rglob("*.jpg")]
    names, records = records_in("out", images="in")
    assert names == ["fox", "cat"] and [r.path.name for r in records] == ["a.png", "b.png"]
    assert records[1].truth.labels.tolist() == [1, 1, 0]


def test_pycocotools_reads_the_coco_dataset():
    photos("in/north/a.png", size=(64, 128))
    film("in/film.avi", count=1)
    run("predict", "MODEL", "in", "--format", "coco", "--out", "out")
    coco = COCO("out/coco/annotations/instances_default.json")
    assert coco.dataset["licenses"] == [] and coco.cats == {1: {"id": 1, "name": "block"}}
    assert [i["file_name"] for i in coco.imgs.values()] == ["film_000000.jpg", "north/a.png"]
    for key, image in coco.imgs.items():
        with Image.open(f"out/coco/images/{image['file_name']}") as picture:
            assert picture.size == (image["width"], image["height"])
        (item,) = coco.loadAnns(coco.getAnnIds(key, catIds=1, iscrowd=False))
        assert (item["bbox"], item["area"], item["segmentation"]) == ([8, 16, 32, 32], 1024, [])
    results = json.loads(Path("out/results.json").read_text())
    assert [item["image_id"] for item in results] == ["film_000000", "a"]


def test_all_formats_at_once_have_the_layouts_that_tools_expect():
    photos("in/north/a.png")
    run("predict", "MODEL", "in", *(f"--format={name}" for name in FORMATS[::-1]), "--out", "out")
    assert files_in("out") == {
        *("results.json", "drawn/north/a.jpg"),
        *("data.yaml", "images/north/a.png", "labels/north/a.txt", "labels/classes.txt"),
        *("coco/images/north/a.png", "coco/annotations/instances_default.json"),
        *("voc/JPEGImages/north/a.png", "voc/Annotations/north/a.xml"),
        *("voc/ImageSets/Main/default.txt", "voc/labels.txt"),
    }
    settings = yaml.safe_load(Path("out/data.yaml").read_text())
    assert (settings["train"], settings["names"]) == ("images", {0: "block"})
    tree = ElementTree.parse("out/voc/Annotations/north/a.xml")
    assert [corner.text for corner in tree.find("object/bndbox")] == ["9", "17", "40", "48"]
    assert Path("out/voc/ImageSets/Main/default.txt").read_text() == "north/a\n"


def test_a_second_run_keeps_the_corrected_dataset_and_neither_is_guessed():
    photos("a.png")
    run("predict", "MODEL", "a.png", "--format", "voc", "--out", "out")
    (corrected := Path("out/voc/Annotations/a.xml")).write_text("corrected")
    run("predict", "MODEL", "a.png", "--format", "voc", "--out", "out")
    assert corrected.read_text() == "corrected"
    assert_clean("out/voc-2", 1)
    with pytest.raises(kdet.InputError, match=r"several datasets; pass out/voc or out/voc-2"):
        kdet.load_dataset("out")


def test_yolo_labels_beside_another_dataset_are_not_guessed_either():
    photos("a.png")
    run("predict", "MODEL", "a.png", "--format", "voc", "--format", "yolo", "--out", "out")
    with pytest.raises(kdet.InputError, match=r"several datasets; pass out/data.yaml or out/voc"):
        kdet.load_dataset("out")
    assert records_in("out/data.yaml")[1][0].truth.labels.tolist() == [0]


def test_labels_in_place_take_the_class_numbers_of_the_dataset():
    photos("data/images/a.png")
    Path("data/data.yaml").write_text("train: images\nnames: [owl, cat, fox]")
    command = ("predict", "ANIMALS", "data/images", "--format", "yolo", "--out", "data")
    assert "data.yaml has no class" in refusal(*command)
    run(*command, "--classes", "fox")
    names, (record,) = records_in("data")
    assert [names[label] for label in record.truth.labels] == ["fox"]


@pytest.mark.parametrize("format", ["voc", "coco"])
def test_a_stopped_command_keeps_the_labels_so_far(format, models):
    photos("in/a.png", "in/b.png")
    predictions = kdet.stream_predictions(models["MODEL"], "in")
    with (
        pytest.raises(KeyboardInterrupt),
        saving(predictions, "out", [format], ["block"], [], with_pictures=True) as saved,
    ):
        next(saved)
        raise KeyboardInterrupt
    (record,) = records_in(f"out/{format}.partial")[1]
    assert_allclose(record.truth.boxes, [BOX], atol=0.01)


def test_a_table_does_not_hide_labels_that_are_in_place():
    photos("data/images/a.png", "data/images/b.png")
    run("predict", "MODEL", "data", "--format", "yolo", "--format", "csv", "--out", "data")
    Path("data/labels/a.txt").write_text("")
    assert [len(record.truth.labels) for record in records_in("data")[1]] == [0, 1]


def test_a_name_that_voc_cannot_hold_is_refused_before_any_work(models):
    photos("a.png")
    models["MODEL"].class_names = ["two\nlines"]
    assert "VOC cannot hold" in refusal("predict", "MODEL", "a.png", "--format=voc", "--out=out")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("paths", "drawn"),
    [
        (["in"], {"2024/north/a.jpg", "2024/south/b.jpg", "2024/south/film.mp4"}),
        (["in/2024/north"], {"a.jpg"}),
        (["in/2024/north/a.png"], {"a.jpg"}),
        (["in/*/north/*.png"], {"2024/north/a.jpg"}),
        (["in/2024/north", "in/2024/north/../south/b.png"], {"north/a.jpg", "south/b.jpg"}),
    ],
)
def test_the_output_keeps_the_folders_below_those_given(paths, drawn):
    photos("in/2024/north/a.png", "in/2024/south/b.png")
    film("in/2024/south/film.avi", count=1)
    run("predict", "MODEL", *paths, "--out", "out")
    assert files_in("out") == drawn | {"detections.jsonl"}


def test_nothing_is_drawn_into_the_users_own_folders():
    photos("in/north/a.png")
    run("predict", "MODEL", "in", "--out", "in")
    assert files_in("in") == {"north/a.png", "drawn/north/a.jpg", "detections.jsonl"}
    assert np.ptp(np.asarray(Image.open("in/drawn/north/a.jpg")), axis=-1).max() > 50
