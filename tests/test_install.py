import shutil
import zipfile

import pytest

from tests.helpers.datasets import scenes, write_voc
from tests.helpers.support import ROOT, backbone_file, python

pytestmark = pytest.mark.slow


def test_the_wheel_holds_only_kdet_and_trains(tmp_path):
    source = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignored)
    python("-m", "build", "--outdir", tmp_path, source)  # an sdist, then a wheel from it
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["kdet"]
    for package in ("cli", "pipelines", "ops"):
        modules = {path.name for path in (ROOT / "kdet" / package).rglob("*.py")}
        assert {path.name for path in (site / "kdet" / package).rglob("*.py")} == modules

    script = """
import sys, kdet
run = kdet.train("retinanet", sys.argv[1], preset="small", weights=sys.argv[2], epochs=1)
print(sys.modules["kdet.pipelines.training.train"].__file__, run.folder)
"""
    data = write_voc(tmp_path / "data", scenes())
    module, folder = python(
        "-c", script, data, backbone_file(tmp_path), cwd=tmp_path, PYTHONPATH=str(site)
    ).split()
    assert module.startswith(str(site))
    assert (tmp_path / folder / "best.keras").exists()
