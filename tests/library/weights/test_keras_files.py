"""Absurd sizes are refused before they take memory, whether from a file or from Python."""

import json
import zipfile

import keras
import pytest

import kdet
from tests.helpers.support import ROOT, tiny_backbone

HUGE = 2_000_000_000
TOO_MANY_WEIGHTS = "a far larger network than its weights fill"


def edited(name, place, value, folder):
    """A stored model, with `value` at a path of keys in its config."""
    with zipfile.ZipFile(ROOT / f"tests/stored/1/{name}.keras") as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    config = json.loads(members["config.json"])
    entry, (*keys, last) = config["config"], place.split()
    for key in keys:
        entry = entry[int(key) if key.isdecimal() else key]
    entry[last] = value(entry[last]) if callable(value) else value
    with zipfile.ZipFile(file := folder / "edited.keras", "w") as archive:
        for member, content in (members | {"config.json": json.dumps(config)}).items():
            archive.writestr(member, content)
    return file


def part(name, **config):
    return {"class_name": name, "registered_name": f"kdet>{name}", "module": None, "config": config}


def wider(backbone):
    text = json.dumps(backbone)
    assert '"filters": ' in text
    return json.loads(text.replace('"filters": ', '"filters": 10000000'))


def upsampled(sections):
    larger = {"type": "upsample", "stride": 8192}
    smaller = {"type": "maxpool", "size": 1, "stride": 8192, "padding": 0}
    return [*sections, larger, smaller]


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("retinanet", "image_size", [320_000, 320_000], "as many pixels as 8192x8192"),
        ("ssd300", "image_size", [64, HUGE], "as many pixels as 8192x8192"),
        ("retinanet", "tile", [HUGE, HUGE], "tile must"),
        ("retinanet", "tile", [1, 1], "tile must have sides of at least 8"),
        ("yolov2", "multi_scale", [64, 320_000], "multi_scale must be from 0 to 8,192"),
        ("retinanet", "max_detections", HUGE, "max_detections must be from 1 to 100,000"),
        ("retinanet", "max_candidates", HUGE, "max_candidates must"),
        ("faster-rcnn", "max_proposals", HUGE, "max_proposals must"),
        ("faster-rcnn", "candidate_anchors", [HUGE, HUGE], "candidate_anchors must"),
        ("fast-rcnn", "search_size", HUGE, "search_size must"),
        ("rcnn", "crop_size", 8000, "crop_size must"),
        ("retinanet", "depth", HUGE, "depth must"),
        ("retinanet", "head", part("SharedTowers", depth=HUGE), "depth must"),
        ("retinanet", "anchors", part("PyramidAnchors", strides=[1e-4] * 5), "strides must"),
        ("retinanet", "width", 100_000, TOO_MANY_WEIGHTS),
        ("faster-rcnn", "head_width", HUGE, TOO_MANY_WEIGHTS),
        ("retinanet", "class_names", list(map(str, range(200_000))), TOO_MANY_WEIGHTS),
        ("retinanet", "backbone", wider, TOO_MANY_WEIGHTS),
        ("yolov2", "sections", upsampled, "outputs pass 2,147,483,648 values"),
        ("yolov2", "sections 0 level", HUGE, "has no level"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_with_an_absurd_size_is_refused(name, place, value, message, tmp_path):
    add_weight = keras.layers.Layer.add_weight
    with pytest.raises(kdet.InputError, match=f"edited.keras: cannot load the model: .*{message}"):
        kdet.load_model(edited(name, place, value, tmp_path))
    assert keras.layers.Layer.add_weight is add_weight


def test_a_backbone_file_is_held_to_its_weights_too(tmp_path):
    file = edited("retinanet", "width", 100_000, tmp_path)
    with pytest.raises(kdet.InputError, match=TOO_MANY_WEIGHTS):
        kdet.build("retinanet", ["a"], "small", weights=file)


def test_large_sizes_within_the_limits_open(tmp_path):
    model = kdet.load_model(edited("retinanet", "image_size", [8192, 8192], tmp_path))
    assert model.image_size == (8192, 8192)


def test_the_cap_on_detections_has_a_limit_by_every_route():
    def build(**options):
        return kdet.build("faster-rcnn", ["a"], "small", tiny_backbone(), None, 64, **options)

    model = build()
    before = model.get_config()
    for route in (
        lambda: build(max_detections=HUGE),
        lambda: setattr(model, "max_detections", HUGE),
        lambda: model.keep_up_to(HUGE),
        lambda: model.keep_up_to(100_001),
    ):
        with pytest.raises(kdet.InputError, match=r"^max_detections must be from 1 to 100,000"):
            route()
    assert model.get_config() == before
    model.keep_up_to(100_000)
    assert model.max_detections == 100_000
