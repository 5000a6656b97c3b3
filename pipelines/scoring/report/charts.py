"""Line charts: the report's, as SVG, and that of `kdet compare`."""

import io
import logging
from collections.abc import Mapping
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kdet.evaluation.mistakes import RECALLS, Curve
from kdet.pipelines.scoring.run_records import read_history
from kdet.storage.reading import FileError

log = logging.getLogger(__name__)

_STYLE = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#e6e8eb",
    "svg.hashsalt": "kdet",  # the same input gives the same page
    "text.parse_math": False,
}
_FRACTION = (0, 1.02)


def threshold_charts(curve: Curve) -> dict[str, bytes]:
    if not (best := curve.best()):
        return {}
    steps = np.linspace(curve.scores[-1], curve.scores[0], 200)
    steps = np.sort(np.append(steps, best["threshold"]))
    rows = np.searchsorted(-curve.scores, -steps, side="right") - 1
    lines = {"F1": curve.f1, "precision": curve.precision, "recall": curve.recall}
    lines = {name: values[rows] for name, values in lines.items()}
    return {
        "By score threshold": _chart("score threshold", steps, lines, best["threshold"]),
        "Precision and recall of all classes together": _chart(
            "recall", RECALLS, {"precision": curve.envelope()}, best["recall"]
        ),
    }


def training_charts(run: Path) -> dict[str, bytes]:
    """The losses of each stage of a run, and its validation AP."""
    charts = {}
    for path in [*sorted(run.glob("history-stage?.csv")), *run.glob("history.csv")]:
        try:
            epochs, columns = read_history(path)
        except FileError as error:
            log.warning("%s; the report leaves it out", error)
            continue
        # A part that a stage does not train has a loss of 0.
        trained = [k for k, v in columns.items() if k.endswith("loss") and np.nansum(v)]
        losses = {k: columns[k] for k in sorted(trained, key=len)}  # the total comes first
        aps = {k: v for k, v in columns.items() if k.startswith("val_AP")}
        stage = path.stem.removeprefix("history").replace("-stage", ", stage ")
        if losses:
            charts[f"Loss{stage}"] = _chart("epoch", epochs, losses, limits=(0, None))
        if aps:
            charts["Validation AP"] = _chart("epoch", epochs, aps)
    return charts


def runs_chart(curves: Mapping[str, Mapping[int, float]], format: str) -> bytes:
    """Each run's validation AP by epoch."""
    epochs = np.array(sorted(set().union(*curves.values())), int)
    lines = {
        name: np.array([curve.get(epoch, np.nan) for epoch in epochs.tolist()])
        for name, curve in curves.items()
    }
    return _chart("epoch", epochs, lines, limits=(0, None), upwards="validation AP", format=format)


def _chart(
    across: str,
    x: np.ndarray,
    lines: Mapping[str, np.ndarray],
    mark: float | None = None,
    limits: tuple[float, float | None] = _FRACTION,
    upwards: str = "",
    format: str = "svg",
) -> bytes:
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((5.4, 3.1))
        figure.subplots_adjust(0.13 if upwards else 0.1, 0.15, 0.98, 0.98)
        axes = figure.add_subplot(xlabel=across, ylabel=upwards)
        for name, y in lines.items():
            known = np.isfinite(y)
            axes.plot(x[known], y[known], ".-" if known.sum() <= 40 else "-", label=name)
        if mark is not None:
            axes.axvline(mark, color="#555", linestyle=":", label="best F1")
        if x.dtype.kind == "i":
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.set_ylim(*limits)
        axes.legend()
        picture = io.BytesIO()
        undated = {"Date": None} if format == "svg" else None
        figure.savefig(picture, format=format, dpi=200, metadata=undated)
    return picture.getvalue()
