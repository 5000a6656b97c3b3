"""The example programs and the web page, against `kdet.predict`."""

import json
import re
from functools import partial
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image

import kdet
from kdet.evaluation.types import Detections
from tests.helpers.browser import chromium
from tests.helpers.runtimes import file_in
from tests.helpers.serving import assert_matches, local_server
from tests.helpers.support import ROOT, python, unavailable
from tests.pipelines.portable.conftest import NAMES, PIXELS

pytestmark = pytest.mark.xdist_group("portable")

NODE_MODULES = ROOT / ".venv/web/node_modules"


@pytest.fixture
def photo(tmp_path):
    """It needs padding but no resizing, which every library does a little differently."""
    Image.fromarray(PIXELS[0, :60]).save(path := tmp_path / "photo.png")
    return path


def detections(rows):
    boxes, scores, names = zip(*rows, strict=True)
    return Detections(np.float32(boxes), np.float32(scores), np.int32([*map(NAMES.index, names)]))


def test_the_python_example(model, versions, format, photo):
    script = ROOT / f"examples/{format}_detect.py"
    imported = set(re.findall(r"^(?:import|from) (\w+)", script.read_text(), re.MULTILINE))
    assert imported <= {"json", "sys", "pathlib", "numpy", "PIL", "onnxruntime", "ai_edge_litert"}
    lines = map(json.loads, python(script, file_in(versions[format]), photo).splitlines())
    found = detections((line["box"], line["score"], line["label"]) for line in lines)
    assert_matches([found], kdet.predict(model, photo))


@pytest.mark.slow
def test_the_web_page(model, versions, photo, tmp_path):
    if not (NODE_MODULES / "onnxruntime-web").exists():
        unavailable("runs onnxruntime-web, which `make references` installs")
    (tmp_path / "index.html").symlink_to(ROOT / "examples/web/index.html")
    (tmp_path / "node_modules").symlink_to(NODE_MODULES)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with local_server(handler) as url, chromium() as browser:
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        page.set_input_files("#model", photo)
        page.get_by_text("not a model that kdet exported").wait_for()
        page.set_input_files("#model", file_in(versions["onnx"]))
        page.set_input_files("#photo", photo)
        page.get_by_text("Objects found").wait_for(timeout=120_000)
        lines = [line.split(", ") for line in page.locator("#found li").all_inner_texts()]
    found = detections((box.split()[1:], score, name) for name, score, box in lines)
    assert_matches([found], kdet.predict(model, photo))
    assert all(request.startswith(url) for request in requests)
