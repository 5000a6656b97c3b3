"""The HTML report: its file, and what a real browser shows of it."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import kdet
from kdet.evaluation.types import Detections
from kdet.pipelines.scoring.report import Evaluation, write_report
from kdet.pipelines.scoring.report.charts import training_charts
from kdet.pipelines.scoring.run_records import read_history
from tests.helpers.browser import chromium
from tests.helpers.commands import refusal, run
from tests.helpers.datasets import write

pytestmark = pytest.mark.xdist_group("report")  # they share one browser

NAMES = ["<script>document.title='x'</script>", '$a_1$ & "b" {{ 7 }}', "猫 élan"]
FILE = "<img src=x onerror=alert(1)> 'ü'.jpg"


def at(x):
    return [x, 500, 20, 20]


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def show(browser):
    """Opens a page, which must load nothing else, raise no complaint and fit the window."""
    page, events = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))

    def show(path):
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield show
    page.close()


def table(page, selector):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    return page.locator(f"{selector} tr").evaluate_all(cells)


def scene(root, names, objects, results):
    """A 3,000 px image, not yet written. Objects are (x, label), results (x, label, score)."""
    document = {
        "images": [{"id": 1, "file_name": FILE, "width": 3000, "height": 2000}],
        "categories": [{"id": n, "name": name} for n, name in enumerate(names)],
        "annotations": [
            {"id": n, "image_id": 1, "category_id": label, "bbox": at(x), "iscrowd": len(crowd)}
            for n, (x, label, *crowd) in enumerate(objects)
        ],
    }
    found = [{"image_id": 1, "category_id": k, "bbox": at(x), "score": s} for x, k, s in results]
    write(root / "data/annotations/instances_val.json", json.dumps(document))
    write(root / "results.json", json.dumps(found))
    return "eval", "--detections", root / "results.json", "--data", root / "data"


def test_the_page_shows_the_errors_of_a_rotated_photo(tmp_path, show):
    objects = [(100, 0), (300, 1), (500, 1), (700, 2), (900, 2), (1100, 0), (1300, 0, "crowd")]
    right = [(100, 0, 0.9), (900, 2, 0.65), (1100, 0, 0.6)]
    wrong = [(101, 0, 0.8), (300, 0, 0.8), (510, 1, 0.8), (2000, 2, 0.8), (2500, 2, 0.1)]
    command = scene(tmp_path, NAMES, objects, [*right, *wrong, (1300, 0, 0.7)])
    picture, exif = Image.new("RGB", (3000, 2000)), Image.Exif()
    picture.paste("blue", (700, 500, 720, 520))  # the missed object
    exif[0x0112] = 6
    (tmp_path / "data/val").mkdir()
    picture.rotate(90, expand=True).save(tmp_path / "data/val" / FILE, exif=exif)
    metrics = json.loads(run(*command, "--json", "--report", tmp_path / "out"))
    page = show(tmp_path / "out/report.html")

    assert page.locator("dd").first.inner_text() == f"{metrics['AP']:.3f}"
    assert "0.462, with --score 0.6: precision is 0.429 and recall 0.500" in page.inner_text("body")
    assert [row[1] for row in table(page, "#errors")] == ["1"] * 5
    assert "1 detection on crowds" in page.inner_text("#errors")
    assert [row[0] for row in table(page, "#classes tbody")] == [NAMES[1], NAMES[2], NAMES[0]]
    assert table(page, ".matrix") == [
        ["", *NAMES, "missed"],
        [NAMES[0], "2", "", "", ""],
        [NAMES[1], "1", "", "", ""],
        [NAMES[2], "", "", "1", "1"],
        ["poor box", "", "1", ""],
        ["duplicate", "1", "", ""],
        ["background", "", "", "1"],
    ]
    assert page.inner_text("h3") == f"val/{FILE}"
    assert f"{NAMES[0]} 0.80, labelled {NAMES[1]}" in page.inner_text(".close-ups")
    assert page.locator("script, [onerror], #training").count() == 0
    assert str(tmp_path) not in page.content()

    whole, box = (page.locator(f".whole {part}").bounding_box() for part in ("image", "g .missed"))
    assert (box["x"] - whole["x"]) / whole["width"] == pytest.approx(700 / 3000, abs=0.01)
    shot = page.locator(".close-ups g .missed").screenshot()
    pixels = np.asarray(Image.open(io.BytesIO(shot)).convert("RGB"))
    assert min(pixels.shape[:2]) > 50  # 20 px of 3,000 can be made out
    assert pixels[10:-10, 10:-10].mean(axis=(0, 1)) == pytest.approx([0, 0, 255], abs=25)


def test_one_class_without_detections_or_images(tmp_path, show):
    run(*scene(tmp_path, ["cat"], [(100, 0), (300, 0)], []), "--report", tmp_path)
    page = show(tmp_path / "report.html")
    assert "There are no detections" in page.inner_text("#threshold")
    assert table(page, ".matrix")[:2] == [["", "cat", "missed"], ["cat", "", "2"]]
    assert "The image file is absent" in page.inner_text("article")
    assert page.locator(".whole g .missed").count() == 2


def test_many_classes_keep_the_confused_ones_in_the_matrix(tmp_path, show):
    mistaken = {n: n + 1 for n in range(0, 22, 2)}  # one pair more than the matrix holds
    results = [(30 * n, mistaken.get(n, n), 0.9) for n in range(80)] + [(600, 21, 0.9)]
    objects = [(30 * n, n) for n in range(80)]
    run(*scene(tmp_path, [f"c{n}" for n in range(1000)], objects, results), "--report", tmp_path)
    page = show(tmp_path / "report.html")
    header, *rows = table(page, ".matrix")
    cells = {row[0]: dict(zip(header, row, strict=False)) for row in rows}
    assert (len(header), cells["c20"]["c21"], cells["all others"]["all others"]) == (23, "2", "59")
    assert "Not shown: 1 confusion among" in page.inner_text("#confusion")
    assert table(page, ".pairs")[1:3] == [["c20", "c21", "2"], ["c0", "c1", "1"]]
    assert len(table(page, "#classes tbody")) == 80
    assert "920 classes with neither" in page.inner_text("#classes")


@pytest.mark.parametrize("results", [[], [(900, 0, 0.5)]])
def test_a_split_with_nothing_to_find(tmp_path, results):
    run(*scene(tmp_path, ["cat"], [(100, 0, "crowd")], results), "--report", tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "0 objects to find" in page and f"detections and {len(results)} error" in page


def test_nothing_is_overwritten(tmp_path):
    command = scene(tmp_path, ["cat"], [(100, 0)], [(900, 0, 0.5)])
    write(mine := tmp_path / "report.html", "mine")
    run(*command, "--report", tmp_path)
    assert "No detection is correct" in (tmp_path / "report-2.html").read_text("utf-8")
    assert f"{mine}: not a folder" in refusal(*command, "--report", mine / "inside")
    assert mine.read_text() == "mine"


def test_classes_that_the_dataset_lacks_are_not_errors(tmp_path):
    scene(tmp_path, ["cat"], [(100, 0)], [])
    dataset = kdet.load_dataset(tmp_path / "data", need_images=False)
    names, records = ["cat", "car"], dataset.evaluation_split("val")
    boxes = np.array([[0, 0, 9, 9], [100, 500, 120, 520]])
    found = [Detections(boxes, np.array([0.9, 0.8]), np.array([1, 0]))]
    metrics = {"per_class": {name: {"AP": 1.0, "AP50": 1.0} for name in names}}
    evaluation = Evaluation(dataset, "val", records, found, names, "coco", metrics)
    page = write_report(evaluation, tmp_path, "model").read_text("utf-8")
    assert "1 correct detection and 0 errors" in page and "Not judged: 1 class" in page
    labelling_both = replace(evaluation, dataset=replace(dataset, class_names=names))
    assert "and 1 error." in write_report(labelling_both, tmp_path, "model").read_text("utf-8")


def test_histories_with_gaps_stages_and_damage(tmp_path, caplog):
    assert training_charts(tmp_path) == {}
    write(tmp_path / "history.csv", "epoch,loss,val_AP\n0,2.5,0.1\n1,1.5,NA\n2,1.0,0.4\n")
    write(tmp_path / "history-stage1.csv", "epoch,box_loss,loss,val_loss\n0,0.0,3,NA\n")
    write(tmp_path / "history-stage2.csv", "epoch,loss\n0\n")
    epochs, columns = read_history(tmp_path / "history.csv")
    np.testing.assert_equal([epochs, columns["val_AP"]], [[1, 2, 3], [0.1, np.nan, 0.4]])
    charts = training_charts(tmp_path)
    assert list(charts) == ["Loss, stage 1", "Loss", "Validation AP"]
    assert b"loss" in charts["Loss, stage 1"] and b"_loss" not in charts["Loss, stage 1"]
    assert "history-stage2.csv: not valid training history" in caplog.text
