import io
import json

import fsspec
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps
from pycocotools.coco import COCO

import kdet
from kdet.pipelines.datasets.convert import convert_dataset
from tests.helpers.commands import refusal, run
from tests.helpers.datasets import (
    CLASS_NAMES,
    WRITERS,
    assert_holds,
    rewrite,
    scenes,
    stems_of,
    write,
    write_coco,
    write_yolo,
)
from tests.helpers.disks import files_limited_to
from tests.helpers.support import python, reference_installed

FORMATS = ["voc", "coco", "yolo", "tfrecord"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("source", WRITERS)
def test_every_format_converts_to_every_other(source, format, tmp_path):
    root = WRITERS[source](tmp_path / "a", scenes())
    assert run("convert", root, "--format", format, "--out", tmp_path / "b") == f"{tmp_path}/b\n"
    assert_holds(dataset := kdet.load_dataset(tmp_path / "b"), scenes())
    assert (dataset.format.lower(), dataset.problems) == (format, [])


@pytest.mark.parametrize("split", ["x", "train", "test"])
def test_a_chain_of_conversions_keeps_boxes_of_any_size(split, tmp_path):
    rng = np.random.default_rng(0)
    low = rng.uniform(0, [19_000, 10], (200, 2))
    boxes = np.hstack([low, low + rng.uniform(0.2, 1, (200, 2)) ** 3 * [1000, 10]])
    images = {"wide": (20, 20_000, [(n % 3, box) for n, box in enumerate(boxes.tolist())])}
    path = write_coco(tmp_path / "start", {split: images})
    for format in FORMATS:
        path = convert_dataset(path, tmp_path / format, format)
        assert_allclose(kdet.load_dataset(path).splits["all"][0].truth.boxes, boxes, atol=0.01)


def test_pycocotools_reads_the_same_annotations(real_data, tmp_path):
    path = convert_dataset(real_data / "coco30", tmp_path / "records", "tfrecord")
    path = convert_dataset(path, tmp_path / "coco", "coco")
    ours = COCO(path / "annotations/instances_val.json")
    theirs = COCO(real_data / "coco30/annotations/instances_val2017.json")
    assert ours.imgs.keys() == theirs.imgs.keys()
    for image, items in theirs.imgToAnns.items():
        for item, own in zip(items, ours.imgToAnns[image], strict=True):
            assert own["bbox"] == pytest.approx(item["bbox"], abs=0.01)
            assert own["area"] == pytest.approx(item["area"], abs=0.02)
            assert own["iscrowd"] == item["iscrowd"]
            assert ours.cats[own["category_id"]]["name"] == theirs.cats[item["category_id"]]["name"]


def test_tensorflow_reads_the_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("kdet.pipelines.datasets.formats.writers.SHARD_BYTES", 4000)
    root = write_yolo(tmp_path / "a", {"train": (content := scenes(count=5)["train"])})
    (exif := Image.Exif())[0x0112] = 6
    (photo := Image.open(path := root / "images/train/train.0.jpg")).load()
    photo.rotate(90, expand=True).save(path, exif=exif)
    shards = sorted(convert_dataset(root, tmp_path / "b", "tfrecord").glob("train.tfrecord-*"))
    assert len(shards) > 1
    kinds = {"encoded": tf.string, "object/class/label": tf.int64, "object/bbox/ymax": tf.float32}
    spec = {f"image/{key}": tf.io.RaggedFeature(dtype) for key, dtype in kinds.items()}
    records = tf.data.TFRecordDataset([str(shard) for shard in shards])
    for record, (stem, (height, _, objects)) in zip(records, content.items(), strict=True):
        found = tf.io.parse_single_example(record, spec)
        upright = ImageOps.exif_transpose(Image.open(root / f"images/train/{stem}.jpg"))
        assert_array_equal(Image.open(io.BytesIO(found["image/encoded"][0].numpy())), upright)
        assert_array_equal(found["image/object/class/label"], [k + 1 for k, _ in objects])
        assert_allclose(found["image/object/bbox/ymax"] * height, [b[3] for _, b in objects], 1e-5)


@pytest.mark.parametrize("format", FORMATS)
def test_awkward_names_and_flags(format, tmp_path):
    names = ["no", "<a> & \"b\" 'c' \\ #{猫}", "=1+1: 007"]

    def edited(text):
        document = json.loads(text)
        for category, name in zip(document["categories"], names, strict=True):
            category["name"] = name
        document["annotations"][0]["iscrowd"] = document["annotations"][1]["difficult"] = 1
        return json.dumps(document)

    content = {split: {"same": next(iter(images.values()))} for split, images in scenes().items()}
    rewrite(write_coco(tmp_path / "a", content), "*.json", edited)
    dataset = kdet.load_dataset(convert_dataset(tmp_path / "a", tmp_path / "b", format))
    assert dataset.class_names == names
    assert [dataset.splits[s][0].size for s in content] == [v["same"][:2] for v in content.values()]
    truth = dataset.splits["train"][0].truth
    expected = {"voc": [(0, 1), (0, 1), (0, 0)], "yolo": [(0, 0), (0, 0)]}
    flags = list(zip(truth.crowd, truth.difficult, strict=True))
    assert flags == expected.get(format, [(1, 0), (0, 1), (0, 0)])


def test_nothing_is_overwritten(tmp_path):
    root = write_yolo(tmp_path / "a", scenes())
    write(tmp_path / "b/notes.txt", "mine")
    assert "already exists" in refusal("convert", root, "--to", "voc", "--out", tmp_path / "b")
    assert "lies in the dataset" in refusal("convert", root, "--to", "voc", "--out", root / "voc")
    assert not (root / "voc").exists()
    assert kdet.load_dataset(root).class_names == CLASS_NAMES


@pytest.mark.parametrize("format", FORMATS)
def test_a_dataset_is_written_to_a_store_once(format, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root, url = write_yolo(tmp_path / "a", scenes()), f"memory://{tmp_path}/b"
    assert run("convert", root, "--to", format, "--out", url) == f"{url}\n"
    assert_holds(kdet.load_dataset(url), scenes())
    before = dict(fsspec.get_mapper(url))
    assert "already exists" in refusal("convert", root, "--to", "voc", "--out", url)
    assert "lies in the dataset" in refusal("convert", url, "--to", "voc", "--out", f"{url}/c")
    assert dict(fsspec.get_mapper(url)) == before
    assert list(tmp_path.iterdir()) == [root]


@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_gives_one_message_and_no_dataset(format, tmp_path):
    kdet.load_dataset(root := write_yolo(tmp_path / "a", scenes()))
    with files_limited_to(500):
        message = refusal("convert", root, "--to", format, "--out", tmp_path / "b")
    assert message == f"Error: {tmp_path / 'b'}: File too large"
    assert not list((tmp_path / "b").iterdir())


def test_ultralytics_and_pycocotools_load_what_is_written(tmp_path):
    reference_installed("ultralytics")
    counts = {}
    for split, expected in {"x": "4 1", "train": "4 1", "val": "0 5"}.items():
        root = write_coco(tmp_path / split, {split: scenes(count=5)["train"]})
        counts[convert_dataset(root, tmp_path / f"{split}-yolo", "yolo") / "data.yaml"] = expected
        (file,) = convert_dataset(root, tmp_path / f"{split}-coco", "coco").glob("annotations/*")
        assert len(COCO(file).anns) == 12
    script = """
import os, sys
from ultralytics.data import utils
utils.check_font = lambda name: None  # it would download one
for file in sys.argv[1:]:
    data = utils.check_det_dataset(file, autodownload=False)
    print(*(len(os.listdir(data[key])) if data[key] else 0 for key in ("train", "val")))
"""
    settings = {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(tmp_path)}
    printed = python("-c", script, *counts, cwd=tmp_path, **settings)
    assert printed.splitlines()[-3:] == list(counts.values())


def test_an_unsplit_set_is_written_for_yolo_as_kdet_divides_it(tmp_path):
    source = kdet.load_dataset(write_coco(tmp_path / "a", {"x": scenes(count=10)["train"]}))
    written = kdet.load_dataset(convert_dataset(source, tmp_path / "b", "yolo"))
    assert not written.divided
    for split in ("train", "val"):
        assert stems_of(written, split) == stems_of(source, split)
