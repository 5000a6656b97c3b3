"""Dividing a dataset, keeping training images out of evaluation, and pairing classes."""

import pytest

from kdet import InputError, load_dataset
from kdet.pipelines.datasets.dataset import image_key
from tests.helpers.datasets import scenes, write_coco, write_yolo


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
