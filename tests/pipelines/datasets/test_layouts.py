"""The ways that datasets lie on disk."""

import json
import re
import shutil
import unicodedata

import pytest

from kdet import InputError, load_dataset
from tests.helpers.datasets import (
    CLASS_NAMES,
    WRITERS,
    assert_holds,
    example,
    move,
    rewrite,
    scenes,
    write,
    write_coco,
    write_csv,
    write_image,
    write_tfrecord,
    write_voc,
    write_yolo,
)

NAMES = "\n".join(CLASS_NAMES)


def assert_clean(path, content=None):
    assert_holds(dataset := load_dataset(path), content or scenes())
    assert not dataset.problems


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("{split}", "{split}"),
        ("images/{split}", "images/{split}"),
        ("{split}/images", "{split}/annotations"),
        ("images/{split}", "annotations/{split}"),
        ("{split}_photos", "{split}_boxes"),
        ("images", "annotations/{split}"),
    ],
)
def test_voc_folders(images, labels, tmp_path):
    shutil.rmtree(write_voc(tmp_path, scenes()) / "ImageSets")
    move(tmp_path, "JPEGImages/*", images + "/{name}")
    move(tmp_path, "Annotations/*", labels + "/{name}")
    write_image(tmp_path / "masks/other.png", 9, 9)
    assert_clean(tmp_path)


def test_voc_in_one_folder_or_by_its_annotations(tmp_path):
    content = {"all": scenes()["train"]}
    shutil.rmtree(write_voc(tmp_path, content) / "ImageSets")
    assert_clean(tmp_path / "Annotations", content)
    move(tmp_path, "*/*", "{name}")
    assert_clean(tmp_path, content)


def test_a_vocdevkit_joins_its_years(tmp_path):
    content = scenes()
    for year, rows in (("2007", slice(2)), ("2012", slice(2, 4))):
        part = {split: dict([*images.items()][rows]) for split, images in content.items()}
        root = write_voc(tmp_path / f"VOCdevkit/VOC{year}", part)
        write(root / "ImageSets/Main/cat_train.txt", "train.0  1\n")
        write_image(root / "SegmentationClass/train.0.png", 9, 9)
    write(tmp_path / "VOCdevkit/VOCcode/readme.txt", "")
    assert_clean(tmp_path)
    assert_clean(tmp_path / "VOCdevkit")
    write(root / "ImageSets/Main/test.txt", "withheld")
    write_image(root / "JPEGImages/withheld.jpg", 9, 9)
    write_voc(root.with_name("VOC2007"), {"test": {"a": (50, 50, [(0, [1, 1, 9, 9])])}})
    assert [record.image_id for record in load_dataset(tmp_path).splits["test"]] == ["a"]


def test_voc_names_that_went_stale(tmp_path):
    root = write_voc(tmp_path, scenes())
    stale = r"<annotation><filename>train.3.jpg</filename><path>C:\x\old.png</path>"
    rewrite(root, "*.xml", lambda text: text.replace("<annotation>", stale))
    for path in root.glob("JPEGImages/*"):
        path.rename(path.with_suffix(".JPG"))
    assert_clean(root)
    (root / "JPEGImages/val.0.JPG").unlink()  # and it does not take train.3 in its place
    assert [entry.image.stem for entry in load_dataset(root).left_out["val"]] == ["val.0"]


def test_a_renamed_xml_file_goes_by_its_filename(tmp_path):
    content = {"all": scenes()["train"]}
    shutil.rmtree(write_voc(tmp_path, content) / "ImageSets")
    stated = "<annotation><filename>train.0.jpg</filename>"
    rewrite(tmp_path, "train.0.xml", lambda text: text.replace("<annotation>", stated))
    move(tmp_path, "Annotations/train.0.xml", "Annotations/export-17.xml")
    assert_clean(tmp_path, content)


@pytest.mark.parametrize("format", ["VOC", "YOLO"])
def test_labels_that_fit_two_images_are_refused(format, tmp_path):
    image = next(WRITERS[format](tmp_path, scenes()).rglob("val.0.jpg"))
    write_image(image.with_suffix(".png"), 20, 20)
    with pytest.raises(InputError, match="fits both"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("{split}", "{split}/_annotations.coco.json"),
        ("images/{split}2017", "annotations/instances_{split}2017.json"),
        ("images", "{split}.json"),
        ("photos", "annotations/{split}.json"),
        ("{split}/data", "{split}/labels.json"),
        ("{split}/images", "{split}/annotations/boxes.json"),
    ],
)
def test_coco_folders(images, labels, tmp_path):
    move(write_coco(tmp_path, scenes()), "*/*.jpg", images + "/{name}")
    move(tmp_path, "*/*.json", labels)
    write(tmp_path / "notes.json", '{"version": 1}')
    assert_clean(tmp_path)


def test_coco_as_released_and_as_roboflow_exports_it(tmp_path):
    def grouped(text):
        document = json.loads(text)
        members = [category | {"supercategory": "pets"} for category in document["categories"]]
        group = {"id": -1, "name": "pets", "supercategory": "none"}
        return json.dumps(document | {"categories": [group, *members]})

    rewrite(write_coco(tmp_path, scenes()), "*.json", grouped)
    for kind in ("captions", "person_keypoints"):
        write(tmp_path / f"annotations/{kind}_val2017.json", '{"images": []}')
    assert_clean(tmp_path)


@pytest.mark.parametrize(
    "name", [r"C:\\\\data\\\\set\\\\\1.jpg", r"/home/x/images/\1.jpg", r"\1.JPG", r"\1.png", r"\1"]
)
def test_coco_names_from_another_computer(name, tmp_path):
    rewrite(write_coco(tmp_path, scenes()), "*.json", lambda t: re.sub(r"(\w+\.\d)\.jpg", name, t))
    assert_clean(tmp_path)


@pytest.mark.parametrize("format", ["COCO", "CSV"])
def test_splits_with_the_same_file_names_keep_their_own_images(format, tmp_path):
    content = {s: {f"{n}": i for n, i in enumerate(v.values())} for s, v in scenes().items()}
    assert_clean(WRITERS[format](tmp_path, content), content)
    shutil.rmtree(next(path for path in tmp_path.rglob("val*") if path.is_dir()))
    with pytest.raises(InputError, match="none of its images"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("format", ["VOC", "COCO", "YOLO", "CSV"])
def test_names_that_a_mac_decomposed(format, tmp_path):
    content = {"train": {"café 猫": scenes()["train"]["train.0"]}}
    image = next(WRITERS[format](tmp_path, content).rglob("*.jpg"))
    image.rename(image.with_name(unicodedata.normalize("NFD", image.name)))
    assert load_dataset(tmp_path).splits["all"][0].truth.labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("images", "labels", "names"),
    [
        ("images/{split}", "labels/{split}", "classes.txt"),
        ("{split}/images", "{split}/labels", "train/labels/classes.txt"),
        ("{split}", "{split}", "train/_darknet.labels"),
        ("{split}", "{split}/labels", "obj.names"),
    ],
)
def test_yolo_with_only_a_file_of_names(images, labels, names, tmp_path):
    (write_yolo(tmp_path, scenes()) / "data.yaml").unlink()
    move(tmp_path, "images/*/*", images + "/{name}")
    move(tmp_path, "labels/*/*", labels + "/{name}")
    with pytest.raises(InputError, match=r"add a classes\.txt"):
        load_dataset(tmp_path)
    write(tmp_path / names, NAMES)
    write_image(tmp_path / "runs/train/samples/val.0.jpg", 9, 9)
    assert_clean(tmp_path)


def test_lists_of_names_that_disagree_are_refused(tmp_path):
    (write_yolo(tmp_path, scenes()) / "data.yaml").unlink()
    write(tmp_path / "labels/train/classes.txt", NAMES)
    write(tmp_path / "labels/val/classes.txt", "dog\ncat\nélan")
    with pytest.raises(InputError, match="another order"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("prefix", ["data/obj/", "/content/darknet/data/obj/", "x64\\data\\obj\\"])
def test_darknet_data_and_lists(prefix, tmp_path):
    root = tmp_path / "darknet/data"
    (write_yolo(root, scenes()) / "data.yaml").unlink()
    move(root, "*/*/*", "obj/{name}")
    for split, file in (("train", "train.txt"), ("val", "test.txt")):
        write(root / file, "".join(f"{prefix}{stem}.jpg\n" for stem in scenes()[split]))
    write(root / "obj.names", NAMES)
    lists = "train = data/train.txt\nvalid = data/test.txt\n"
    write(root / "obj.data", f"classes = 3\n# a note\n{lists}names = data/obj.names\nbackup = x/")
    for path in (root / "obj.data", root, root.parent):
        assert_clean(path)


def test_one_split_of_a_yolo_dataset_finds_the_names(tmp_path):
    assert_clean(write_yolo(tmp_path, scenes()) / "images/val", {"all": scenes()["val"]})


def test_tfrecord_shards(tmp_path, caplog):
    write_tfrecord(tmp_path, scenes())
    move(tmp_path, "*.record", "data/pets_{split}.tfrecord-00000-of-00002")
    assert_holds(load_dataset(tmp_path), scenes())
    assert "shards that are not complete: 2" in caplog.text


@pytest.mark.parametrize("format", WRITERS)
def test_an_unpacked_archive_and_a_relative_path(format, tmp_path, monkeypatch):
    root = WRITERS[format](tmp_path / "download/set", scenes())
    assert_clean(root.parent)
    monkeypatch.chdir(root)
    assert_clean(".")


def test_a_link_back_up_the_tree_is_not_followed(tmp_path):
    (write_yolo(tmp_path, scenes()) / "images/val/again").symlink_to(tmp_path / "images")
    assert_clean(tmp_path)


def test_labels_held_twice_say_which_were_used(tmp_path, caplog):
    write_voc(write_coco(tmp_path, scenes()), scenes())
    assert load_dataset(tmp_path).format == "VOC"
    assert "these COCO labels are not used; the VOC labels are" in caplog.text
    assert load_dataset(tmp_path / "annotations/instances_val2017.json").format == "COCO"


def test_labels_that_darknet_made_from_voc_give_way_to_it(tmp_path, caplog):
    write(write_voc(tmp_path, scenes()) / "labels/train.0.txt", "0 .5 .5 .1 .1")
    write_coco(tmp_path / "export", scenes())
    assert_holds(load_dataset(tmp_path), scenes())
    assert "these YOLO labels are not used" in caplog.text
    assert "these COCO labels are not used" in caplog.text


def test_two_spellings_in_a_table_are_one_image(tmp_path):
    write_csv(tmp_path, scenes(), header=False)
    rewrite(tmp_path, "train_labels.csv", lambda text: text.replace("images/", ".\\images\\", 1))
    assert_clean(tmp_path)


def test_a_table_of_the_whole_set_gives_way_to_those_of_the_splits(tmp_path, caplog):
    shutil.copy(write_csv(tmp_path, scenes()) / "val_labels.csv", tmp_path / "pet_labels.csv")
    assert_holds(load_dataset(tmp_path), scenes())
    assert "pet_labels.csv: not used" in caplog.text


@pytest.mark.parametrize("format", WRITERS)
def test_a_separate_validation_set(format, tmp_path):
    content = scenes()
    train = write_coco(tmp_path / "a", {"train": content["train"]})
    val = WRITERS[format](tmp_path / "b", {"test": content["val"]})
    assert_holds(dataset := load_dataset(train, val_data=val), content)
    assert not dataset.divided


def test_a_validation_folder_of_yolo_labels_takes_the_training_names(tmp_path):
    (write_yolo(tmp_path / "b", {"x": scenes()["val"]}) / "data.yaml").unlink()
    dataset = load_dataset(write_voc(tmp_path / "a", scenes(1)), val_data=tmp_path / "b")
    assert_holds(dataset, {"train": scenes(1)["train"], "val": scenes()["val"]})
    assert "its own val split is not used" in dataset.problems[0].message


def test_label_studio_notes_are_not_coco(tmp_path):
    (write_yolo(tmp_path, scenes()) / "data.yaml").unlink()
    write(tmp_path / "classes.txt", NAMES)
    write(tmp_path / "notes.json", '{"categories": [{"id": 0, "name": "cat"}], "info": {}}')
    write(tmp_path / "tasks.json", '[{"id": 1, "annotations": []}]')
    assert_clean(tmp_path)


@pytest.mark.parametrize("key", ["validation", "Validation"])
def test_other_keys_for_the_validation_split(key, tmp_path):
    rewrite(write_yolo(tmp_path, scenes()), "*.yaml", lambda text: text.replace("val:", f"{key}:"))
    assert_clean(tmp_path)


def test_the_labels_of_test_jpg_are_not_a_list(tmp_path):
    content = {
        "all": dict(zip(("a", "b", "test", "train"), scenes()["train"].values(), strict=True))
    }
    (write_yolo(tmp_path, content) / "data.yaml").unlink()
    move(tmp_path, "*/*/*", "{name}")
    write(tmp_path / "classes.txt", NAMES)
    assert_clean(tmp_path, content)


def test_a_roboflow_export_without_valid_takes_no_other_set(tmp_path):
    content = {"train": scenes()["train"]}
    move(root := write_yolo(tmp_path / "set", content), "images/*/*", "train/images/{name}")
    move(root, "labels/*/*", "train/labels/{name}")
    splits = "train: ../train/images\nval: ../valid/images\n"
    write(root / "data.yaml", f"{splits}names: {CLASS_NAMES}\nroboflow:\n  version: 1")
    write_image(tmp_path / "valid/images/other.jpg", 9, 9)
    assert list(load_dataset(root).stated) == ["train"]
    assert_clean(root / "train/images", {"all": content["train"]})


def test_one_folder_of_images_from_another_computer(tmp_path):
    content = {"train": scenes()["train"]}
    move(write_yolo(tmp_path, content), "images/*/*", "images/{name}")
    move(tmp_path, "labels/*/*", "labels/{name}")
    write(tmp_path / "data.yaml", f"train: /content/set/images\nnames: {CLASS_NAMES}")
    assert len(load_dataset(tmp_path).stated["train"]) == 4


def test_files_split_from_a_cvat_export_are_used(tmp_path, caplog):
    move(write_coco(tmp_path, scenes()), "*/*.jpg", "images/default/{name}")
    move(tmp_path, "*/*.json", "annotations/{split}.json")
    shutil.copy(tmp_path / "annotations/val.json", tmp_path / "annotations/instances_default.json")
    assert_holds(load_dataset(tmp_path), scenes())
    assert "instances_default.json: not used" in caplog.text


def test_files_of_one_name_go_by_their_folders(tmp_path):
    move(write_tfrecord(tmp_path, scenes()), "*.record", "{split}/test-tubes.tfrecord")
    assert_clean(tmp_path)


@pytest.mark.parametrize("subset", ["default", "train"])
def test_a_voc_export_for_each_split(subset, tmp_path):
    for split, images in scenes().items():
        write_voc(tmp_path / split, {subset: images})
    assert_clean(tmp_path)


def test_voc_lists_of_stems_that_end_like_images(tmp_path):
    content = {s: {f"{stem}.png": i for stem, i in v.items()} for s, v in scenes().items()}
    assert_clean(write_voc(tmp_path, content), content)


def test_splits_that_are_not_read_are_named(tmp_path, caplog):
    move(write_voc(tmp_path / "a", scenes()), "ImageSets/Main/*", "{split}_list.txt")
    load_dataset(tmp_path / "a")
    assert "val_list.txt: not used" in caplog.text
    rewrite(write_csv(tmp_path / "b", scenes()), "*.csv", lambda t: t.replace("ymax", "ymax,split"))
    load_dataset(tmp_path / "b")
    assert "the column split is not used" in caplog.text


def test_a_table_saved_as_one_column_is_refused(tmp_path):
    rewrite(write_csv(tmp_path, scenes()), "*.csv", lambda text: re.sub("(.+)", r'"\1"', text))
    with pytest.raises(InputError, match="line 1: the row is one quoted cell"):
        load_dataset(tmp_path)


def test_an_empty_record_file_and_another_sets_label_map_are_named(tmp_path, caplog):
    rewrite(write_tfrecord(tmp_path, scenes()), "*.pbtxt", lambda text: text.replace("cat", "bus"))
    write(tmp_path / "val.record", "")
    assert "'cat' is not in the label map; taken as 'bus'" in str(
        load_dataset(tmp_path).problems[0]
    )
    assert "val.record: not used; the file is empty" in caplog.text


def test_text_in_place_of_a_records_numbers(tmp_path):
    import tensorflow as tf

    def load(corner):
        features = {f"object/bbox/{key}": [0.5] for key in ("xmin", "ymin", "xmax", "ymax")}
        features |= {"object/bbox/xmin": [corner], "object/bbox/ymin": [0.1]}
        features |= {"object/class/text": [b"cat"], "height": [b"9"], "width": [b"9"]}
        with tf.io.TFRecordWriter(str(tmp_path / "a.record")) as writer:
            writer.write(example(features | {"encoded": [(tmp_path / "a.jpg").read_bytes()]}))
        return load_dataset(tmp_path)

    write_image(tmp_path / "a.jpg", 9, 9)
    assert load(0.1).splits["all"][0].size == (9, 9)
    with pytest.raises(InputError, match="line 1: not valid detection example"):
        load(b"left")
