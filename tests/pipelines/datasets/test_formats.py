"""Each format, as its tools and spreadsheets save it."""

import json
import re

import pytest
from numpy.testing import assert_allclose

from kdet import InputError, load_dataset
from tests.helpers.datasets import (
    WRITERS,
    assert_holds,
    edit_coco,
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
