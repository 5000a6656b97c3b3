"""Dividing a dataset, keeping training images out of evaluation, and pairing classes."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kdet import InputError, check_dataset, load_dataset
from kdet.pipelines.datasets.dataset import image_key
from kdet.pipelines.datasets.dividing import divide, divide_by_name
from tests.helpers.datasets import (
    example,
    scenes,
    write,
    write_blocks,
    write_coco,
    write_image,
    write_yolo,
)

BOX = [(0, [1, 1, 9, 9])]


def distinct(stems, least_height=50):
    """Content for the writers, in which no two pictures are alike."""
    return {stem: (least_height + n, 50, BOX) for n, stem in enumerate(stems)}


def first_release_val(records):
    """The rule that stored runs were divided by."""
    first, keys = {}, []
    for record in records:
        name = record.path.name.split(".rf.")[0].encode()
        key = hashlib.blake2b(name, digest_size=6).hexdigest()
        keys.append(first.setdefault(record.path.read_bytes(), key))
    held_out = sorted(set(keys))[: max(round(len(set(keys)) / 5), 1)]
    return [record.path for record, key in zip(records, keys, strict=True) if key in held_out]


def paths(records):
    return [record.path for record in records]


def film(root, lengths, name="clip{clip}_{frame}", pan=1):
    """A dataset of noisy clips, in which the camera pans and a bright object moves."""
    rng = np.random.default_rng(0)
    write(root / "classes.txt", "thing\n")
    clip_of = {}
    for clip, length in enumerate(lengths):
        ground = Image.fromarray(rng.integers(0, 200, (12, 24, 3), "uint8")).resize((192, 96))
        for frame in range(length):
            picture = ground.crop((pan * frame, 0, pan * frame + 96, 96))
            left, top = rng.integers(0, 70, 2).tolist()
            picture.paste("white", (left, top, left + 24, top + 24))
            stem = name.format(clip=clip, frame=frame, random=rng.integers(10**9))
            write(root / f"{stem}.txt", "0 0.5 0.5 0.2 0.2\n")
            noisy = np.asarray(picture) + rng.integers(-5, 6, (96, 96, 3))
            Image.fromarray(noisy.clip(0, 255).astype("uint8")).save(root / f"{stem}.jpg")
            clip_of[root / f"{stem}.jpg"] = clip
    return load_dataset(root), clip_of


def test_a_seeded_split_is_complete_and_survives_a_move(tmp_path):
    root = write_coco(tmp_path / "here", {"val": scenes(count=20)["train"]})
    before = load_dataset(root).splits
    after = load_dataset(root.rename(tmp_path / "there")).splits
    train, val = ([record.path.name for record in before[split]] for split in ("train", "val"))
    assert (len(train), len(val), len({*train, *val})) == (16, 4, 20)
    assert [record.path.name for record in after["val"]] == val


def test_a_split_is_the_same_images_for_every_model(tmp_path):
    dataset = load_dataset(write_coco(tmp_path, {"val": scenes(count=20)["train"]}))
    for seen in ([], dataset.splits["train"][:3], dataset.splits["train"], dataset.splits["all"]):
        trained_on = " ".join(map(image_key, seen))
        for split, count in (("train", 16), ("val", 4), ("all", 20)):
            records = dataset.evaluation_split(split, trained_on)
            assert (paths(records), len(records)) == (paths(dataset.splits[split]), count)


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
    assert len(unsplit.evaluation_split("all", trained_on)) == 4
    assert "1 of these images are named like" in caplog.text


@pytest.mark.parametrize("views", [["rgb"], ["left", "right"]])
def test_scenes_with_the_same_file_names_are_divided_by_scene(views, tmp_path):
    stems = [f"scene{n}/{view}" for n in range(20) for view in views]
    dataset = load_dataset(root := write_yolo(tmp_path / "here", {"train": distinct(stems)}))
    train, val = ([r.path.parent.name for r in dataset.split(name)] for name in ("train", "val"))
    assert (len(set(train)), len(set(val)), len(val)) == (16, 4, 4 * len(views))
    assert sorted(record.image_id for record in dataset.split("all")) == sorted(stems)
    assert paths(dataset.with_name_split().split("val")) == first_release_val(dataset.split("all"))
    moved = load_dataset(root.rename(tmp_path / "there"))
    assert [record.path.parent.name for record in moved.split("val")] == val


def test_a_few_folders_of_the_same_names(tmp_path):
    stems = [f"scene{n}/view{k}" for n in range(3) for k in range(5)]
    val = load_dataset(write_yolo(tmp_path / "a", {"train": distinct(stems)})).split("val")
    assert len(val) == 3
    assert len({record.path.name for record in val}) > 1
    stems = [f"{side}/{n}" for side in ("left", "right") for n in range(20)]
    pairs = load_dataset(write_yolo(tmp_path / "b", {"train": distinct(stems)}))
    assert paths(pairs.split("val")) == first_release_val(pairs.split("all"))


def test_a_folder_for_each_class_keeps_every_class_in_training(tmp_path):
    images = {
        f"class{label}/{n}": (50 + 3 * label + n, 50, [(label, BOX[0][1])])
        for label in range(3)
        for n in range(3)
    }
    dataset = load_dataset(write_yolo(tmp_path, {"train": images}))
    assert paths(dataset.split("val")) == first_release_val(dataset.split("all"))
    assert {record.truth.labels[0] for record in dataset.split("train")} == {0, 1, 2}


def test_records_of_one_name_are_divided_alike_on_every_machine(tmp_path):
    import tensorflow as tf

    box = {f"object/bbox/{k}": [0.5 * ("max" in k)] for k in ("xmin", "ymin", "xmax", "ymax")}
    (tmp_path / "a").mkdir()
    with tf.io.TFRecordWriter(str(tmp_path / "a/set.record")) as writer:
        for n in range(20):
            write_image(image := tmp_path / "rgb.jpg", 50 + n, 50)
            named = {"filename": [b"rgb.jpg"], "object/class/text": [b"cat"]}
            writer.write(example({"encoded": [image.read_bytes()], **named, **box}))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    here, there = ([r.size for r in load_dataset(tmp_path / n).split("val")] for n in "ab")
    assert (here, len(here)) == (there, 4)


@pytest.mark.parametrize("name", ["clip{clip}_{frame}", "clip{clip}/{frame}", "{random}"])
def test_the_frames_of_a_clip_stay_on_one_side(name, tmp_path):
    dataset, clip_of = film(tmp_path, [20] * 10, name)
    train, val = ({clip_of[r.path] for r in dataset.split(side)} for side in ("train", "val"))
    assert (len(train), len(val), len(dataset.split("val"))) == (8, 2, 40)
    assert paths(dataset.with_name_split().split("val")) == first_release_val(dataset.split("all"))


@pytest.mark.parametrize("lengths", [[10, 10], [21, 9], [12, *[1] * 200], [2] * 10, [2], [30, 1]])
def test_neither_side_is_empty_and_only_a_lone_clip_is_cut(lengths, tmp_path):
    dataset, clip_of = film(tmp_path, lengths)
    train, val = ({clip_of[r.path] for r in dataset.split(side)} for side in ("train", "val"))
    assert len(dataset.split("train")) >= len(dataset.split("val")) > 0
    assert train & val == ({0} if lengths in ([2], [30, 1]) else set())


def test_frames_that_no_other_folder_has_stay_with_their_clip(tmp_path):
    dataset, clip_of = film(tmp_path, [12, *[3] * 9], "clip{clip}/{frame}")
    train, val = ({clip_of[r.path] for r in dataset.split(side)} for side in ("train", "val"))
    assert val
    assert not train & val


@pytest.mark.parametrize("pan", [0, 1])
def test_a_single_clip_or_a_fixed_camera_gives_its_end(pan, tmp_path):
    dataset, _ = film(tmp_path, [30], "{frame}", pan)
    assert sorted(int(record.path.stem) for record in dataset.split("val")) == [*range(24, 30)]


def test_roboflow_files_of_a_single_name_are_still_divided(tmp_path):
    stems = [f"image_jpg.rf.{n}" for n in range(10)]
    dataset = load_dataset(write_yolo(tmp_path, {"train": distinct(stems)}))
    assert [len(dataset.split(name)) for name in ("train", "val")] == [8, 2]


@pytest.mark.parametrize("mottled", [False, True])
def test_plain_pictures_are_not_near_duplicates(mottled, tmp_path):
    dataset = load_dataset(write_blocks(tmp_path, {"train": 100}, 35, 55, mottled))
    assert paths(dataset.split("val")) == first_release_val(dataset.split("all"))


@pytest.mark.parametrize("name", ["bccd", "aquarium", "raccoon"])
def test_collections_of_photos_keep_their_split(name, real_data):
    stated = load_dataset(real_data / name).stated
    pool = [record for records in stated.values() for record in records]
    assert paths(divide(pool)[1]) == paths(divide_by_name(pool)[1]) == first_release_val(pool)


def test_val_has_at_most_5000_images(tmp_path):
    record = load_dataset(write_yolo(tmp_path, scenes())).split("val")[0]
    pool = [
        replace(record, path=Path(f"{n}.jpg"), digest=str(n), thumbnail="") for n in range(26000)
    ]
    val = divide(pool)[1]
    assert (paths(val), len(val)) == (paths(divide_by_name(pool)[1]), 5000)


def test_a_class_that_is_only_in_val_is_named(tmp_path, caplog):
    content = scenes()
    root = write_yolo(tmp_path, {"train": content["val"], "val": content["train"]})
    message = "the class 'cat' has no box in train, and 3 in val"
    assert [(p["message"], p["fatal"]) for p in check_dataset(root)["problems"]] == [
        (message, False)
    ]
    load_dataset(root)
    assert message in caplog.text


def test_roboflow_copies_of_a_val_photo_are_named_and_not_trained_on(tmp_path, caplog):
    train = distinct(f"p{n}_jpg.rf.{k}" for n in range(3) for k in "ab")
    root = write_yolo(
        tmp_path, {"train": train, "val": distinct(["p0_jpg.rf.c", "q_jpg.rf.a"], 70)}
    )
    problems = check_dataset(root)["problems"]
    assert [Path(problem["file"]).stem for problem in problems] == ["p0_jpg.rf.a", "p0_jpg.rf.b"]
    assert all("p0_jpg.rf.c.jpg" in problem["message"] for problem in problems)
    dataset = load_dataset(root)
    assert "p0_jpg.rf.a.jpg" in caplog.text
    assert [record.path.stem for record in dataset.split("train")] == list(train)[2:]
    assert [record.path.stem for record in dataset.with_name_split().split("train")] == list(train)


def test_roboflow_copies_stay_if_they_are_most_of_train(tmp_path):
    train = distinct(["image_jpg.rf.a", "image_jpg.rf.b", "other_jpg.rf.a"])
    root = write_yolo(tmp_path, {"train": train, "val": distinct(["image_jpg.rf.c"], 70)})
    dataset = load_dataset(root)
    assert (len(dataset.split("train")), len(dataset.problems)) == (3, 2)
    assert dataset.with_name_split() is dataset
