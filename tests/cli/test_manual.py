"""The commands and Python blocks of the README and the first page, on generated data.

They run as they are written, except that training is short and has a tiny backbone, and that
nothing is installed.
"""

import configparser
import json
import re
import shlex
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import kdet
from kdet.factory import COCO_CACHE
from kdet.storage.cache import cache_folder
from kdet.weights.coco_checkpoints import CATEGORIES
from tests.helpers.commands import run
from tests.helpers.datasets import write
from tests.helpers.support import ROOT, iou, python, tiny_backbone

pytestmark = pytest.mark.slow

SHORT_RUN = ("--image-size", 64, "--epochs", 60)
COLOURS = {"raccoon": "red", "fish": "lime", "shark": "blue"}
# `None` makes an import fail, as on a machine that lacks the package.
WITHOUT_TENSORFLOW = "import sys; sys.modules.update(tensorflow=None, keras=None, kdet=None)\n"


@pytest.fixture(autouse=True)
def readers_machine(tmp_path, monkeypatch):
    """An empty folder and cache, and a tiny backbone in place of each pretrained one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KDET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("kdet.weights.pretrained.build_backbone", lambda *_: tiny_backbone())
    keras.utils.set_random_seed(0)


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, flags=re.M | re.S)


def run_commands(page):
    """Run the page's shell blocks in this interpreter. Return what each kdet command printed."""
    printed = []
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        match shlex.split(line, comments=True):
            case ["kdet", "train", *arguments]:
                printed.append(run("train", *arguments, *SHORT_RUN))
            case ["kdet", *arguments]:
                printed.append(run(*arguments))
            case ["cp", source, target]:
                shutil.copy(source, target)
            case ["pip", "install", *_]:
                assert extras_in(line) <= declared_extras()
            case ["make", target]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            case [interpreter, "-m", "venv", _]:
                assert interpreter == "python" + (ROOT / ".python-version").read_text().strip()
            case [] | ["source", _]:
                pass
            case _:
                pytest.fail(f"{page}: this test does not know how to run {line!r}")
    return printed


def extras_in(line):
    return {name for names in re.findall(r"\[(.+?)\]", line) for name in names.split(",")}


def declared_extras():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return set(setup["options.extras_require"])


def write_dataset(folder, names, val="images/val"):
    """A YOLO dataset with one coloured block on each picture. Return the boxes of `val`."""
    rng, truth = np.random.default_rng(len(names)), {}
    write(Path(folder, "data.yaml"), f"train: images/train\nval: {val}\nnames: {names}\n")
    for images, stem, count in (("images/train", "train", 16), (val, "val", 4)):
        Path(folder, images).mkdir(parents=True)
        for n in range(count):
            label, size = n % len(names), rng.integers((140, 110), (160, 130))
            corner, sides = rng.integers(0, 40, 2), rng.integers(50, 70, 2)
            box = [*corner.tolist(), *(corner + sides).tolist()]
            picture = Image.new("RGB", size.tolist())
            picture.paste(COLOURS[names[label]], box)
            picture.save(path := Path(folder, images, f"{stem}{n:03}.jpg"))
            row = [label, *(corner + sides / 2) / size, *sides / size]
            labels = Path(folder, images.replace("images", "labels"))
            write(labels / f"{path.stem}.txt", " ".join(map(str, row)))
            if images == val:
                truth[str(path)] = names[label], np.array(box)
    return truth


def assert_finds(detections, name, box):
    assert detections[0]["label"] == name
    assert iou(np.array(detections[0]["box"]), box) > 0.5


def assert_found_in(folder, truth):
    """What `kdet predict --out` left there."""
    lines = map(json.loads, Path(folder, "detections.jsonl").read_text().splitlines())
    found = {Path(line["image"]).name: line["detections"] for line in lines}
    assert len(found) == len(list(Path(folder).glob("*.jpg"))) == len(truth)
    for path, (name, box) in truth.items():
        assert_finds(found[Path(path).name], name, box)


def test_the_first_page():
    page = "docs/first-model.md"
    raccoons = write_dataset("raccoon", ["raccoon"])
    animals = write_dataset("aquarium", ["fish", "shark"], val="valid/images")
    checked, trained, _, exported, predicted = run_commands(page)

    assert "3 classes" in checked and "No problems found" in checked
    assert all(name in trained for name in COLOURS)
    assert json.loads(Path("wildlife/metrics.json").read_text())["AP50"] > 0.9
    report = Path("wildlife/report.html").read_text(encoding="utf-8")
    for section in re.findall(r"\*\*(.+?)\*\*", (ROOT / page).read_text(encoding="utf-8")):
        assert f"<h2>{section}</h2>" in report
    assert_found_in("found", animals)
    assert "onnx, int8" in exported and exported.endswith("export/1\n")

    name, box = raccoons["raccoon/images/val/val001.jpg"]
    assert_finds(json.loads(predicted)["detections"], name, box)
    [program] = blocks(page, "python")
    label, _, corners = python("-c", WITHOUT_TENSORFLOW + program).splitlines()[0].split(" ", 2)
    assert_finds([{"label": label, "box": json.loads(corners)}], name, box)


def test_the_readme(capsys):
    truth = write_dataset("path/to/dataset", ["fish", "shark"])
    shutil.copytree("path/to/dataset/images/val", "photos")
    shutil.copy(next(iter(truth)), "photo.jpg")
    # With a detector in the cache, `coco` downloads nothing.
    coco = kdet.build("retinanet", [*filter(None, CATEGORIES)], "nano", image_size=64)
    cache_folder(COCO_CACHE).mkdir(parents=True)
    coco.save(cache_folder(COCO_CACHE) / "retinanet.keras")

    untrained, _, _, exported = run_commands("README.md")
    assert untrained.startswith("photo.jpg: ")
    assert_found_in("found", truth)
    assert exported == "export/1\n"
    assert kdet.open_model("export/1/model.onnx").class_names == ["fish", "shark"]

    [program] = blocks("README.md", "python")
    exec(program, variables := {})
    history = variables["model"].history.history
    assert history["loss"][-1] < history["loss"][0]
    assert history["val_AP50"]
    assert "'image': 'photo.jpg'" in capsys.readouterr().out
