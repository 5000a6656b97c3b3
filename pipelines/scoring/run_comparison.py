"""Training runs side by side. It reads their folders, and opens no model."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kdet.errors import InputError
from kdet.pipelines.scoring.run_records import TIME_FILE, read_history, read_time
from kdet.storage.atomic import replacing
from kdet.storage.paths import local_output
from kdet.storage.reading import StrPath, read_json, read_yaml, reading
from kdet.storage.remote import Remote, is_remote

log = logging.getLogger(__name__)

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_FILES = ("config.yaml", "metrics.json", "history.csv", TIME_FILE)
_NO_SETTINGS = ("format_version", "data_digest")


def compare_runs(runs: Sequence[StrPath], plot: StrPath | None = None) -> list[dict[str, Any]]:
    """What `kdet compare --json` prints: for each run its figures, and the settings that differ.

    A run that has not finished has the figures of its best validation so far. `plot` is a new
    .png, .svg or .pdf file for the curves of validation AP.
    """
    if isinstance(runs, str | os.PathLike) or not runs:
        raise InputError("give a list of run folders")
    if plot is not None:
        _check_plot(local_output(plot))
    summaries = [_summary(os.fspath(run)) for run in runs]
    every = [summary["settings"] for summary in summaries]
    if len({settings.get("data_digest") for settings in every} - {None}) > 1:
        log.warning("These runs had different images or labels, so their AP may not be comparable")
    keys = dict.fromkeys(key for settings in every for key in settings if key not in _NO_SETTINGS)
    differing = [key for key in keys if any(s.get(key) != every[0].get(key) for s in every)]
    for summary, settings in zip(summaries, every, strict=True):
        summary["settings"] = {key: settings.get(key) for key in differing}
    if plot is not None:
        _draw(summaries, Path(plot))
    return summaries


def _check_plot(file: Path) -> None:
    if file.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"{file}: the plot's name must end in {', '.join(PLOT_SUFFIXES)}")
    if os.path.lexists(file):
        raise InputError(f"{file}: already exists; choose another name, or delete it")


def _summary(run: str) -> dict[str, Any]:
    with _local(run) as folder:
        config, metrics = folder / "config.yaml", folder / "metrics.json"
        settings = read_yaml(config) if config.is_file() else {}
        if "format_version" not in settings:
            raise InputError(f"{run}: not the folder of a training run")
        epochs, curve = _validations(folder / "history.csv")
        unmeasured: dict[str, Any] = {"AP": None, "AP50": None}
        figures = max(curve, key=lambda point: point["AP"], default=unmeasured)
        is_finished = metrics.exists()
        with reading(metrics, "metrics"):
            figures = read_json(metrics) if is_finished else figures
            ap, ap50 = (None if figures[k] is None else float(figures[k]) for k in ("AP", "AP50"))
        seconds, device = read_time(folder)
    return {
        "run": run,
        "finished": is_finished,
        "AP": ap,
        "AP50": ap50,
        "epochs": epochs,
        "seconds": seconds,
        "device": device,
        "bytes": _model_bytes(run),
        "settings": settings,
        "curve": curve,
    }


@contextmanager
def _local(run: str) -> Iterator[Path]:
    if not is_remote(run):
        yield Path(run)
        return
    remote = Remote(run)
    with tempfile.TemporaryDirectory(prefix="kdet-run-") as copy:
        remote.download(sorted(remote.listing().keys() & set(_FILES)), Path(copy))
        yield Path(copy)


def _model_bytes(run: str) -> int | None:
    if is_remote(run):
        return Remote(run).size("best.keras")
    return file.stat().st_size if (file := Path(run, "best.keras")).exists() else None


def _validations(history: Path) -> tuple[int, list[dict[str, Any]]]:
    """How many epochs have ended, and the figures of those that were validated."""
    if not history.exists():
        return 0, []
    epochs, columns = read_history(history)
    if not {"val_AP", "val_AP50"} <= columns.keys():
        return len(epochs), []
    rows = zip(*(v.tolist() for v in (epochs, columns["val_AP"], columns["val_AP50"])), strict=True)
    points = [{"epoch": epoch, "AP": ap, "AP50": ap50} for epoch, ap, ap50 in rows]
    return len(epochs), [point for point in points if np.isfinite(point["AP"])]


def _draw(summaries: Sequence[dict[str, Any]], file: Path) -> None:
    from kdet.pipelines.scoring.report.charts import runs_chart

    curves = {s["run"]: {point["epoch"]: point["AP"] for point in s["curve"]} for s in summaries}
    with replacing(file) as place:
        place.write_bytes(runs_chart(curves, file.suffix[1:].lower()))
