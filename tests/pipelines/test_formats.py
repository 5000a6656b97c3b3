import json
import shutil

import pytest
from numpy.testing import assert_allclose

from kdet import InputError, load_dataset
from kdet.pipelines.formats.dataset import image_key
from tests.pipelines.datasets import (
    CLASS_NAMES,
    WRITERS,
    scenes,
    voc_object,
    write,
    write_coco,
    write_voc,
    write_yolo,
)


def assert_holds(dataset, content):
    assert dataset.class_names == CLASS_NAMES
    for split, images in content.items():
        assert [record.path.stem for record in dataset.splits[split]] == list(images)
        for record, (height, width, objects) in zip(
            dataset.splits[split], images.values(), strict=True
        ):
            assert record.size == (height, width)
            assert record.truth.labels.tolist() == [label for label, _ in objects]
            assert_allclose(record.truth.boxes.ravel(), [v for _, box in objects for v in box])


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
        if path.suffix in (".txt", ".xml", ".json", ".yaml"):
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
        ("YOLO", "data.yaml", "names: [a", r"data\.yaml: not valid YAML"),
        ("YOLO", "images/val/val.0.jpg", "text", r"val\.0\.jpg: not a JPEG"),
        ("VOC", "Annotations/val.0.xml", "<annotation><obj", r"val\.0\.xml: .*line 1"),
        ("VOC", "Annotations/val.0.xml", "<annotation><object/></annotation>", r"0\.xml: .*xmin"),
        ("VOC", "ImageSets/Main/val.txt", "gone", r"no image named gone"),
        ("COCO", "annotations/instances_val2017.json", "{", r"val2017\.json: not valid JSON"),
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


def test_a_missing_validation_image_is_refused(tmp_path):
    root = write_coco(tmp_path, scenes())
    (root / "val2017/val.2.jpg").unlink()
    with pytest.raises(InputError, match=r"val\.2\.jpg: No such file"):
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
