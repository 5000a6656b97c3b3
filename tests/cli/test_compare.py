"""`kdet compare`, and what else tells a user about runs and commands."""

import json
import shutil
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import yaml
from PIL import Image

import kdet
from kdet.cli import main
from kdet.pipelines.scoring.samples import showing_every_class
from tests.helpers.commands import refusal, run
from tests.helpers.datasets import write
from tests.helpers.support import ROOT, python


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    """The released version's two, and "new", which has the present one's files."""
    shutil.unpack_archive(ROOT / "tests/stored/1/runs.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    settings = yaml.safe_load((tmp_path / "finished/config.yaml").read_text())
    settings |= {"learning_rate": 0.001, "image_size": [64, 96], "bit_depth": None}
    write(tmp_path / "new/config.yaml", yaml.safe_dump(settings))
    history = "epoch,loss,val_AP,val_AP50\n1,3,0.1,0.2\n2,2,NA,NA\n3,1,0.4,0.7\n4,1,0.3,0.8\n"
    write(tmp_path / "new/history.csv", history)
    write(tmp_path / "new/metrics.json", '{"AP": 0.4126, "AP50": 0.71}')
    write(tmp_path / "new/logs/time.json", '{"seconds": 3725.2, "device": "a card"}')
    (tmp_path / "new/best.keras").write_bytes(bytes(2_500_000))


def test_the_table_has_the_figures_and_only_the_settings_that_differ(tmp_path):
    assert [line.split() for line in run("compare", "finished", "new").splitlines()] == [
        ["finished", "new"],
        ["AP", "0.000", "0.413"],
        ["AP50", "0.000", "0.710"],
        ["time", "-", "1:02:05"],
        ["size", "0.1", "MB", "2.5", "MB"],
        ["epochs", "done", "12", "4"],
        [],
        ["image_size", "[64,", "64]", "[64,", "96]"],
        ["learning_rate", "0.00025", "0.001"],
    ]
    assert Image.open(tmp_path / "compare.png").width > 1000
    assert "(unfinished)" in run("compare", "unfinished", "new")
    assert (tmp_path / "compare-2.png").exists()


def test_curves_count_epochs_from_one_and_stand_in_for_missing_figures(tmp_path):
    (tmp_path / "new/metrics.json").unlink()
    old, new = json.loads(run("compare", "finished", "new", "--json", "--plot", "plot.svg"))
    assert [[point["epoch"] for point in r["curve"]] for r in (old, new)] == [[1, 12], [1, 3, 4]]
    assert (new["finished"], new["AP"], new["AP50"]) == (False, 0.4, 0.7)
    assert all(
        f"<!-- {name} -->" in (tmp_path / "plot.svg").read_text() for name in ("new", "finished")
    )


def test_a_remote_run_is_like_a_local_one():
    store = fsspec.filesystem("memory")
    store.put("new", "/compared/new", recursive=True)
    local, remote = kdet.compare_runs(["new", "memory://compared/new"])
    store.rm("/compared", recursive=True)
    assert remote | {"run": "new"} == local


def test_runs_on_other_data_get_a_warning(tmp_path, caplog):
    for name in ("new", "finished"):
        with (tmp_path / name / "config.yaml").open("a") as file:
            print(f"data_digest: {name}", file=file)
    assert "data_digest" not in kdet.compare_runs(["new", "finished"])[0]["settings"]
    assert "different images or labels" in caplog.text


def test_mistakes_are_named(tmp_path):
    assert "data: not the folder of a training run" in refusal("compare", "new", "data")
    assert "must end in .png" in refusal("compare", "new", "--plot", "plot.txt")
    write(tmp_path / "mine.png", "")
    assert "already exists" in refusal("compare", "new", "--plot", "mine.png")
    write(tmp_path / "new/metrics.json", "{}")
    assert "metrics.json: not valid metrics: 'AP' is missing" in refusal("compare", "new")


def test_it_needs_no_tensorflow():
    script = """
import sys
from kdet.cli import main
main(["compare", "finished", "new"], standalone_mode=False)
print({"tensorflow", "keras"} & set(sys.modules))
"""
    assert python("-c", script).splitlines()[-1] == "set()"


def test_help_lists_the_commands_in_the_order_of_use_with_whole_summaries():
    listing = run("--help").partition("Commands:\n")[2]
    names = [line.split()[0] for line in listing.splitlines() if line[2] != " "]
    assert names[:6] == ["check", "train", "compare", "eval", "predict", "export"]
    for command in main.commands.values():
        assert " ".join(command.help.split("\n\n")[0].split()) in " ".join(listing.split())


def test_samples_show_every_class():
    def chosen(labels, least):
        truths = (SimpleNamespace(labels=np.array(row, int)) for row in labels)
        records = [SimpleNamespace(truth=truth, number=n) for n, truth in enumerate(truths)]
        return [record.number for record in showing_every_class(records, least)]

    assert chosen([[0]] * 6 + [[1], [1, 2], []], least=4) == [0, 1, 4, 7]
    assert chosen([[0], [0], [1], [2], [3]], least=2) == [0, 2, 3, 4]
    assert chosen([[0], []], least=8) == [0, 1]
