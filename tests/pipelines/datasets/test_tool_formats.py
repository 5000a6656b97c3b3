"""The own formats of labelling tools and dataset hosts."""

import base64
import random
import shutil
import sys

import pytest

from kdet import InputError, load_dataset
from kdet.pipelines.datasets.formats.shared.listings import Listed, Listing, read_listings
from kdet.pipelines.datasets.formats.table import FORMATS, Format
from kdet.pipelines.datasets.records import Object
from tests.helpers.datasets import assert_holds, boxes_of, move, scenes, stems_of, write_files
from tests.helpers.tool_exports import EXPORTS, write_hugging_face, write_kitti, write_parquet


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("format", EXPORTS)
def test_every_export_gives_the_same_records(format, seed, tmp_path):
    root = EXPORTS[format](tmp_path, scenes(seed))
    for path in root.rglob("*.*") if seed else ():  # as saved on Windows
        if path.suffix != ".jpg":
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_holds(dataset := load_dataset(root), scenes(seed))
    assert (dataset.format, dataset.problems) == (format, [])


@pytest.mark.parametrize("format", EXPORTS)
def test_damaged_exports_never_give_a_traceback(format, tmp_path):
    root, rng = EXPORTS[format](tmp_path, scenes(count=2)), random.Random(0)
    files = sorted(path for path in root.rglob("*.*") if path.suffix != ".jpg")
    refused = 0
    for _ in range(20):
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
    assert refused > 1


def test_parquet_with_its_images_and_class_names(tmp_path, monkeypatch):
    assert_holds(dataset := load_dataset(write_parquet(tmp_path, scenes())), scenes())
    assert not dataset.problems
    (file := tmp_path / "data/val-00000-of-00002.parquet").write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"val-00000-of-00002\.parquet: not valid Parquet"):
        load_dataset(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="pip install pyarrow"):
        load_dataset(tmp_path)


def test_hugging_face_rows_in_other_forms(tmp_path):
    rows = (
        '{"file_name": "a.jpg", "objects": [{"bbox": [60, 20, 90, 70], "label": 10}]}\n'
        '{"file_name": "b.jpg", "objects": {"bbox": [[5, 5, 9, 9]], "label": [2], "iscrowd": [1]}}'
    )
    dataset = load_dataset(write_files(tmp_path, {"metadata.jsonl": rows}, ["a.jpg", "b.jpg"]))
    assert dataset.class_names == ["2", "10"]
    assert boxes_of(dataset) == [("10", 60, 20, 90, 70), ("2", 5, 5, 9, 9, "crowd")]
    assert "two corners, which alone fits" in dataset.problems[0].message
    write_files(tmp_path, {"metadata.jsonl": rows.replace("label", "class_id")}, [])
    assert load_dataset(tmp_path).class_names == ["2", "10"]
    write_files(tmp_path, {"metadata.jsonl": rows.replace("label", "animal")}, [])
    assert "every box has the class 'object'" in load_dataset(tmp_path).problems[0].message
    root = write_hugging_face(tmp_path / "set", scenes())
    write_files(root, {"val/metadata.jsonl": '\n{"file_name": "val.0.jpg", "text": "a cat"}'}, [])
    with pytest.raises(InputError, match=r'metadata\.jsonl, line 2: .*no "bbox"'):
        load_dataset(root)


def test_labelme_shapes_groups_and_embedded_images(tmp_path):
    shapes = [
        {"label": "a", "points": [[10, 10], [20, 12], [15, 30]], "group_id": 1},
        {"label": "a", "points": [[40, 5], [50, 12], [45, 20]], "group_id": 1},
        {"label": "b", "points": [[50, 40], [53, 44]], "shape_type": "circle"},
        {"label": "b", "points": [[1, 1], [9, 1], [9, 9], [1, 9]], "flags": {"difficult": True}},
        {"label": "nose", "points": [[5, 5]], "shape_type": "point"},
    ]
    picture = write_files(tmp_path, {}) / "a.jpg"
    data = base64.b64encode(picture.read_bytes()).decode()
    picture.unlink()
    write_files(tmp_path, {"a.json": {"shapes": shapes, "imageData": data}}, [])
    dataset = load_dataset(tmp_path)
    expected = [("a", 10, 5, 50, 30), ("b", 45, 35, 55, 45), ("b", 1, 1, 9, 9, "difficult")]
    assert boxes_of(dataset) == expected
    assert [p.message for p in dataset.problems] == ["the point 'nose' has no box; passed over"]
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_labelmes_ignore_label_is_no_class(tmp_path):
    shapes = [
        {"label": label, "points": [[n, 1], [9, 9]], "shape_type": "rectangle"}
        for n, label in enumerate(("a", "__ignore__"))
    ]
    dataset = load_dataset(write_files(tmp_path, {"a.json": {"shapes": shapes}}))
    assert boxes_of(dataset) == [("a", 0, 1, 9, 9), ("a", 1, 1, 9, 9, "crowd")]
    assert dataset.class_names == ["a"]


def test_cvat_shapes_and_tracks(tmp_path):
    images = """<annotations><image name="a.jpg">
        <box label="a" xtl="30" ytl="35" xbr="70" ybr="45" rotation="90"/>
        <polygon label="a" points="1,2;9,3;5,8"><attribute name="ignore">true</attribute></polygon>
        <ellipse label="a" cx="50" cy="40" rx="20" ry="10" rotation="90"/>
        <mask label="a" rle="0, 12" left="5" top="6" width="3" height="4"/>
        <points label="nose" points="1,1;8,8"/><tag label="day"/></image></annotations>"""
    dataset = load_dataset(write_files(tmp_path / "a", {"annotations.xml": images}))
    boxes = [(45, 20, 55, 60), (1, 2, 9, 8, "crowd"), (40, 20, 60, 60), (5, 6, 8, 10)]
    assert boxes_of(dataset) == [("a", *box) for box in boxes]
    assert [problem.line for problem in dataset.problems if "<points>" in problem.message] == [6]
    box = '<box frame="{}" outside="{}" xtl="1" ytl="2" xbr="9" ybr="8"/>'
    video = f'<annotations><track label="a">{box.format(3, 0)}{box.format(4, 1)}</track>'
    frames = ["images/frame_000003.PNG", "images/frame_000004.PNG"]
    root = write_files(tmp_path / "b", {"annotations.xml": video + "</annotations>"}, frames)
    assert stems_of(load_dataset(root), "all") == ["frame_000003"]


def test_label_studio_tasks(tmp_path):
    size = {"original_width": 100, "original_height": 80}
    turned = {"x": 50, "y": 25, "width": 40, "height": 12.5, "rotation": 90}
    polygon = {"points": [[10, 10], [30, 10], [20, 50]], "polygonlabels": ["b"]}
    results = [
        {"id": "r", "value": turned, **size},
        {"id": "r", "value": turned | {"labels": ["a"]}, **size},
        {"id": "r", "value": turned | {"choices": ["difficult"]}, **size},
        {"id": "p", "value": polygon, **size},
        {"id": "c", "value": {"choices": ["ignore"]}},
    ]
    annotations = [
        {"result": results, "updated_at": "2024-02"},
        {"result": [], "updated_at": "2024-01"},
        {"result": [], "updated_at": "2024-03", "was_cancelled": True},
    ]
    address = "/data/upload/3/0a1b2c3d-my%20a.jpg"
    tasks = [
        {"annotations": annotations, "data": {"photo": address}},
        {"annotations": [], "predictions": [{"result": results}], "data": {"photo": "b.jpg"}},
    ]
    write_files(tmp_path, {"project.json": tasks}, ["mine/my a.jpg", "mine/b.jpg"])
    dataset = load_dataset(tmp_path)
    assert boxes_of(dataset) == [("a", 40, 20, 50, 60, "difficult"), ("b", 10, 8, 30, 40)]
    assert stems_of(dataset, "all") == ["my a"]
    minimal = [{"image": address, "label": [polygon | size]}]
    write_files(tmp_path, {"project.json": minimal}, [])
    assert boxes_of(load_dataset(tmp_path / "project.json")) == [("b", 10, 8, 30, 40)]


def test_label_studios_minimal_export_has_a_row_for_each_annotation(tmp_path):
    def row(x, updated):
        region = {"x": x, "y": 25, "width": 40, "height": 50, "original_width": 100}
        return {"image": "a.jpg", "label": [region | {"labels": ["a"]}], "updated_at": updated}

    rows = [row(10, "2024-02"), row(12, "2024-01")]
    rows += [{"image": "b.jpg", "annotation_id": 3}, {"image": "c.jpg"}]
    dataset = load_dataset(write_files(tmp_path, {"p.json": rows}, ["a.jpg", "b.jpg", "c.jpg"]))
    assert boxes_of(dataset) == [("a", 10, 20, 50, 60)]
    assert stems_of(dataset, "all") == ["a", "b"]


def test_keras_yolo_with_one_file_of_classes_for_all_splits(tmp_path):
    files = {"_classes.txt": "cat", "train/_annotations.txt": "a.jpg 1,1,9,9,0"}
    assert load_dataset(write_files(tmp_path, files, ["train/a.jpg"])).class_names == ["cat"]


def test_a_new_format_needs_only_a_row_of_the_table(tmp_path, monkeypatch):
    def find(path):
        return list(path.glob("*.boxes"))

    def parse(file, problems):
        return Listing([Listed(file.read_text(), [Object(1, 1, 9, 9, "a")])])

    def read(path, problems):
        return read_listings(find(path), path, parse, problems)

    monkeypatch.setitem(FORMATS, "Boxes", Format(find, read, "boxes"))
    dataset = load_dataset(write_files(tmp_path, {"pets.boxes": "a.jpg"}))
    assert (dataset.format, boxes_of(dataset)) == ("Boxes", [("a", 1, 1, 9, 9)])


def test_createml_with_a_file_for_each_image(tmp_path):
    region = {"label": "a", "coordinates": {"x": 30, "y": 40, "width": 20, "height": 10}}
    stems = ("test", "x", "y")
    files = {f"{s}.json": [{"image": f"{s}.jpg", "annotations": [region]}] for s in stems}
    dataset = load_dataset(write_files(tmp_path, files, [f"{stem}.jpg" for stem in stems]))
    assert boxes_of(dataset, "all") == [("a", 20, 35, 40, 45)] * 3


def test_kitti_as_released(tmp_path):
    row = "{} -1 -1 -10 {} 20 50 60 -1 -1 -1 -1000 -1000 -1000 -10\n"
    rows = row.format("Car", 10) + row.format("traffic cone", 20) + row.format("DontCare", 30)
    files = {"training/label_2/0.txt": rows, "training/calib/0.txt": "P0: 1 0 0 0 0 1 0 0 0 0 1 0"}
    files |= {"ImageSets/train.txt": "0", "ImageSets/test.txt": "0"}
    images = ["training/image_2/0.png", "training/image_3/0.png", "testing/image_2/0.png"]
    dataset = load_dataset(write_files(tmp_path, files, images))
    assert [record.path for record in dataset.splits["all"]] == [tmp_path / images[0]]
    assert boxes_of(dataset) == [
        ("Car", 10, 20, 50, 60),
        ("traffic cone", 20, 20, 50, 60),
        ("Car", 30, 20, 50, 60, "crowd"),
        ("traffic cone", 30, 20, 50, 60, "crowd"),
    ]


def test_kitti_with_a_folder_for_each_split(tmp_path):
    shutil.rmtree(write_kitti(tmp_path, scenes()) / "ImageSets")
    for path in list(tmp_path.glob("training/*/*")):
        path.rename(tmp_path / path.name)
    move(tmp_path, "*.jpg", "{split}/images/{name}")
    move(tmp_path, "*.txt", "{split}/labels/{name}")
    assert_holds(load_dataset(tmp_path), scenes())


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("_annotations.txt", "a.jpg 1,1,9,9,0\nb c.jpg 1,1,9,0", "line 2: expected a box"),
        ("a.txt", "Car" + " 1" * 14 + "\nCar 1 2", "line 2: expected a class and 14"),
        ("a.json", {"shapes": [{"label": None, "points": []}]}, "needs a name, not null"),
        ("x.xml", '<annotations>\n<image name="a.jpg"><box/></image></annotations>', "line 2"),
        ("x.xml", '<!DOCTYPE x [<!ENTITY a "b">]><annotations></annotations>', "XML entity"),
    ],
)
def test_mistakes_are_named(file, text, message, tmp_path):
    with pytest.raises(InputError, match=f"{file}.*{message}"):
        load_dataset(write_files(tmp_path, {file: text}))
