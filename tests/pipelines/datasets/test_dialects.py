"""What tools make of COCO, VOC, YOLO and CSV."""

import json
import math
import unicodedata

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pycocotools import mask as masks

from kdet import InputError, load_dataset
from kdet.pipelines.datasets.formats.shared.objects import around_ellipse, turned
from kdet.pipelines.datasets.formats.standard.coco_outlines import around_outline
from tests.helpers.datasets import (
    boxes_of,
    coco_document,
    example,
    stems_of,
    voc_object,
    write_files,
)

CAT = ("cat", 10, 20, 50, 60)
BOX = {"bbox": [10, 20, 40, 40]}
MASK = {"iscrowd": 1, "segmentation": {"size": [80, 100], "counts": [8000]}}
ROW = "0 .3 .5 .4 .5"


def read(root, files):
    return boxes_of(load_dataset(write_files(root, files)))


def voc(*objects, start=""):
    return f"<annotation>{start}{''.join(objects)}</annotation>"


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ({"segmentation": [[10, 20, 30, 25, 12, 30], [50, 60, 45, 50, 40, 55]]}, CAT),
        ({"bbox": [], "segmentation": [[10, 20, 50, 25, 12, 60]]}, CAT),
        ({"bbox": [15, 20, 50, 25, 45, 60, 10, 55]}, CAT),
        (BOX | {"ignore": 1}, (*CAT, "crowd")),
        (BOX | {"iscrowd": "0", "ignore": False}, CAT),
        (BOX | {"attributes": {"difficult": True}}, (*CAT, "difficult")),
        (BOX | MASK, (*CAT, "crowd")),
        (BOX | MASK | {"attributes": {"occluded": False}}, CAT),
        ({"bbox": [30, 35, 40, 10], "attributes": {"rotation": 90}}, ("cat", 45, 20, 55, 60)),
        ({"bbox": [30, 35, 40, 10], "rotation": 90}, ("cat", 45, 20, 55, 60)),
    ],
)
def test_coco_annotations(item, expected, tmp_path):
    document = coco_document(item, {"bbox": [1, 1, 5, 5]}, {"bbox": [], "segmentation": []})
    assert read(tmp_path, {"labels.json": document}) == [expected, ("cat", 1, 1, 6, 6)]


def test_a_file_of_nothing_but_masks_has_objects(tmp_path):
    assert read(tmp_path, {"labels.json": coco_document(BOX | MASK)}) == [CAT]


def test_the_box_of_a_mask_is_that_of_pycocotools():
    rng = np.random.default_rng(0)
    for _ in range(100):
        pixels = rng.random(rng.integers(1, 90, 2)) < rng.choice([0.002, 0.05, 0.9])
        encoded = masks.encode(np.asfortranarray(pixels, "uint8"))
        x, y, width, height = masks.toBbox(encoded)
        outline = encoded | {"counts": encoded["counts"].decode()}
        assert around_outline(outline) == (x, y, x + width, y + height)


def test_turned_shapes_are_enclosed_tightly():
    rng, around = np.random.default_rng(0), np.linspace(0, 2 * math.pi, 2000)
    for width, height, degrees in rng.uniform([1, 1, -360], [50, 50, 360], (30, 3)):
        turn = np.exp(1j * math.radians(degrees))
        corners = np.array([0, width, 1j * height, width + 1j * height]) * turn
        rim = (width * np.cos(around) + 1j * height * np.sin(around)) * turn
        boxes = (
            turned((0, 0, width, height), degrees, (0, 0)),
            around_ellipse(0, 0, width, height, degrees),
        )
        for box, p in zip(boxes, (corners, rim), strict=True):
            assert_allclose(
                box, [p.real.min(), p.imag.min(), p.real.max(), p.imag.max()], atol=1e-3
            )


UNKNOWN = "".join(f"<{tag}>Unknown</{tag}>" for tag in ("database", "annotation", "image"))
ATTRIBUTE = "<attributes><attribute><name>{}</name><value>{}</value></attribute></attributes>"
OUTLINE = "<x1>15</x1><y1>20</y1><x2>50</x2><y2>25</y2><x3>10</x3><y3>60</y3>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (voc(voc_object(*CAT), start=f"<source>{UNKNOWN}</source>"), CAT),
        (
            voc(
                voc_object("cat", 11, 21, 50, 60),
                start="<source><database>Unknown</database></source>",
            ),
            CAT,
        ),
        (
            voc(voc_object("cat", 30, 35, 70, 45, ATTRIBUTE.format("rotation", 90))),
            ("cat", 45, 20, 55, 60),
        ),
        (voc(voc_object(*CAT, ATTRIBUTE.format("ignore", True))), (*CAT, "crowd")),
        (voc(voc_object("cat", 11, 21, 50, 60, "<iscrowd>1</iscrowd>")), (*CAT, "crowd")),
        (voc(f"<object><name>cat</name><bndbox>{OUTLINE}</bndbox></object>"), CAT),
    ],
)
def test_voc_objects(text, expected, tmp_path):
    assert read(tmp_path, {"a.xml": text}) == [expected]


@pytest.mark.parametrize("encoding", ["gb2312", "Shift_JIS", "Big5", "UTF-16"])
def test_xml_in_the_encoding_that_it_declares(encoding, tmp_path):
    text = f"<?xml version='1.0' encoding='{encoding}'?>" + voc(voc_object("犬", 11, 21, 50, 60))
    (write_files(tmp_path, {}) / "a.xml").write_bytes(text.encode(encoding))
    assert boxes_of(load_dataset(tmp_path)) == [("犬", *CAT[1:])]


@pytest.mark.parametrize(
    ("declared", "real", "name"), [("GB2312", "gbk", "貓"), ("Shift_JIS", "cp932", "犬①")]
)
def test_xml_in_the_larger_encoding_that_windows_writes(declared, real, name, tmp_path):
    text = f"<?xml version='1.0' encoding='{declared}'?>" + voc(voc_object(name, 11, 21, 50, 60))
    (write_files(tmp_path, {}) / "a.xml").write_bytes(text.encode(real))
    assert boxes_of(load_dataset(tmp_path)) == [(name, *CAT[1:])]


def test_tfrecord_marks_and_missing_images(tmp_path):
    import tensorflow as tf

    def load(**more):
        corners = zip(("xmin", "ymin", "xmax", "ymax"), (0.1, 0.25, 0.5, 0.75), strict=True)
        features = {f"object/bbox/{key}": [value] for key, value in corners}
        features |= {"object/class/text": [b"cat"], "object/group_of": [1]}
        with tf.io.TFRecordWriter(str(tmp_path / "a.record")) as writer:
            writer.write(example(features | more))
        return boxes_of(load_dataset(tmp_path))

    assert load(encoded=[(write_files(tmp_path, {}) / "a.jpg").read_bytes()]) == [(*CAT, "crowd")]
    with pytest.raises(InputError, match="has no image in image/encoded"):
        load()


@pytest.mark.parametrize(
    "row",
    [
        f"{ROW} 17",
        "0 17 .3 .5 .4 .5",
        f"{ROW} .9 .9 2 0 0 0",
        f"{ROW} .9 .9 1",
        f"{ROW} .2 .4 1 0 0 0",
        f"{ROW} .91 17",
        f"{ROW} .91 1",
        "0 .15 .25 .5 .3 .45 .75 .1 .7 4",
    ],
)
def test_yolo_rows_with_a_track_id_or_keypoints(row, tmp_path):
    assert read(tmp_path, {"classes.txt": "cat", "a.txt": row}) == [CAT]


def test_yolo_rows_in_doubt_go_by_the_other_rows(tmp_path):
    doubtful = "0 .1 .25 .5 .25 .5 .75 0 .75 .1 1"
    files = {"classes.txt": "cat", "a.txt": f"{doubtful}\n0 .1 .25 .5 .3 .2 .75"}
    assert read(tmp_path, files) == [("cat", 0, 20, 50, 80), CAT]
    files["a.txt"] = f"{ROW} 0 0 0 0 0 0\n0 .5 .5 .2 .2 .5 .5 2 .5 .6 2"
    assert read(tmp_path, files) == [CAT, ("cat", 40, 32, 60, 48)]


def test_long_rows_of_other_formats_are_not_kittis(tmp_path):
    polygon = "\ufeff0" + " 0.1 0.25 0.5 0.75" * 4
    assert read(tmp_path / "a", {"classes.txt": "cat", "a.txt": polygon}) == [CAT]
    boxes = "".join(f" {n},1,50,60,0" for n in range(15))
    assert len(read(tmp_path / "b", {"_annotations.txt": "a.jpg" + boxes})) == 15


def test_yolo_keypoints_need_their_shape(tmp_path):
    files = {"valid/labels/a.txt": f"{ROW} .2 .4 .4 .45", "valid/classes.txt": "cat"}
    write_files(tmp_path, files, ["valid/images/a.jpg"])
    assert "set kpt_shape" in load_dataset(tmp_path / "valid").problems[0].message
    write_files(tmp_path, {"data.yaml": "names: [cat]\nkpt_shape: [2, 2]"}, [])
    for _ in range(2):
        assert boxes_of(dataset := load_dataset(tmp_path / "valid")) == [CAT]
        assert not dataset.problems
        (tmp_path / "valid/classes.txt").unlink(missing_ok=True)


def test_label_studios_yolo_export(tmp_path):
    notes = {"categories": [{"id": 5, "name": "cat"}, {"id": 0, "name": "dog"}]}
    files = {"classes.txt": "cat\ndog", "notes.json": notes}
    files |= {"labels/caf%C3%A9%201.txt": "5 .3 .5 .4 .5", "labels/0a1b2c3d-b.txt": ROW}
    dataset = load_dataset(write_files(tmp_path, files, ["images/café 1.jpg", "images/b.jpg"]))
    assert boxes_of(dataset, "all") == [("dog", *CAT[1:]), CAT]
    assert dataset.splits["all"][0].category_ids == {0: 0, 5: 1}


def test_nc_without_names(tmp_path):
    assert read(tmp_path, {"pets.yaml": "train: .\nnc: 2", "a.txt": ROW}) == [("0", *CAT[1:])]
    assert read(tmp_path, {"classes.txt": "cat\ndog"}) == [CAT]
    with pytest.raises(InputError, match="from 1 to 100,000"):
        read(tmp_path, {"pets.yaml": "train: .\nnc: 99999999999"})


def test_a_class_needs_a_name(tmp_path):
    for files in (
        {"labels.json": coco_document(BOX, names=[None])},
        {"data.yaml": "names: [null]", "a.txt": ROW},
        {"data.yaml": "names:\n  0:\n"},
    ):
        with pytest.raises(InputError, match="a class needs a name, not null"):
            read(tmp_path, files)
    assert read(tmp_path, {"data.yaml": "names: ['null']"}) == [("null", *CAT[1:])]


def test_unicode_forms_are_one_class_and_cases_are_not(tmp_path, caplog):
    names = ["élan", unicodedata.normalize("NFD", "élan"), "Élan"]
    objects = (voc_object(name, n + 1, 1, 9, 9) for n, name in enumerate(names))
    dataset = load_dataset(write_files(tmp_path, {"a.xml": voc(*objects)}))
    assert [row[0] for row in boxes_of(dataset)] == ["élan", "élan", "Élan"]
    assert "--classes 'Élan=élan,*'" in caplog.text
    assert dataset.relabelled(dataset.splits["all"], names[1:])[0].truth.labels.tolist() == [
        0,
        0,
        1,
    ]


@pytest.mark.parametrize(
    "table",
    [
        "file,label,x,y,width,height\na.jpg,cat,10,20,40,40",
        "file,label,xmin,ymin,w,h,width,height\na.jpg,cat,10,20,40,40,100,80",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncat,10,20,40,40,a.jpg",
        "image,class,x_center,y_center,w,h\na.jpg,cat,.3,.5,.4,.5",
        "image,class,left,top,right,bottom\na.jpg,cat,10,20,50,60",
        "image,class,x0,y0,x1,y1\na.jpg,cat,10,20,50,60",
        "image,class,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,cat,15,20,50,25,45,60,10,55",
        "image,class,xmin,ymin,xmax,ymax,x1,y1,x2,y2,x3,y3\na.jpg,cat,10,20,50,60,1,1,2,2,3,3",
        'image_id,class,bbox\na,cat,"[10.0, 20.0, 40.0, 40.0]"\na,,[]',
        'image,class,bbox_xyxy\na.jpg,cat,"[[10, 20, 50, 60]]"',
        "image;class;bbox\na.jpg;cat;[10, 20, 40, 40]",
        "Pets, as of May\n\nimage;class;xmin;ymin;xmax;ymax\na.jpg;cat;0,1;0,25;0,5;0,75",
        "Image,Label\nimage,class,xmin,ymin,xmax,ymax\na.jpg,cat,10,20,50,60",
        "Image,Label,Left (px),Top (px),Width (px),Height (px)\na.jpg,cat,10,20,40,40",
        "image,label,xmin_norm,ymin_norm,xmax_norm,ymax_norm\na.jpg,cat,.1,.25,.5,.75",
        "image,width,height,class,xmin,ymin,bw,bh\na.jpg,100,80,cat,10,20,40,40",
        "image,class,class_name,xmin,ymin,xmax,ymax\na.jpg,0,cat,10,20,50,60\na.jpg" + ",NA" * 6,
        "image,class,xtl,ytl,xtr,ytr,xbr,ybr,xbl,ybl\na.jpg,cat,15,20,50,25,45,60,10,55",
        "image,class,box_x1,box_y1,box_x2,box_y2,box_x3,box_y3\na.jpg,cat,15,20,50,25,10,60",
        "Pets\na.jpg,10,20,50,60,cat",
        "Pets\nimage\tclass\txmin\tymin\txmax\tymax\na.jpg\tcat\t10\t20\t50\t60",
    ],
)
def test_csv_columns(table, tmp_path):
    assert read(tmp_path, {"labels.csv": table}) == [CAT]


def test_csv_columns_in_any_order_give_the_same_boxes(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(20):
        (x, y), (w, h) = rng.integers(2, 40, (2, 2)).tolist()
        forms = [
            {"XMin": x, "YMin": y, "XMax": x + w, "YMax": y + h},
            {"left": x / 100, "top": y / 80, "Width": w / 100, "Height": h / 80},
            {"cx": x + w / 2, "cy": y + h / 2, "box w": w, "box h": h},
            {"bbox_xywh": f"{x} {y} {w} {h}"},
        ]
        cells = [*{"File Name": "a.jpg", "Label": "cat", **forms[rng.integers(4)]}.items()]
        columns = [cells[n] for n in rng.permutation(len(cells))]
        table = "\n".join(",".join(map(str, row)) for row in zip(*columns, strict=True))
        assert read(tmp_path, {"labels.csv": table}) == [("cat", x, y, x + w, y + h)]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("image,class,x,y,w,h\na.jpg,cat,40,40,10,10", "xmin and ymin for a corner, or cx and cy"),
        (
            "image,width,height,x,y,width,height\na.jpg,100,80,1,1,9,9",
            "two columns are named width",
        ),
        ("photo_no,xmin,ymin,xmax,ymax\na.jpg,1,1,9,9", "name it filename"),
        ("image,bbox,split\na.jpg,1 1 9 9,val\na.jpg,,holdout", "line 3: the split 'holdout'"),
        ("image,bbox\na.jpg,1 1 9", "line 2: expected 4 numbers"),
        ("image,bbox,rotation\na.jpg,1 1 9 9,30", "needs a stated form. The heading bbox_xywh"),
        ("image,cx,cy,w,h,rotation\na.jpg,.5,.5,.2,.1,30", "must be in pixels"),
        ("image,class,a,b,c,d\na.jpg,cat,1,1,9,9", "1 .csv file.*line 1: .*name them xmin"),
    ],
)
def test_csv_that_leaves_the_meaning_open(table, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, {"labels.csv": table})


def test_csv_without_a_class_and_open_images(tmp_path, caplog):
    table = "image,xmin,ymin,xmax,ymax,difficult\na.jpg,10,20,50,60,True"
    assert read(tmp_path, {"boxes.csv": table}) == [("object", *CAT[1:], "difficult")]
    assert "no column is named class" in caplog.text
    table = "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\na,/m/01,.1,.5,.25,.75,1"
    files = {"boxes.csv": table, "class-descriptions-boxable.csv": "/m/02,Box\n/m/01,cat"}
    assert read(tmp_path, files) == [(*CAT, "crowd")]


def test_a_split_column(tmp_path, caplog):
    splits = {"a": "TRAIN", "b": "validation", "c": "test", "d": "train", "e": ""}
    rows = "".join(f"{stem}.jpg,cat,1,1,9,9,{split}\n" for stem, split in splits.items())
    files = {"train.csv": "image,class,xmin,ymin,xmax,ymax,split\n" + rows}
    dataset = load_dataset(write_files(tmp_path, files, [f"{stem}.jpg" for stem in splits]))
    assert [stems_of(dataset, s) for s in ("train", "val", "test")] == [["a", "d"], ["b"], ["c"]]
    assert "line 6: e.jpg is not used" in caplog.text


@pytest.mark.parametrize(
    ("heading", "first", "second"),
    [("phase", "train", "test"), ("type", "Training", "Testing"), ("is_test", "False", "True")],
)
def test_a_split_column_under_another_heading(heading, first, second, tmp_path):
    table = f"image,xmin,ymin,xmax,ymax,{heading}\na.jpg,1,1,9,9,{first}\nb.jpg,1,1,9,9,{second}"
    dataset = load_dataset(write_files(tmp_path, {"labels.csv": table}, ["a.jpg", "b.jpg"]))
    assert [stems_of(dataset, split) for split in ("all", "test")] == [["a"], ["b"]]
    assert dataset.class_names == ["object"]


def test_json_that_states_each_images_split(tmp_path):
    splits = {"a.jpg": "train", "b.jpg": "test"}
    coco = coco_document(BOX, BOX | {"image_id": 2})
    coco["images"] = [
        {"id": n, "file_name": name, "split": splits[name]} for n, name in enumerate(splits, 1)
    ]
    rows = ({"file_name": n, "split": s, "objects": [BOX]} for n, s in splits.items())
    region = {"points": [[1, 1], [9, 1], [9, 9]], "original_width": 100}
    tasks = [{"image": name, "split": s, "label": [region]} for name, s in splits.items()]
    files = {
        "coco.json": coco,
        "metadata.jsonl": "\n".join(map(json.dumps, rows)),
        "ls.json": tasks,
    }
    write_files(tmp_path, files, splits)
    for file in files:
        dataset = load_dataset(tmp_path / file)
        assert [stems_of(dataset, split) for split in ("all", "test")] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("folders", "stated"),
    [
        (("train", "test"), ["train", "test"]),
        (("train", "test_tube"), ["all"]),
        (("train", "test", "more"), ["all"]),
    ],
)
def test_one_file_that_lists_images_in_split_folders(folders, stated, tmp_path):
    images = [f"images/{folder}/{folder}.jpg" for folder in folders]
    table = "".join(f"{image},1,1,9,9,cat\n" for image in images)
    assert list(load_dataset(write_files(tmp_path, {"labels.csv": table}, images)).stated) == stated


def test_csv_rotation_and_doubtful_columns(tmp_path, caplog):
    table = "image,class,cx,cy,w,h,{}\na.jpg,{},50,40,40,10,90"
    files = {"labels.csv": table.format("rotation", "cat")}
    assert read(tmp_path, files) == [("cat", 45, 20, 55, 60)]
    assert "not used" not in caplog.text
    assert read(tmp_path, {"labels.csv": table.format("angle", "NaN")}) == [("NaN", 30, 35, 70, 45)]
    assert "the column angle is not used" in caplog.text
    assert "line 2: 'NaN' is read as the name of a class" in caplog.text
