"""Imports of torchvision models that are trained for a few steps on real pictures."""

import argparse
import hashlib
import re
import threading
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import kdet
from kdet.weights import coco_checkpoints
from kdet.weights.torchvision import SOURCES
from tests.helpers.commands import refusal, run
from tests.helpers.support import python, reference

pytestmark = pytest.mark.one_backend

SIZES = {"retinanet": (160, 224), "faster-rcnn-fpn": (160, 224), "ssd300": (300, 300)}
NAMES = ["Platelets", "RBC", "WBC"]


def fresh(name, classes, **options):
    """With frozen batch norm, as the published models have."""
    torch, models = reference("torch"), reference("torchvision.models")
    torch.manual_seed(0)
    model = models.get_model(
        SOURCES[name].name, weights_backbone=None, num_classes=classes, **options
    )
    frozen = reference("torchvision.ops").FrozenBatchNorm2d
    for parent in list(model.modules()):
        for key, norm in parent.named_children():
            if isinstance(norm, torch.nn.BatchNorm2d):
                setattr(parent, key, norm := frozen(norm.num_features))
                norm.running_var.uniform_(1e-4, 3e-4)  # small enough for epsilon to matter
                norm.weight.uniform_(0.5, 1.5).mul_(0.004 if key == "bn3" else 0.012)
                norm.bias.normal_(0, 0.1)
                norm.running_mean.normal_(0, 0.1)
    return model


def as_published(model):
    """The keys that torchvision wrote before 0.13. Its own loader must accept them."""
    state = {}
    for key, value in model.state_dict().items():
        key = re.sub(r"(_blocks\.\d)\.0\.", r"\1.", key).replace(
            "rpn.head.conv.0.0", "rpn.head.conv"
        )
        state[re.sub(r"_head\.conv\.(\d)\.0", lambda m: f"_head.conv.{2 * int(m[1])}", key)] = value
    model.load_state_dict(dict(state))
    return state


def imports(*names):
    cases = [pytest.param(name, marks=pytest.mark.xdist_group(f"import {name}")) for name in names]
    return pytest.mark.parametrize("trained", cases, indirect=True, scope="module")


@pytest.fixture(scope="module")
def trained(request, real_data, tmp_path_factory):
    torch, name = reference("torch"), request.param
    height, width = size = SIZES[name]
    folder = tmp_path_factory.mktemp("import")
    records = kdet.load_dataset(real_data / "bccd").split("train")[:2]
    x = np.stack([Image.open(r.path).resize((width, height)) for r in records])
    scale = np.float32([width / 640, height / 480] * 2)
    truths = [(np.float32(r.truth.boxes) * scale, r.truth.labels + 1) for r in records]
    images = list(torch.tensor(x).permute(0, 3, 1, 2) / 255)
    targets = [{"boxes": torch.tensor(b), "labels": torch.tensor(k).long()} for b, k in truths]

    theirs = fresh(name, 4, **({} if name == "ssd300" else {"min_size": height, "max_size": width}))
    reference("torchvision.models.detection._utils").overwrite_eps(theirs, 0.0)
    for key, weight in theirs.named_parameters():  # the backbone's gradient would take long
        weight.requires_grad_(
            not key.startswith(("backbone.body", "backbone.features", "backbone.extra.0"))
        )
    optimizer = torch.optim.Adam([w for w in theirs.parameters() if w.requires_grad], 1e-4)
    for _ in range(8 if name == "retinanet" else 2):
        optimizer.zero_grad()
        sum(theirs(images, targets).values()).backward()
        optimizer.step()
    with torch.no_grad():
        losses = {key: float(value) for key, value in theirs(images, targets).items()}
        detections = theirs.eval()(images)

    torch.save(as_published(theirs), folder / "model.pth")
    (folder / "names.txt").write_text("\n".join(NAMES))
    options = ("--names", folder / "names.txt", "--image-size", "{}x{}".format(*size))
    run(
        "import",
        "torchvision",
        folder / "model.pth",
        "--model",
        name,
        *options,
        "--out",
        folder / "m.keras",
    )
    return kdet.load_model(folder / "m.keras"), x, truths, losses, detections


@imports("retinanet", "ssd300", "faster-rcnn-fpn")
@pytest.mark.slow
def test_detections_match(trained):
    model, x, _, _, detections = trained
    for ours, theirs in zip(
        kdet.predict(model, x, score=model.score_threshold), detections, strict=True
    ):
        boxes, scores, labels = (theirs[key].numpy() for key in ("boxes", "scores", "labels"))
        assert len(scores) > 20
        assert len(ours.scores) == len(scores)
        assert_allclose(ours.scores, scores, atol=1e-3)
        names = np.array(["__background__", *NAMES])[labels]
        for box, score, name in zip(boxes, scores, names, strict=True):  # near ties may swap places
            same = (np.abs(ours.boxes - box).max(axis=1) < 0.5) & (
                np.abs(ours.scores - score) < 1e-3
            )
            assert name in np.array(ours.class_names)[same]


@imports("retinanet", "ssd300")  # Faster R-CNN samples at random; see test_regions
@pytest.mark.slow
def test_dense_losses_match(trained):
    model, x, truths, losses, _ = trained
    slots, first = max(len(labels) for _, labels in truths), int(model.has_background)
    y = {
        "boxes": np.stack([np.pad(b, ((0, slots - len(b)), (0, 0))) for b, _ in truths]),
        "labels": np.stack(
            [np.pad(k - first, (0, slots - len(k)), constant_values=-1) for _, k in truths]
        ),
    }
    model.dtype_policy = "float32"
    model.compile()
    ours = model.evaluate(x, y, verbose=0, return_dict=True)
    assert ours["class_loss"] == pytest.approx(losses["classification"], rel=1e-3)
    assert ours["box_loss"] == pytest.approx(losses["bbox_regression"], rel=1e-3)


@imports("retinanet", "ssd300", "faster-rcnn-fpn")
@pytest.mark.slow
def test_fine_tuning_starts_from_the_imported_boxes(trained):
    model, x, *_ = trained
    other = kdet.build(model.name, ["WBC", "new", "RBC", "Platelets"], weights=model)
    (old, _), (new, _) = (m.candidates(np.float32(x[:1])) for m in (model, other))
    if len(old.shape) == 4:  # each class has its own
        old, new = np.asarray(old)[:, :, 2], np.asarray(new)[:, :, 0]
    assert_allclose(new, old, atol=1e-3)
    assert other.objective.get_config()["per"] == model.objective.per


@pytest.fixture(scope="module")
def ssd_state():
    return fresh("ssd300", 91).state_dict()


@pytest.mark.xdist_group("ssd state")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop("backbone.extra.3.2.bias"), "backbone.extra.3.2.bias is missing"),
        (lambda s: s.update(more=s["backbone.scale_weight"]), "no place for more"),
        (
            lambda s: s.update({"backbone.scale_weight": s["backbone.scale_weight"][1:]}),
            "backbone.scale_weight has shape (511,), not (512,)",
        ),
        (lambda s: s.update(code=Fraction(1, 3)), "holds more than tensors"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(ssd_state, change, message, tmp_path):
    change(state := dict(ssd_state))
    reference("torch").save(state, tmp_path / "m.pth")
    out = tmp_path / "m.keras"
    assert message in refusal(
        "import", "torchvision", tmp_path / "m.pth", "--model", "ssd300", "--out", out
    )
    assert not out.exists()


@pytest.mark.slow
@pytest.mark.xdist_group("ssd state")
def test_a_training_scripts_checkpoint_gets_cocos_names(ssd_state, tmp_path):
    state = {f"module.{key}": value.half() for key, value in ssd_state.items()}
    reference("torch").save(
        {"model": state, "args": argparse.Namespace(lr=1), "epoch": 3}, tmp_path / "m.pth"
    )
    names = kdet.import_torchvision(tmp_path / "m.pth", "ssd300_vgg16").class_names
    assert (names[0], names[11], names[12], names[-1]) == (
        "person",
        "N/A 12",
        "stop sign",
        "toothbrush",
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [source.name for source in SOURCES.values()])
def test_addresses_and_categories_are_torchvisions(name):
    weights = reference("torchvision.models").get_model_weights(name).COCO_V1
    assert coco_checkpoints.checkpoint_url(name) == weights.url
    ours = [category or "N/A" for category in coco_checkpoints.CATEGORIES]
    assert ["__background__", *ours] == weights.meta["categories"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """In place of PyTorch's. It serves its `files` by path, and notes each path in `asked`."""
    state = SimpleNamespace(files={}, asked=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.asked.append(self.path)
            if self.path not in state.files:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", len(state.files[self.path]))
            self.end_headers()
            self.wfile.write(state.files[self.path])

    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        state.url = f"http://127.0.0.1:{listening.server_port}"
        monkeypatch.setattr(coco_checkpoints, "SERVER", state.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("KDET_CACHE", str(tmp_path / "cache"))
        yield state
        listening.shutdown()


def publish_ssd(state, server, folder, **options):
    """Returns the hash in the file's name."""
    reference("torch").save(state, folder / "m.pth", **options)
    content = (folder / "m.pth").read_bytes()
    start = hashlib.sha256(content).hexdigest()[:8]
    server.files[f"/ssd300_vgg16_coco-{start}.pth"] = content
    return start


@pytest.mark.slow
@pytest.mark.xdist_group("ssd state")
def test_coco_weights_are_converted_once_and_keep_the_rows_of_namesakes(
    ssd_state, server, tmp_path, monkeypatch
):
    bias = ssd_state["head.classification_head.module_list.0.bias"]
    bias.copy_(reference("torch").arange(len(bias)) + 1)
    start = publish_ssd(ssd_state, server, tmp_path)
    monkeypatch.setitem(coco_checkpoints.HASHES, "ssd300_vgg16", start)
    for _ in range(2):
        model = kdet.build("ssd300", ["dog", "yeti", "person"], weights="coco")
        assert_array_equal(
            model.network.get_layer("class_logits0").bias[:8], [1, 19, 0, 2, 92, 110, 0, 93]
        )
    assert kdet.open_model("coco:ssd300").class_names[17] == "dog"
    assert server.asked == [f"/ssd300_vgg16_coco-{start}.pth"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "reason"),
    [({}, "404"), ({"/ssd300_vgg16_coco-b556d3b4.pth": b"other"}, "SHA-256.*not b556d3b4")],
)
def test_a_failed_download_stops_with_a_way_on(files, reason, server, tmp_path):
    server.files.update(files)
    way_on = "kdet import torchvision FILE --model ssd300_vgg16.*--weights coco.keras"
    with pytest.raises(kdet.InputError, match=f"could not fetch {server.url}.*{reason}.*{way_on}"):
        kdet.build("ssd300", ["a"], weights="coco")
    assert not list(tmp_path.rglob("*.keras"))


@pytest.mark.slow
@pytest.mark.xdist_group("ssd state")
def test_torch_is_never_imported(ssd_state, server, tmp_path):
    script = """
import sys, kdet
from kdet.cli import main
from kdet.weights import coco_checkpoints
coco_checkpoints.SERVER, coco_checkpoints.HASHES["ssd300_vgg16"] = sys.argv[1:]
main("import torchvision zip.pth --model ssd300 --out m.keras".split(), standalone_mode=False)
print(kdet.build("ssd300", ["dog"], weights="coco").class_names)
print({"torch", "torchvision", "triton"} & sys.modules.keys())
"""
    reference("torch").save(ssd_state, tmp_path / "zip.pth")
    start = publish_ssd(ssd_state, server, tmp_path, _use_new_zipfile_serialization=False)
    assert python("-c", script, server.url, start, cwd=tmp_path).splitlines() == [
        "m.keras: ssd300, 90 classes, 300x300 px, stretch",
        "['dog']",
        "set()",
    ]


def test_coco_weights_of_another_model_are_refused():
    with pytest.raises(kdet.InputError, match="retinanet, faster-rcnn-fpn, ssd300, not 'yolov3'"):
        kdet.build("yolov3", ["a"], weights="coco")
