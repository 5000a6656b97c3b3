"""Archives, links, folders that only look like splits, and images that lie elsewhere."""

import io
import shutil
import tarfile
import zipfile

import pytest

from kdet import InputError, load_dataset
from kdet.storage import archives
from kdet.storage.paths import visible_files
from tests.helpers.commands import refusal, run
from tests.helpers.datasets import (
    WRITERS,
    assert_holds,
    coco_document,
    move,
    scenes,
    stems_of,
    write,
    write_coco,
    write_files,
    write_voc,
    write_yolo,
)
from tests.helpers.tool_exports import EXPORTS

WITH_IMAGE_FILES = {name: w for name, w in (WRITERS | EXPORTS).items() if name != "TFRecord"}
BOX = {"bbox": [10, 20, 40, 40]}


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_unpacked_into_the_cache_once(kind, tmp_path):
    root = write_voc(tmp_path / "content/pets", scenes())
    write(root.parent / "README.txt", "Pets")
    file = shutil.make_archive(tmp_path / "download/pets", kind, root.parent)
    assert_holds(dataset := load_dataset(file), scenes())
    assert len(list((tmp_path / "download").iterdir())) == 1
    written = (image := dataset.splits["val"][0].path).stat().st_ctime_ns
    assert load_dataset(file).splits["val"][0].path == image
    assert image.stat().st_ctime_ns == written
    with open(file, "r+b") as opened:
        opened.truncate(3000)
    with pytest.raises(InputError, match="damaged or incomplete"):
        load_dataset(file)


def test_nothing_is_unpacked_outside_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KDET_CACHE", str(tmp_path / "cache"))
    (outside := tmp_path / "outside").mkdir()
    for name in ("../../../../../outside/x", "..\\x", "C:/x"):
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.writestr(name, "x")
        with pytest.raises(InputError, match="outside its folder"):
            load_dataset(tmp_path / "a.zip")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        for member in (link, tarfile.TarInfo("link/x"), tarfile.TarInfo(f"{outside}/y")):
            archive.addfile(member, io.BytesIO())
    assert (archives.unpacked(tmp_path / "a.tar") / "link/x").is_file()
    assert not list(outside.iterdir())


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_MEMBERS", "1 files"), ("LEAST_ALLOWANCE", "MB")]
)
def test_an_archive_past_a_limit_leaves_nothing(limit, message, tmp_path, monkeypatch):
    monkeypatch.setenv("KDET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(archives, limit, 1)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", "a")
        archive.writestr("b", bytes(1 << 20))
    with pytest.raises(InputError, match=f"more than the limit of .*{message}"):
        load_dataset(tmp_path / "a.zip")
    assert not visible_files(tmp_path / "cache", {""})


def test_folders_that_link_to_each_other_are_read_once(tmp_path):
    root = write_yolo(tmp_path, content := scenes() | {"test": {"c": scenes()["val"]["val.0"]}})
    for split in content:
        for other in content.keys() - {split}:
            (root / f"images/{split}/to_{other}").symlink_to(root / f"images/{other}")
    assert len(visible_files(root, {".jpg"})) == 9
    assert_holds(load_dataset(root), content)


@pytest.mark.parametrize("format", ["VOC", "YOLO", "LabelMe"])
@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        (["beaker", "test_tube"], ["all"]),
        (["train/beaker", "train/test_tube", "val/test_tube"], ["train", "val"]),
        (["pets", "pets_test"], ["all", "test"]),
        (["train_day", "val_night", "test_night"], ["train", "val", "test"]),
    ],
)
def test_a_class_folder_is_not_a_split(format, folders, splits, tmp_path):
    for n, folder in enumerate(folders):
        made = WITH_IMAGE_FILES[format](
            tmp_path / str(n), {"x": {"a": (50 + n, 50, [(0, [1, 1, 9, 9])])}}
        )
        move(made, "**/a.*", f"../set/{folder}/{{name}}")
    write(tmp_path / "set/classes.txt", "cat")
    dataset = load_dataset(tmp_path / "set")
    assert list(dataset.stated) == splits
    assert sum(map(len, dataset.stated.values())) == len(folders)


def test_folders_named_as_their_classes_are_not_splits(tmp_path):
    names = ["bus", "train", "test tube"]
    files = {f"{name}/a.txt": f"{n} .5 .5 .2 .2" for n, name in enumerate(names)}
    write_files(tmp_path, files | {"classes.txt": "\n".join(names)}, [f"{n}/a.jpg" for n in names])
    assert {name: len(split) for name, split in load_dataset(tmp_path).stated.items()} == {"all": 3}


@pytest.mark.parametrize("format", WITH_IMAGE_FILES)
def test_images_in_a_folder_that_is_given(format, tmp_path):
    root = WITH_IMAGE_FILES[format](tmp_path / "work/set", scenes())
    move(root, "**/*.jpg", "../../disk/photos/{split}/{name}")
    assert_holds(load_dataset(root, images=tmp_path / "disk/photos"), scenes())
    with pytest.raises(InputError, match="--images"):
        load_dataset(root)


def test_given_images_win_over_those_nearby(tmp_path):
    write_files(tmp_path, {"set/labels.json": coco_document(BOX)}, ["set/a.jpg", "other/a.png"])
    dataset = load_dataset(tmp_path / "set", images=tmp_path / "other")
    assert dataset.splits["all"][0].path == tmp_path / "other/a.png"
    assert "no such folder" in refusal("check", tmp_path / "set", "--images", tmp_path / "gone")
    out = tmp_path / "out"
    run("convert", tmp_path / "set", "--images", tmp_path / "other", "--to", "coco", "--out", out)
    assert (out / "images/a.png").exists()


def test_yolo_labels_exported_without_images(tmp_path):
    files = {"obj.data": "classes = 1\ntrain = data/train.txt\nnames = data/obj.names"}
    files |= {"obj.names": "cat", "train.txt": "data/obj_train_data/a.jpg"}
    write_files(tmp_path / "cvat", files | {"obj_train_data/a.txt": "0 .5 .5 .2 .2"}, [])
    write_files(
        tmp_path / "studio", {"classes.txt": "cat", "labels/0a1b2c3d-a.txt": "0 .5 .5 .2 .2"}, []
    )
    write_files(tmp_path / "mine", {})
    files = {"data.yaml": "names: [cat]\ntrain: train.txt", "train.txt": "data/images/train/a.jpg"}
    write_files(tmp_path / "listed", files | {"labels/train/a.txt": "0 .5 .5 .2 .2"}, [])
    for name in ("cvat", "studio", "listed"):
        (record,) = load_dataset(tmp_path / name, images=tmp_path / "mine").splits["all"]
        assert record.path == tmp_path / "mine/a.jpg"
        assert record.truth.boxes.tolist() == [[40, 32, 60, 48]]


def test_images_are_found_where_that_is_unambiguous(tmp_path, caplog):
    write_files(tmp_path, {"gts/coco/labels.json": coco_document(BOX)}, ["images/may/a.jpg"])
    assert stems_of(load_dataset(tmp_path / "gts/coco"), "all") == ["a"]
    assert f"{tmp_path}/images/may: 1 missing images are taken from here" in caplog.text
    write_files(tmp_path, {}, ["images/june/a.jpg"])
    with pytest.raises(InputError, match=r"june/a\.jpg or .*may/a\.jpg; give .* --images"):
        load_dataset(tmp_path / "gts/coco")


def test_yolo_images_in_a_folder_of_another_name(tmp_path):
    write_files(tmp_path, {"classes.txt": "cat", "labels/a.txt": "0 .5 .5 .2 .2"}, ["raw/a.png"])
    assert load_dataset(tmp_path).splits["all"][0].path == tmp_path / "raw/a.png"


def test_images_in_batches_are_found_but_drawn_copies_are_not(tmp_path):
    root = write_coco(tmp_path, content := {"train": scenes()["train"]})
    shutil.copytree(root / "train2017", root / "drawn")
    move(root, "train2017/train.3.jpg", "later/batch/{name}")
    assert_holds(dataset := load_dataset(root), {"all": content["train"]})
    assert dataset.splits["all"][3].path.parent.name == "batch"
    shutil.rmtree(root / "later")
    assert len(load_dataset(root).left_out["train"]) == 1


def test_an_unknown_folder_says_what_it_holds(tmp_path):
    files = {f"{name}/labels.json": coco_document(BOX) for name in ("beaker", "test_tube")}
    write_files(tmp_path, files | {"notes.pdf": "", "more.zip": ""}, ["beaker/a.jpg"])
    message = refusal("check", tmp_path)
    for part in ("2 .json files", "1 image,", "test_tube (COCO)", "more.zip", "LabelMe JSON"):
        assert part in message
