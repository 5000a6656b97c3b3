"""Several datasets at once, and choosing classes."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import kdet
from kdet import InputError, load_dataset
from kdet.pipelines.training.settings import TrainConfig
from tests.helpers.commands import refusal, run
from tests.helpers.datasets import (
    boxes_of,
    coco_document,
    scenes,
    stems_of,
    write,
    write_coco,
    write_files,
    write_voc,
)


def table(root, names, file="labels.csv", count=5):
    """A CSV dataset, whose images take the classes in turn."""
    stems = [f"{root.name}{n}" for n in range(count)]
    rows = (f"{stem}.jpg,1,1,9,9,{names[n % len(names)]}\n" for n, stem in enumerate(stems))
    return write_files(root, {file: "".join(rows)}, [f"{stem}.jpg" for stem in stems])


def test_each_set_keeps_its_split_and_classes_pair_by_name(tmp_path):
    a, b = write_voc(tmp_path / "a", scenes()), table(tmp_path / "b", ["fox", "dog"])
    joined, alone = load_dataset([a, b, tmp_path / "b/../a"]), [load_dataset(a), load_dataset(b)]
    assert (joined.class_names, joined.format) == (["cat", "dog", "élan", "fox"], "VOC+CSV")
    for split in ("train", "val"):
        assert stems_of(joined, split) == [s for part in alone for s in stems_of(part, split)]
        assert boxes_of(joined, split) == [row for part in alone for row in boxes_of(part, split)]
    assert boxes_of(load_dataset(alone)) == boxes_of(joined)


@pytest.mark.parametrize(
    ("files", "sizes", "divided"),
    [
        (("labels", "labels"), {"train": 8, "all": 10, "val": 2}, "all"),
        (("train", "labels"), {"train": 8, "all": 10, "val": 2}, "all"),
        (("val", "val"), {"train": 8, "all": 10, "val": 2}, "val"),
        (("train", "val"), {"train": 5, "val": 5}, None),
        (("labels", "test"), {"train": 4, "val": 1, "test": 5}, None),
    ],
)
def test_lone_sets(files, sizes, divided, tmp_path):
    paths = [table(tmp_path / n, ["a"], f"{file}.csv") for n, file in zip("ab", files, strict=True)]
    dataset = load_dataset(paths)
    assert {name: len(records) for name, records in dataset.splits.items()} == sizes
    assert dataset.divided == divided


def test_a_copy_of_one_sets_val_image_is_not_trained_on(tmp_path):
    a = write_voc(tmp_path / "a", scenes())
    b = write_coco(tmp_path / "b", {"train": scenes()["val"], "val": scenes(1)["val"]})
    assert not any(r.path.stem.startswith("val") for r in load_dataset([a, b]).split("train"))


def test_the_folders_or_archives_of_splits_are_those_splits(tmp_path):
    train, val, test = (table(tmp_path / name, ["a"]) for name in ("train", "valid", "test"))
    zipped = shutil.make_archive(tmp_path / "pets_val", "zip", val)
    for paths in ([train, val, test], [test / "labels.csv", zipped, train]):
        dataset = load_dataset(paths)
        folders = [{stem[:-1] for stem in stems_of(dataset, s)} for s in ("train", "val", "test")]
        assert folders == [{"train"}, {"valid"}, {"test"}]
    assert load_dataset([train, table(tmp_path / "test_tubes", ["a"])]).divided == "all"
    assert load_dataset([val, test]).divided == "all"


def photos(root, name, seed=0, size=256):
    """A CSV dataset of 20 photos. `name` is a pattern for their file names."""
    rng, names = np.random.default_rng(seed), [name.format(n) for n in range(20)]
    write(root / "labels.csv", "".join(f"{name},1,1,9,9,a\n" for name in names))
    for name in names:
        pixels = rng.integers(0, 256, (16, 16), "uint8")
        Image.fromarray(pixels).resize((size, size)).save(root / name)
    return root


@pytest.mark.parametrize(
    ("first", "second", "size"),
    [
        ("cat {}.jpg", "copy {}.jpg", 256),
        ("cat {}.jpg", "cat-{}_jpg.rf.0a1b.jpg", 384),
    ],
)
def test_sets_with_the_same_photos_do_not_train_on_val(first, second, size, tmp_path):
    def numbers(records):
        return {re.search(r"\d+", record.path.name)[0] for record in records}

    paths = [photos(tmp_path / "a", first), photos(tmp_path / "b", second, size=size)]
    dataset = load_dataset(paths)
    assert numbers(dataset.splits["train"]) & numbers(dataset.splits["val"])
    assert not numbers(dataset.split("train")) & numbers(dataset.split("val"))
    assert any("left out of training" in problem.message for problem in dataset.problems)
    assert any("count twice" in problem.kind for problem in dataset.problems) == (size == 256)
    written = load_dataset(kdet.convert_dataset(dataset, tmp_path / "c", "yolo"))
    assert numbers(written.stated["train"]) == numbers(dataset.split("train"))


def test_unrelated_photos_are_not_roboflows_originals_by_name_alone(tmp_path):
    a, b = photos(tmp_path / "a", "{}.jpg"), photos(tmp_path / "b", "{}_jpg.rf.0a1b.jpg", seed=1)
    dataset = load_dataset([a, b])
    assert (len(dataset.split("train")), dataset.problems) == (32, [])


def test_yolo_labels_that_borrow_class_names_say_so(tmp_path, caplog):
    nameless = write_files(tmp_path / "b", {"a.txt": "1 .5 .5 .2 .2"})
    load_dataset([table(tmp_path / "a", ["cat", "dog"]), nameless])
    assert "takes the other data's: 0 is 'cat', 1 is 'dog'" in caplog.text


def test_commands_take_several(tmp_path):
    a, b = table(tmp_path / "a", ["cat"]), table(tmp_path / "b", ["dog"])
    report = json.loads(run("check", "--data", a, "--data", b, "--json"))
    assert report == json.loads(run("check", a, b, "--json")) == kdet.check_dataset([a, b])
    assert report["splits"]["train"]["per_class"] == {"cat": 4, "dog": 4}
    run("convert", a, b, "--classes", "*=pet", "--to", "voc", "--out", tmp_path / "c")
    assert boxes_of(load_dataset(tmp_path / "c")) == [("pet", 1, 1, 9, 9)] * 10
    assert "lies in the dataset" in refusal("convert", a, b, "--to", "voc", "--out", b / "c")
    assert "Give a dataset" in refusal("check")


def test_results_for_sets_whose_ids_clash(tmp_path):
    results, options = [], []
    for n, name in enumerate(("cat", "dog")):
        document = coco_document({"bbox": [n, 1, 9, 9]}, names=[name])
        options += ["--data", write_files(tmp_path / name, {"val.json": document})]
        results.append(
            {"image_id": f"{n + 1}/1", "category_id": n, "bbox": [n, 1, 9, 9], "score": 1}
        )
    write(file := tmp_path / "results.json", json.dumps(results))
    for classes, expected in (("*", ["cat", "dog"]), ("dog", ["dog"]), ("*=pet", ["pet"])):
        command = ("eval", "--detections", file, *options, "--classes", classes, "--json")
        figures = json.loads(run(*command))
        assert (figures["AP"], list(figures["per_class"])) == (pytest.approx(1), expected)


def test_results_may_give_a_file_name_as_a_number(tmp_path):
    write_files(tmp_path, {"val.csv": "000000000010.jpg,1,1,9,9,a"}, ["000000000010.jpg"])
    item = {"image_id": 10, "category_id": 0, "bbox": [1, 1, 8, 8], "score": 1}
    write(file := tmp_path / "results.json", json.dumps([item]))
    assert kdet.evaluate_results(file, tmp_path)["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("classes", "names", "labels"),
    [
        ("dog, car", ["dog", "car"], ["car", "dog"]),
        (["car=vehicle", "bus=vehicle", "*"], ["vehicle", "dog"], ["vehicle", "vehicle", "dog"]),
        ({"car": "bus", "bus": "car"}, ["bus", "car"], ["bus", "car"]),
    ],
)
def test_classes_are_kept_renamed_and_merged(classes, names, labels, tmp_path, caplog):
    dataset = load_dataset(table(tmp_path, ["car", "bus", "dog"], count=3), classes=classes)
    assert dataset.class_names == names
    assert [row[0] for row in boxes_of(dataset, "all")] == labels
    assert stems_of(dataset, "val") == stems_of(load_dataset(tmp_path), "val")
    assert ("Leaving out the classes" in caplog.text) == (len(labels) < 3)


@pytest.mark.parametrize(
    ("classes", "message"),
    [("cow", "has no 'cow'; its classes are 'car'"), ("car=a,car=b", "both"), ("car=", "expected")],
)
def test_mistakes_in_classes(classes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_dataset(table(tmp_path, ["car"]), classes=classes)


def test_a_config_file_keeps_several_sets_and_the_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b = table(tmp_path / "a", ["cat"]), table(tmp_path / "b", ["dog"])
    write(file := tmp_path / "run.yaml", "model: ssd300\ndata: [a, b]\nclasses: [dog=pet, cat]")
    TrainConfig.load(file, {}).save(file)
    saved = TrainConfig.load(file, {})
    assert (saved.data, saved.classes) == ([str(a), str(b)], {"dog": "pet", "cat": "cat"})
    assert saved.resumed(None, {"data": (a, b), "classes": "dog=pet,cat"}, "run") == saved
    with pytest.raises(InputError, match="cannot resume with classes"):
        saved.resumed(None, {"classes": "cat"}, "run")
