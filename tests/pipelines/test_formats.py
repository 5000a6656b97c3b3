import json
import random
import re
import shutil

import pytest
from numpy.testing import assert_allclose

from kdet import InputError, load_dataset
from kdet.pipelines.formats.dataset import image_key
from tests.pipelines.datasets import (
    WRITERS,
    assert_holds,
    rewrite,
    scenes,
    voc_object,
    write,
    write_coco,
    write_csv,
    write_tfrecord,
    write_voc,
    write_yolo,
)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("format", WRITERS)
def test_every_format_gives_the_same_records(format, seed, tmp_path, caplog):
    dataset = load_dataset(WRITERS[format](tmp_path, scenes(seed)))
    assert dataset.format == format
    assert_holds(dataset, scenes(seed))
    assert not caplog.text


@pytest.mark.parametrize("format", WRITERS)
def test_files_saved_on_windows(format, tmp_path):
    root = WRITERS[format](tmp_path, scenes())
    for path in root.rglob("*"):
        if path.suffix in (".txt", ".xml", ".json", ".yaml", ".csv", ".pbtxt"):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
        elif path.suffix == ".jpg":
            path.with_name(f"._{path.name}").write_bytes(b"a Mac's resource fork")
    assert_holds(load_dataset(root), scenes())


@pytest.mark.parametrize(
    "entry",
    ["/home/x/set/images/{}", "C:\\data\\images\\{}", "../images/{}", "[images/{}]", "{}.txt"],
)
def test_yolo_split_entries(entry, tmp_path):
    root = write_yolo(tmp_path / "set", scenes())
    for split, images in scenes().items():
        write(root / f"{split}.txt", "".join(f"./images/{split}/{stem}.jpg\n" for stem in images))
    splits = "".join(f"{split}: {entry.format(split)}\n" for split in ("train", "val", "test"))
    write(root / "data.yaml", f"path: ../gone\n{splits}names:\n  1: dog\n  0: cat\n  2: élan\n")
    dataset = load_dataset(root / "data.yaml")
    assert_holds(dataset, scenes())
    assert "test" not in dataset.splits


def test_yolo_names_stay_text_and_polygons_become_boxes(tmp_path):
    root = write_yolo(tmp_path, {"train": {"a": (50, 100, [])}})
    write(root / "data.yaml", "train: images/train\nnames: [no, 007, 1.50]")
    write(root / "labels/train/a.txt", "1 0.1 0.2 0.5 0.1 0.3 0.8")
    dataset = load_dataset(root)
    assert dataset.class_names == ["no", "007", "1.50"]
    assert_allclose(dataset.splits["all"][0].truth.boxes, [[10, 5, 50, 40]])


def test_voc_flags_parts_and_faulty_boxes(tmp_path, caplog):
    root = write_voc(tmp_path, {"train": {"a": (50, 100, [])}})
    part = voc_object("head", 2, 2, 5, 5).replace("object", "part")
    objects = [
        voc_object("cat", 11, 21, 30, 40, f"{part}<difficult>1</difficult>"),
        voc_object("dog", 81, 1, 130, 50),
        voc_object("dog", 7, 7, 7, 7),
    ]
    write(root / "Annotations/a.xml", f"<annotation>{''.join(objects)}</annotation>")
    truth = load_dataset(root).splits["all"][0].truth
    assert truth.boxes.tolist() == [[10, 20, 30, 40], [80, 0, 100, 50]]
    assert truth.difficult.tolist() == [True, False]
    assert "clipped to the image: 1 (" in caplog.text
    assert "no area in the image: 1 (" in caplog.text
    assert "a.xml" in caplog.text


@pytest.mark.parametrize(
    ("format", "file"), [("YOLO", "labels/val/val.0.txt"), ("VOC", "Annotations/val.0.xml")]
)
def test_an_image_without_labels_is_counted_background(format, file, tmp_path, caplog):
    root = WRITERS[format](tmp_path, scenes())
    (root / file).unlink()
    assert len(load_dataset(root).splits["val"][0].truth.labels) == 0
    assert "background: 1 (" in caplog.text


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
        ("CSV", "val_labels.csv", "filename,class,xmin,ymin,w,h", r"no column for xmax, ymax"),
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


def test_a_seeded_split_is_complete_and_survives_a_move(tmp_path):
    root = write_coco(tmp_path / "here", {"val": scenes(count=20)["train"]})
    before = load_dataset(root).splits
    after = load_dataset(root.rename(tmp_path / "there")).splits
    train, val = ([record.path.name for record in before[split]] for split in ("train", "val"))
    assert (len(train), len(val), len({*train, *val})) == (16, 4, 20)
    assert [record.path.name for record in after["val"]] == val


def test_an_unsplit_set_is_evaluated_whole_less_what_the_model_saw(tmp_path):
    dataset = load_dataset(write_coco(tmp_path, {"val": scenes(count=20)["train"]}))
    assert len(dataset.evaluation_split("val")) == 20
    trained_on = " ".join(map(image_key, dataset.splits["train"]))
    unseen = dataset.evaluation_split("val", trained_on)
    assert [record.path for record in unseen] == [record.path for record in dataset.splits["val"]]


def test_classes_pair_by_name(tmp_path):
    dataset = load_dataset(write_yolo(tmp_path, scenes()))
    records = dataset.relabelled(dataset.splits["val"], ["élan", "fox", "dog"])
    assert records[0].truth.labels.tolist() == [0, 2]
    with pytest.raises(InputError, match=r"does not have its classes 'cat'"):
        dataset.relabelled(dataset.splits["train"], ["élan", "fox", "dog"])


def test_real_datasets_as_they_lie(real_data):
    def counts(dataset, *splits):
        groups = [dataset.splits[split] for split in splits]
        return [(len(group), sum(len(r.truth.labels) for r in group)) for group in groups]

    bccd = counts(load_dataset(real_data / "bccd"), "train", "val", "test")
    assert [images for images, _ in bccd] == [205, 87, 72]
    assert sum(boxes for _, boxes in bccd) == 4888 - 2
    assert counts(load_dataset(real_data / "aquarium"), "train", "val") == [(448, 3324), (127, 909)]
    coco = load_dataset(real_data / "coco30")
    assert counts(coco, "all") == [(30, 294)]
    assert sum(record.truth.crowd.sum() for record in coco.splits["all"]) == 4
    source = json.loads((real_data / "coco30/annotations/instances_val2017.json").read_text())
    assert coco.class_names == [category["name"] for category in source["categories"]]


def test_a_roboflow_export_does_not_read_its_neighbour(tmp_path):
    write_yolo(tmp_path, scenes(1))
    root = write_yolo(tmp_path / "new", scenes())
    write(root / "data.yaml", "train: ../images/train\nval: ../images/val\nnames: [cat, dog, élan]")
    assert_holds(load_dataset(root), scenes())


def test_augmented_copies_of_a_photo_stay_in_one_split(tmp_path):
    copies = {f"p{n}_jpg.rf.{k}": (50, 50, [(0, [1, 1, 9, 9])]) for n in range(10) for k in "abc"}
    splits = load_dataset(write_yolo(tmp_path, {"train": copies})).splits
    train, val = ({r.path.name.split(".")[0] for r in splits[name]} for name in ("train", "val"))
    assert (len(train), len(val), len(train | val)) == (8, 2, 10)


def test_training_images_in_an_evaluation_are_reported(tmp_path, caplog):
    dataset = load_dataset(write_yolo(tmp_path / "a", scenes()))
    assert len(dataset.evaluation_split("val", image_key(dataset.splits["val"][0]))) == 4
    assert "trained on 1 of these" in caplog.text
    unsplit = load_dataset(write_coco(tmp_path / "b", {"val": scenes()["val"]}))
    trained_on = image_key(record := unsplit.splits["all"][0])
    record.path.write_bytes(record.path.read_bytes() + b"saved again")
    assert len(unsplit.evaluation_split("val", trained_on)) == 4
    assert "1 of these images are named like" in caplog.text


def test_yolo_keypoints_are_not_polygons(tmp_path):
    root = write_yolo(tmp_path, {"train": {"a": (100, 100, [])}})
    write(root / "data.yaml", "train: images/train\nnames: [a]\nkpt_shape: [2, 2]")
    write(root / "labels/train/a.txt", "0 .7 .7 .2 .2 .65 .65 .75 .75")
    assert_allclose(load_dataset(root).splits["all"][0].truth.boxes, [[60, 60, 80, 80]])


def test_coco_with_an_unlabelled_test_split_or_fractional_boxes(tmp_path):
    root = write_coco(tmp_path / "a", scenes())
    write(root / "annotations/instances_test2017.json", '{"images": []}')
    assert_holds(load_dataset(root), scenes())
    root = write_coco(tmp_path / "b", {"train": {"a": (50, 50, [(0, [0.1, 0.1, 0.5, 0.5])])}})
    with pytest.raises(InputError, match="fractions"):
        load_dataset(root)


def edit_coco(root, change, **dumping):
    def edited(text):
        change(document := json.loads(text))
        return json.dumps(document, **dumping)

    rewrite(root, "*.json", edited)


SPREADSHEETS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda t: re.sub(r"(\d)\.(\d)", r"\1,\2", t.replace(",", ";")),
    "tabs": lambda text: text.replace(",", "\t"),
    "a delimiter hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "empty rows and columns": lambda text: text.replace("\n", ",,\n,,,,,,,\n"),
    "carriage returns": lambda text: text.replace("\n", "\r"),
    "header case": lambda text: text.replace("filename", "File Name").replace("xmin", "XMin"),
    "Windows paths": lambda text: re.sub(r"(?m)^(?=train|val|images)", r"C:\\Users\\x\\", text),
}


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("how", SPREADSHEETS)
def test_csv_as_spreadsheets_save_it(how, header, tmp_path):
    rewrite(write_csv(tmp_path, scenes(), header), "*.csv", SPREADSHEETS[how])
    assert_holds(load_dataset(tmp_path), scenes())


def test_csv_columns_go_by_their_headings(tmp_path):
    def shuffled(text):
        rows = [line.split(",") for line in text.splitlines()]
        return "".join(f"{n or ''},{','.join(reversed(row))}\n" for n, row in enumerate(rows))

    rewrite(write_csv(tmp_path, scenes()), "*.csv", shuffled)
    assert_holds(load_dataset(tmp_path), scenes())


@pytest.mark.parametrize(
    ("separator", "point"),
    [("\t", "."), ("   ", "."), (";", ","), (" ", ","), (",", "."), (", ", ".")],
)
def test_yolo_separators(separator, point, tmp_path):
    root = write_yolo(tmp_path, scenes())
    rewrite(root, "*.txt", lambda text: text.replace(".", point).replace(" ", separator))
    assert_holds(load_dataset(root), scenes())


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("format", ["VOC", "COCO", "YOLO", "CSV"])
def test_other_encodings_are_read_or_refused_with_the_cause(format, encoding, tmp_path):
    root = WRITERS[format](tmp_path, scenes())
    for path in root.rglob("*.*"):
        if path.suffix != ".jpg":
            path.write_bytes(path.read_text("utf-8").replace("\\u00e9", "é").encode(encoding))
    if (format, encoding) == ("COCO", "utf-16"):
        assert_holds(load_dataset(root), scenes())
    else:
        with pytest.raises(InputError, match="save it as UTF-8"):
            load_dataset(root)


def test_polygon_and_box_rows_in_one_file(tmp_path):
    root = write_yolo(tmp_path, {"train": {"a": (50, 100, [])}})
    write(root / "labels/train/a.txt", "0 .5 .5 .2 .4\n1 .1 .2 .5 .1 .3 .8\n2 .3 .3 .2 .2")
    expected = [[40, 15, 60, 35], [10, 5, 50, 40], [20, 10, 40, 20]]
    assert_allclose(load_dataset(root).splits["all"][0].truth.boxes, expected)


def test_voc_fractions_zeros_and_decimal_commas(tmp_path):
    root = write_voc(tmp_path, {"train": {"a": (50, 100, [])}})
    objects = voc_object("cat", 0, 0, 30.5, 40) + voc_object("cat", "11,25", 2, 30, 40)
    write(root / "Annotations/a.xml", f"<annotation>{objects}</annotation>")
    dataset = load_dataset(root)
    assert dataset.splits["all"][0].truth.boxes.tolist() == [[0, 0, 30.5, 40], [10.25, 1, 30, 40]]
    assert [(p.kind, p.line) for p in dataset.problems] == [("Boxes clipped to the image", 1)]


@pytest.mark.parametrize(("size", "reported"), [("", 0), ("0", 0), ("none", 0), ("999", 8)])
def test_the_real_size_wins(size, reported, tmp_path):
    root = write_voc(tmp_path, scenes())
    rewrite(root, "*.xml", lambda text: re.sub(r"(width|height)>\d+", rf"\1>{size}", text))
    assert_holds(dataset := load_dataset(root), scenes())
    assert len(dataset.problems) == reported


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


def test_coco_ids_may_be_text(tmp_path):
    def as_text(document):
        for image in document["images"]:
            image["id"] = f"{image['id']}" if image["id"] else "first"
        for item in document["annotations"]:
            item.update(
                image_id=float(item["image_id"]) or "first", category_id=str(item["category_id"])
            )

    edit_coco(write_coco(tmp_path, scenes()), as_text)
    assert_holds(dataset := load_dataset(tmp_path), scenes())
    assert [record.image_id for record in dataset.splits["val"]] == ["first", "1", "2", "3"]
    assert dataset.splits["val"][0].category_ids == {9: 0, 0: 1, 4: 2}


@pytest.mark.parametrize("options", [None, "GZIP"])
def test_a_label_map_names_the_classes(options, tmp_path):
    write_tfrecord(tmp_path, scenes(), texts=False, options=options)
    write(
        tmp_path / "label_map.pbtxt",
        """# item { id: 9 name: "x" }
        item { id: 3, name: "\\303\\251lan" }
        item: { name: "/m/01" id: 1 display_name: "cat" keypoints { id: 0 label: "}" } }
        item { id: 2; name: 'dog' }""",
    )
    assert_holds(load_dataset(tmp_path), scenes())
    whole = (file := tmp_path / "val.record").read_bytes()
    for cut in (3, 500):
        file.write_bytes(whole[:-cut])
        with pytest.raises(InputError, match=r"val\.record, line \d: truncated"):
            load_dataset(tmp_path)
    (tmp_path / "label_map.pbtxt").unlink()
    with pytest.raises(InputError, match="put the label map"):
        load_dataset(tmp_path)


def test_tfrecords_with_names_need_no_label_map(tmp_path):
    (write_tfrecord(tmp_path, scenes()) / "label_map.pbtxt").unlink()
    assert_holds(load_dataset(tmp_path), scenes())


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
