"""Reading cfg and weights files, and refusing bad ones."""

import tracemalloc

import numpy as np
import pytest

import kdet
from kdet.detectors.catalog import MODELS
from kdet.networks.darknet.backbones import BACKBONES
from kdet.networks.darknet.sections import DEFAULTS
from kdet.weights.darknet_cfg import Cfg, cfg_text, read_cfg
from tests.helpers.darknet_files import CONV, HEAD, NET, SMALL, random_files
from tests.helpers.datasets import write

pytestmark = pytest.mark.one_backend


@pytest.mark.parametrize("seed", range(10))
def test_the_parser_ignores_layout_and_reads_what_it_writes(seed, tmp_path):
    rng = np.random.default_rng(seed)
    preset = MODELS[rng.choice(["yolov1", "yolov2", "yolov3-spp"])]["small"]
    sections = preset.design(BACKBONES[rng.choice(list(BACKBONES))](), int(rng.integers(1, 9)), 64)
    sections = [{key: s[key] for key in ("type", *DEFAULTS[s["type"]])} for s in sections]
    cfg = Cfg((64, 96), bool(seed % 2), sections)
    lines = []
    for line in cfg_text(cfg).splitlines():
        lines.append(
            line.replace("=", rng.choice(["=", " = ", "=\t"])) + rng.choice(["", " # note"])
        )
        lines.append(rng.choice(["", "; size=9", line.split("=")[0] + "=7" if "=" in line else ""]))
    (tmp_path / "a.cfg").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert read_cfg(tmp_path / "a.cfg") == cfg


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NET + "[sam]\nfrom=-1\n", r"line 4: unknown section \[sam\]"),
        (SMALL + "new_coords=1", "line 18: new_coords=1 is not supported"),
        (SMALL + "nms_kind=diounms", "line 18: nms_kind=diounms is not supported"),
        (NET + "[conv]\ndilation=2\n" + HEAD, "line 5: dilation=2 is not supported"),
        (NET + "[conv]\nnovelty=\n" + HEAD, "line 5: novelty= is not supported"),
        (NET + "[conv]\nactivation=stair\n" + HEAD, "line 5: activation=stair is not supported"),
        (NET + "[conv]\nstride=0\n" + HEAD, "line 5: stride=0 is out of range"),
        (NET + "[conv]\n[route]\nlayers=-2\n" + HEAD, "line 6: layers=-2 is not an earlier layer"),
        (SMALL.replace("classes=2", "classes=3"), r"line 14: layer 2 \[yolo\]: needs filters=16"),
        (SMALL.replace("num=2", "num=2000000000"), "line 14: num=2000000000 needs"),
        (SMALL.replace("width=64", "width=64000"), "line 1: height and width"),
        (SMALL.replace("filters=8", "filters=1e99"), "line 6: filters=1e99"),
        (NET + "[upsample]\nstride=8000\n" + HEAD, r"line 4: layer 0 \[upsample\]: the outputs"),
        (NET + "[dropout]\n" * 1001, "more than 1000 layers"),
        (NET + CONV.format(1, "leaky"), "not a detector"),
        (NET + "[conv]\n[shortcut]\nfrom=-1,-1\n", "line 6: a shortcut from several"),
        (HEAD, r"line 1: expected \[net\]"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_cfg_files_are_refused_with_the_line(text, message, tmp_path):
    write(tmp_path / "a.cfg", text)
    with pytest.raises(kdet.InputError, match=rf"a\.cfg.*{message}"):
        read_cfg(tmp_path / "a.cfg")


@pytest.mark.parametrize(
    ("change", "message"),
    [(4, "longer than"), (-4, r"end inside layer 1 \[conv"), (-4 * 14 * 9, "end before layer 1")],
)
def test_weights_of_the_wrong_length_are_refused(change, message, tmp_path):
    cfg, weights = random_files(tmp_path, SMALL)
    weights.write_bytes((weights.read_bytes() + bytes(4))[: weights.stat().st_size + change])
    with pytest.raises(kdet.InputError, match=rf"a\.weights: .*{message}"):
        kdet.import_darknet(cfg, weights)


def test_a_huge_claim_is_refused_before_anything_is_allocated(tmp_path):
    cfg, weights = random_files(tmp_path, SMALL)
    write(cfg, NET + "[conv]\nfilters=100000\n" * 3 + HEAD)  # 80 GB of weights
    tracemalloc.start()
    with pytest.raises(kdet.InputError, match="inside layer 0"):
        kdet.import_darknet(cfg, weights)
    assert tracemalloc.get_traced_memory()[1] < 20e6
    tracemalloc.stop()
