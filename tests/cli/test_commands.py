"""One short real training run, and everything that users do with it."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import yaml
from click.testing import CliRunner
from numpy.testing import assert_allclose
from PIL import Image

import kdet
from kdet.cli import main
from tests.helpers.commands import refusal, run
from tests.helpers.datasets import scenes, write, write_blocks, write_coco, write_yolo
from tests.helpers.runs import after_steps, start, weights, write_settings
from tests.helpers.support import ROOT, iou, python, require_imagenet

pytestmark = pytest.mark.xdist_group("commands")  # they share one training run

TINY = ["--model", "retinanet", "--preset", "small", "--weights", "none", "--image-size", "64"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_blocks(tmp_path_factory.mktemp("data"), {"train": 64, "val": 11})


@pytest.fixture(scope="module")
def training(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    command = [sys.executable, "-m", "kdet", "train", *TINY, "--data", data, "--out", folder]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TF_CPP", "XLA_"))}
    done = subprocess.run(
        [*command, "--epochs", "24"], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    return folder, done


@pytest.fixture
def folder(training):
    return training[0]


@pytest.mark.slow
def test_training_learns_and_fills_the_run_folder(folder):
    names = {"best.keras", "last.keras", "config.yaml", "history.csv", "metrics.json"}
    assert {path.name for path in folder.iterdir()} == names | {"logs", "samples", "report.html"}
    assert list(folder.glob("logs/validation/events.out.tfevents.*"))
    assert len(list(folder.glob("samples/*.jpg"))) == 8
    config = yaml.safe_load((folder / "config.yaml").read_text())
    assert (config["format_version"], config["epochs"], config["backbone"]) == (1, 24, "resnet18")
    metrics = json.loads((folder / "metrics.json").read_text())
    assert metrics["AP50"] > 0.9
    history = list(csv.DictReader((folder / "history.csv").read_text().splitlines()))
    assert len(history) == 24
    best = max(float(row["val_AP"]) for row in history if row["val_AP"] != "NA")
    assert metrics["AP"] == pytest.approx(best, abs=0.02)


@pytest.mark.slow
def test_progress_goes_to_standard_error_without_tensorflows_noise(training):
    folder, done = training
    lines = done.stderr.splitlines()
    epochs = [line for line in lines if line.startswith("epoch")]
    assert (len(epochs), len(lines)) == (24, 31), done.stderr
    assert all(word in epochs[0] for word in ("box_loss", "val_AP50", "data wait", "left"))
    assert sum("val_AP" in line for line in epochs) == 13
    logged = (folder / "logs/train.log").read_text().splitlines()
    assert logged[4:] == epochs and set(logged) < set(lines)
    assert logged[1].startswith("Training on the CPU (") and "so expect 0" in logged[3]
    assert done.stdout.split()[:4] == ["class", "AP", "AP50", "cat"]


@pytest.mark.slow
def test_eval_repeats_the_runs_figures(folder, data):
    metrics = json.loads(run("eval", folder / "best.keras", "--data", data, "--json"))
    assert metrics == json.loads((folder / "metrics.json").read_text())
    voc = json.loads(run("eval", folder, "--data", data, "--json", "--metric", "voc"))
    assert voc["AP"] == pytest.approx(metrics["AP50"], abs=0.02)


@pytest.mark.slow
def test_eval_repeats_the_runs_report(folder, data, tmp_path):
    run("eval", folder / "best.keras", "--data", data, "--report", tmp_path)
    trained, evaluated = (
        (place / "report.html").read_text("utf-8").partition("</h1>")[2]
        for place in (folder, tmp_path)
    )
    assert trained == evaluated
    assert "11 images" in trained and 'alt="Loss"' in trained and 'alt="Validation AP"' in trained
    assert f"{json.loads((folder / 'metrics.json').read_text())['AP']:.3f}" in trained


@pytest.mark.slow
def test_predict_gives_boxes_in_original_pixels(folder, data, tmp_path):
    printed = run("predict", folder, data / "images/val", "--json", "--out", tmp_path)
    assert printed == (tmp_path / "detections.jsonl").read_text()
    records = kdet.load_dataset(data).splits["val"]
    for line, record in zip(map(json.loads, printed.splitlines()), records, strict=True):
        best = line["detections"][0]
        assert line["image"] == str(record.path)
        assert best["label"] == ("cat", "dog")[record.truth.labels[0]]
        assert iou(np.array(best["box"]), record.truth.boxes[0]) > 0.5
        drawn, plain = Image.open(tmp_path / record.path.name), Image.open(record.path)
        assert np.abs(np.asarray(drawn, int) - np.asarray(plain)).max() > 100


@pytest.mark.slow
def test_predict_never_overwrites_its_input(folder, data, tmp_path):
    shutil.copy(original := data / "images/val/val00.jpg", tmp_path)
    run("predict", folder, tmp_path, "--out", tmp_path)
    assert (tmp_path / "val00.jpg").read_bytes() == original.read_bytes()
    assert (tmp_path / "val00-2.jpg").exists()


@pytest.mark.slow
def test_the_export_matches_predict_on_mixed_sizes(folder, data, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = Image.open(data / "images/val/val01.jpg").resize((900, 700))
    upright.rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=exif)
    paths = [data / "images/val/val00.jpg", tmp_path / "phone.jpg"]

    (tmp_path / "export/7").mkdir(parents=True)
    assert run("export", folder, "--out", tmp_path / "export").strip() == str(tmp_path / "export/8")
    assert sorted(path.name for path in (tmp_path / "export").iterdir()) == ["7", "8"]
    loaded = tf.saved_model.load(tmp_path / "export/8")
    serve = loaded.signatures["serving_default"]
    assert "CombinedNonMaxSuppression" in {op.type for op in serve.graph.get_operations()} | {
        node.op for f in serve.graph.as_graph_def().library.function for node in f.node_def
    }
    served = serve(image_bytes=tf.constant([path.read_bytes() for path in paths]))
    predictions = kdet.predict(folder, [*paths, np.asarray(upright)])
    for n, expected in enumerate(predictions[:2]):
        count = int(served["count"][n])
        assert count == len(expected.scores) > 0
        assert_allclose(served["boxes"][n, :count], expected.boxes, atol=0.01)
        assert_allclose(served["scores"][n, :count], expected.scores, atol=1e-4)
    assert iou(predictions[1].boxes[0], predictions[2].boxes[0]) > 0.9
    upright.save(tiff := tmp_path / "scan.tif")
    assert_allclose(kdet.predict(folder, tiff)[0].boxes, predictions[2].boxes, atol=0.01)
    assert (
        b"convert TIFF" in serve(image_bytes=tf.constant([tiff.read_bytes()]))["error"].numpy()[0]
    )
    stored = json.loads((folder / "metrics.json").read_text())["score"]
    assert kdet.load_model(folder).report_threshold == stored
    (long_list,) = kdet.predict(folder, paths[0], score=0.05)
    assert_allclose(predictions[0].scores, long_list.scores[long_list.scores > stored], atol=1e-5)


@pytest.mark.slow
def test_a_saved_config_starts_a_new_run_beside_the_old(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "runs/retinanet/notes.txt", "mine")
    unsplit = write_coco(tmp_path / "set", {"val": scenes(count=10)["train"]})
    run("train", "--config", folder / "config.yaml", "--epochs", "1", "--data", unsplit)
    assert [path.name for path in (tmp_path / "runs/retinanet").iterdir()] == ["notes.txt"]
    model = kdet.load_model(tmp_path / "runs/retinanet-2")
    assert model.image_size == (64, 64)
    assert len(kdet.load_dataset(unsplit).evaluation_split("val", model.trained_on)) == 2


@pytest.mark.slow
def test_early_stopping_keeps_the_best_weights_across_a_resume(tmp_path, monkeypatch):
    scores, validated, steps = [0.0, 0.0, 0.0, 0.5, 0.4, 0.5, 0.9], {}, []

    def measure(_, model):
        epoch = steps[-1] - 1  # each has one step
        validated[epoch] = np.concatenate([np.ravel(w) for w in model.get_weights()])
        return {"val_AP": scores[epoch]}

    def note(stage):
        steps.append(stage.position.step)
        if stage.position.step == 5:  # just after the best epoch
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(kdet.MeanAveragePrecision, "measure", measure)
    after_steps(monkeypatch, note, *((0, step) for step in range(1, 8)))
    settings = write_settings(tmp_path, images=4, val=2, epochs=7, patience=2)
    with pytest.raises(SystemExit):
        kdet.train(config=settings, out=(out := tmp_path / "run"))
    kdet.train(out=out, resume=True)
    history = csv.DictReader((out / "history.csv").read_text().splitlines())
    assert [float(row["val_AP"]) for row in history] == scores[:6]
    assert not np.array_equal(validated[3], validated[5])
    assert np.array_equal(weights(out / "best.keras"), validated[3])
    assert np.array_equal(weights(out / "last.keras"), validated[5])


@pytest.mark.slow
def test_mistakes_get_one_message(folder, data, tmp_path):
    out = ["--out", tmp_path / "out"]
    write(tmp_path / "fake.keras", "text")
    other = write_yolo(tmp_path / "other", scenes())
    write(other / "data.yaml", "train: images/train\nval: images/val\nnames: [x, y, z]")
    before = (folder / "best.keras").stat().st_mtime_ns
    for arguments, message in [
        (["train", "--model", "retina", *out], "unknown model 'retina'; use retinanet"),
        (["train", *TINY, "--data", "gone", *out], "gone: no such file or folder"),
        (["train", *TINY, "--data", tmp_path, *out], f"{tmp_path}: not a dataset"),
        (["train", *TINY, "--data", data, "--out", folder], f"{folder}: already exists"),
        (["train", *TINY, "--data", data, "--image-size", "100", *out], "multiples of 32"),
        (["train", *TINY, "--data", data, "--backbone", "vgg", *out], "unknown backbone 'vgg'"),
        (["train", *TINY, "--data", data, "--weights", "gone", *out], "gone: no such weights"),
        (["train", *TINY, "--val-data", data, *out], "--val-data needs --data"),
        (["train", "--config", "gone.yaml", *out], "gone.yaml: No such file"),
        (
            ["eval", folder, "--data", other],
            f"{other}: the model does not have its classes 'y', 'z'",
        ),
        (["eval", folder, "--data", data, "--split", "test"], "there are no test images"),
        (["eval", tmp_path / "fake.keras", "--data", data], "fake.keras: not a .keras model"),
        (["eval", folder, "--data", data, "--report", tmp_path / "fake.keras"], "not a folder"),
        (["eval", "--data", data], "either MODEL or --detections"),
        (["predict", folder, tmp_path / "fake.keras", *out], "fake.keras: not a JPEG"),
        (["export", "gone.keras", *out], "gone.keras: no such model file"),
        (["export", folder, "--out", tmp_path / "fake.keras"], "fake.keras: File exists"),
    ]:
        assert message in refusal(*arguments)
        assert not (tmp_path / "out").exists()
    assert (folder / "best.keras").stat().st_mtime_ns == before


@pytest.mark.slow
def test_a_truncated_image_is_named(folder, tmp_path):
    root = write_yolo(tmp_path / "set", scenes())
    path = root / "images/train/train.2.jpg"
    path.write_bytes(path.read_bytes()[:1000])
    assert f"{path}: " in refusal("predict", folder, path, "--json")
    Image.new("RGB", (50, 50)).save(path, "TIFF")
    path.write_bytes(path.read_bytes()[:1000])
    assert f"{path}: " in refusal("predict", folder, path, "--json")


@pytest.mark.slow
def test_bad_images_and_a_separate_validation_set(tmp_path, monkeypatch):
    def fit(run, model, training):  # reads every image, and spares compiling a step
        images = {int(np.sum(x)) for x, _ in training.in_order(1)}
        print(f"fitted on {len(images)}", file=sys.stderr)
        model.save(run.folder.path / "best.keras")

    monkeypatch.setattr("kdet.pipelines.training.train._fit", fit)
    content, out = scenes(), tmp_path / "out"
    train = write_yolo(tmp_path / "a", {"train": content["train"]})
    val = write_coco(tmp_path / "b", {"x": content["val"]})
    for path in (train / "images/train/train.0.jpg", val / "x2017/val.0.jpg"):
        Image.open(path).copy().save(path, "TIFF")
    (cut := train / "images/train/train.2.jpg").write_bytes(cut.read_bytes()[:1000])
    (gone := val / "x2017/val.3.jpg").unlink()
    arguments = ["train", *TINY, "--data", train, "--val-data", val, "--epochs", 1, "--out", out]
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    before, after = result.stderr.split("fitted on 3")
    assert f"{cut}: the image is truncated" in before and f"{gone}: the image is missing" in before
    assert "3 train, 3 val images" in before and "2 missing or damaged images" in after
    assert json.loads((out / "metrics.json").read_text())["left_out"] == [str(gone)]
    assert yaml.safe_load((out / "config.yaml").read_text())["val_data"] == str(val)


def test_models_lists_the_presets():
    rows = [line.split()[:3] for line in run("models").splitlines()]
    assert ["retinanet", "paper", "resnet50"] in rows
    assert ["retinanet", "small", "resnet18"] in rows


def test_models_shows_a_presets_true_size_and_its_purpose():
    [line] = (line for line in run("models").splitlines() if " nano " in line)
    model = kdet.build("retinanet", list("abcdef"), "nano", weights=None)
    assert line.split()[3:5] == ["320", f"{4 * model.network.count_params() / 1e6:.0f}"]
    assert "phones and small boards" in line


def test_help_does_not_import_tensorflow():
    script = """
import sys
from kdet.cli import main
for command in [[], *([name] for name in main.commands)]:
    main([*command, "--help"], standalone_mode=False)
print({"tensorflow", "keras", "numpy"} & set(sys.modules))
"""
    assert python("-c", script).splitlines()[-1] == "set()"


@pytest.mark.slow
def test_the_fit_example(data, tmp_path):
    require_imagenet("resnet18")
    printed = python(ROOT / "examples/fit.py", data, 1, cwd=tmp_path)
    assert "val_AP50" in printed
    assert (tmp_path / "export/1/saved_model.pb").exists()
    assert kdet.load_model(tmp_path / "retinanet.keras").class_names == ["cat", "dog", "élan"]


@pytest.mark.slow
def test_eval_and_predict_take_an_export(folder, data, tmp_path, caplog):
    run("export", folder, "--out", export := tmp_path / "export")
    metrics = json.loads(run("eval", export, "--data", data, "--json"))
    assert metrics["AP"] == pytest.approx(
        json.loads((folder / "metrics.json").read_text())["AP"], abs=1e-3
    )
    photo = Image.open(shutil.copy(data / "images/val/val00.jpg", tmp_path))
    photo.save(tmp_path / "scan.tif")
    served = kdet.predict(export / "1", [tmp_path, np.asarray(photo)])
    assert "scan.tif" in caplog.text and "convert TIFF" in caplog.text
    (expected,) = kdet.predict(folder, tmp_path / "val00.jpg")
    assert [found.size for found in served] == [expected.size] * 2
    assert_allclose([found.boxes for found in served], [expected.boxes] * 2, atol=0.5)


@pytest.mark.slow
def test_mixed_precision_moves_the_figures_a_little(folder, data, tmp_path):
    def scores(model, *options):
        line = run("predict", model, data / "images/val/val00.jpg", "--json", *options)
        return [found["score"] for found in json.loads(line)["detections"]][:1]

    mixed = ["--precision", "mixed_bfloat16"]
    run("export", folder, "--out", export := tmp_path / "export", *mixed)
    exact = scores(folder)
    for rough in (scores(folder, *mixed), scores(export)):
        assert rough != exact and rough == pytest.approx(exact, abs=0.03)
    assert "part of its graph" in refusal("predict", export, data, *mixed)

    metrics = json.loads(
        run("eval", folder, "--data", data, "--json", "--report", tmp_path, *mixed)
    )
    expected = json.loads((folder / "metrics.json").read_text())
    assert metrics["AP"] == pytest.approx(expected["AP"], abs=0.03)
    assert 'alt="Loss"' in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_run_on_jax_learns_between_validations(tmp_path):
    settings = write_settings(tmp_path, images=8, val=2, epochs=4)
    process = start("--config", settings, "--out", tmp_path / "run", KERAS_BACKEND="jax")
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    history = list(csv.DictReader((tmp_path / "run/history.csv").read_text().splitlines()))
    assert float(history[-1]["loss"]) < float(history[0]["loss"])
    assert "NA" not in [row["val_AP"] for row in history]
