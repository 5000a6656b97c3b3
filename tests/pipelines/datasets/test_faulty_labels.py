"""Mistakes in labels, which are mended and counted or refused with their place."""

import random
import shutil

import pytest
from numpy.testing import assert_allclose

from kdet import InputError, load_dataset
from tests.helpers.datasets import (
    WRITERS,
    edit_coco,
    scenes,
    write,
    write_coco,
    write_tfrecord,
    write_yolo,
)


@pytest.mark.parametrize(
    ("format", "file", "text", "message"),
    [
        ("YOLO", "labels/val/val.0.txt", "\n3 .5 .5 .1 .1", r"val\.0\.txt, line 2: class 3"),
        ("YOLO", "labels/val/val.0.txt", "0 30 30 10 10", r"val\.0\.txt, line 1: .*pixels"),
        ("YOLO", "labels/val/val.0.txt", "0 .5 nan .1 .1", r"val\.0\.txt, line 1: nan"),
        ("YOLO", "labels/val/val.0.txt", "0 .5 .5 .1", r"val\.0\.txt, line 1: .*4 values"),
        ("YOLO", "labels/val/val.0.txt", "cat .5 .5 .1 .1", r"val\.0\.txt, line 1: .*'cat'"),
        ("YOLO", "data.yaml", "train: images/train", r"data\.yaml: .*'names' is missing"),
        ("YOLO", "data.yaml", "train: gone\nnames: [a]", r"data\.yaml: .*no train images at gone"),
        ("YOLO", "data.yaml", "names: [a", r"data\.yaml, line 1: not valid YAML"),
        ("YOLO", "labels/val/val.0.txt", "0 .5 .5 .1 .1 .9", r"line 1: .*a score"),
        ("CSV", "val_labels.csv", "val.0.jpg,1,1,9,nan,cat", r"labels\.csv, line 1: .*not finite"),
        ("CSV", "val_labels.csv", "\nval.0.jpg,1,1,9,x,cat", r"line 2: 'x' is not a number"),
        ("CSV", "val_labels.csv", "val.0.jpg,1,1,9,9,", r"line 1: the box has no class"),
        ("CSV", "val_labels.csv", 'val.0.jpg,1,1,9,"1,200",cat', r"line 1: .*thousands"),
        ("CSV", "val_labels.csv", "val.0.jpg,1,1,9,9,a\nval.0.jpg,1,1,9,9,5,a", r"line 2: has 7"),
        ("CSV", "val_labels.csv", "filename,class,xmin,ymin,w", r"name them xmin,ymin,xmax,ymax"),
        ("CSV", "classes.csv", "cat,0\ndog,1", r"labels\.csv, line 4: the class 'élan' is not"),
        ("TFRecord", "val.record", "text", r"val\.record, line 1: truncated, damaged"),
        (
            "TFRecord",
            "label_map.pbtxt",
            "item { id: 2 name: 'dog' }",
            r"line 1: .*class cat is not",
        ),
        ("TFRecord", "label_map.pbtxt", "item { name: 'dog' }", r"pbtxt: .*'id' is missing"),
        ("VOC", "Annotations/val.0.xml", "<annotation><obj", r"val\.0\.xml, line 1: not valid"),
        ("VOC", "Annotations/val.0.xml", "<annotation>\n<object/></annotation>", r"line 2: .*xmin"),
        ("VOC", "ImageSets/Main/val.txt", "gone", r"val\.txt: none of its images.*gone"),
        (
            "COCO",
            "annotations/instances_val2017.json",
            "{",
            r"val2017\.json, line 1: not valid JSON",
        ),
        (
            "COCO",
            "annotations/instances_val2017.json",
            '{"images": []}',
            r"'categories' is missing",
        ),
        ("COCO", "annotations/instances_val2014.json", '{"images": []}', r"cannot tell which"),
    ],
)
def test_bad_files_are_named(format, file, text, message, tmp_path):
    root = WRITERS[format](tmp_path, scenes())
    write(root / file, text)
    with pytest.raises(InputError, match=message):
        load_dataset(root)


def test_a_dataset_without_any_label_is_refused(tmp_path):
    root = write_yolo(tmp_path, scenes())
    shutil.rmtree(root / "labels")
    with pytest.raises(InputError, match="no boxes"):
        load_dataset(root)


@pytest.mark.parametrize("format", WRITERS)
def test_faulty_boxes_are_mended_and_counted(format, tmp_path, caplog):
    good, over, flat, away = [10, 10, 30, 30], [90, 20, 104, 40], [5, 5, 5, 20], [110, 5, 120, 9]
    objects = [(0, good), (1, good), (0, over), (0, flat), (0, good), (0, away)]
    dataset = load_dataset(WRITERS[format](tmp_path, {"train": {"a": (50, 100, objects)}}))
    truth = dataset.splits["all"][0].truth
    assert_allclose(truth.boxes, [good, good, [90, 20, 100, 40]], atol=1e-4)
    assert truth.labels.tolist() == [0, 1, 0]
    for count in ("clipped to the image: 1", "no area in the image: 2", "duplicates: 1"):
        assert count in caplog.text
    first = {"YOLO": 1, "VOC": 2, "CSV": 2}.get(format)
    lines = [first + row for row in (2, 3, 4, 5)] if first else [1] * 4
    assert sorted(problem.line for problem in dataset.problems) == lines


@pytest.mark.parametrize("format", WRITERS)
def test_nan_is_refused(format, tmp_path):
    WRITERS[format](tmp_path, {"train": {"a": (50, 100, [(0, [1, 1, float("nan"), 9])])}})
    with pytest.raises(InputError, match=r"line \d: .*not finite; was it divided"):
        load_dataset(tmp_path)


def test_pixels_in_a_tfrecord_are_refused(tmp_path):
    write_tfrecord(tmp_path, {"train": {"a": (50, 50, [(0, [500, 500, 900, 900])])}})
    with pytest.raises(InputError, match=r"train\.record, line 1: .*are these pixels"):
        load_dataset(tmp_path)


def test_coco_mistakes_have_their_line(tmp_path):
    root = write_coco(tmp_path, {"train": scenes()["train"]})
    edit_coco(root, lambda d: d["annotations"][4].update(category_id=21, bbox=[7777]), indent=1)
    lines = (root / "annotations/instances_train2017.json").read_text().splitlines()
    with pytest.raises(InputError, match=f"line {lines.index('    7777')}: annotation 4 .* 21"):
        load_dataset(root)


@pytest.mark.parametrize("format", WRITERS)
def test_damaged_files_never_give_a_traceback(format, tmp_path):
    root, rng = WRITERS[format](tmp_path, scenes(count=2)), random.Random(0)
    files = sorted(path for path in root.rglob("*.*") if path.suffix != ".jpg")
    refused = 0
    for _ in range(40):
        original = (path := rng.choice(files)).read_bytes()
        start = rng.randrange(len(original) + 1)
        junk = rng.choice([b"", b"\0", b"\xff", b"-", b"9e999", b",", b'"', b"\n", b"[", b"null"])
        path.write_bytes(original[:start] + junk + original[start + rng.choice([0, 1, 4, 999]) :])
        try:
            for record in (r for split in load_dataset(root).splits.values() for r in split):
                boxes = record.truth.boxes
                assert (boxes >= 0).all() and (boxes[:, 2:] <= record.size[::-1]).all()
                assert (boxes[:, 2:] > boxes[:, :2]).all()
        except InputError as error:
            assert str(root) in str(error)
            refused += 1
        path.write_bytes(original)
    assert refused > 8
