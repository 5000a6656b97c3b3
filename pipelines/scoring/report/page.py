"""The report's tables, and filling in its template."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from kdet import __version__
from kdet.evaluation.mistakes import ERRORS, Analysis, Outcome
from kdet.pipelines.scoring.report import Evaluation
from kdet.pipelines.scoring.report.charts import threshold_charts, training_charts
from kdet.pipelines.scoring.report.pictures import illustrate

WORST_IMAGES = 12
MATRIX_CLASSES = 20
LISTED_CONFUSIONS = 15


def render(evaluation: Evaluation, title: str, run: Path | None) -> str:
    names, records, dataset = evaluation.class_names, evaluation.records, evaluation.dataset
    labelled, analysis = evaluation.labelled(), evaluation.analysis()
    findings, counts, confusions = analysis.findings, analysis.counts(), analysis.confusions()
    worst = [
        illustrate(records[n], findings.select(findings.images == n), names)
        | {"name": _short(records[n].path, dataset.path)}
        for n in analysis.worst_images(WORST_IMAGES)
    ]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return templates.get_template("page.html").render(
        vars(evaluation),
        title=title,
        version=__version__,
        data=" + ".join(
            Path(path).resolve().name for path in dataset.request.data or [dataset.path]
        ),
        Outcome=Outcome,
        errors=ERRORS,
        unlabelled=int((~labelled).sum()),
        objects=analysis.objects.sum(),
        detected=len(analysis.curve.scores),
        best=analysis.curve.best(),
        totals=counts.sum(axis=0),
        threshold_charts=threshold_charts(analysis.curve),
        training_charts=training_charts(run) if run else {},
        classes=_classes(analysis, counts, names, evaluation.metrics["per_class"]),
        matrix=_matrix(analysis.objects, counts, confusions),
        confusions=confusions[:LISTED_CONFUSIONS],
        worst=worst,
    )


def _classes(
    analysis: Analysis, counts: np.ndarray, names: Sequence[str], figures: dict[str, Any]
) -> list[dict[str, Any]]:
    """Rows for classes with objects, lowest AP first, then for classes that were only detected."""
    columns = zip(names, analysis.objects, analysis.class_curves, counts, strict=True)
    rows = [
        {
            "name": name,
            "objects": objects,
            **figures[name],
            "curve": " ".join(f"{n},{100 - p * 100:.0f}" for n, p in enumerate(curve.envelope())),
            "best": curve.best(),
            "counts": row,
        }
        for name, objects, curve, row in columns
        if objects or row[ERRORS].any()
    ]
    return sorted(rows, key=lambda row: (row["AP"] is None, row["AP"] or 0, -row["objects"]))


def _matrix(objects: np.ndarray, counts: np.ndarray, confusions: np.ndarray) -> dict[str, Any]:
    """The confusion matrix. Beyond the most confused classes, the rest share its last row."""
    errors = counts[:, ERRORS].sum(axis=1)
    present = (objects > 0) | (errors > 0)
    present[confusions[:, 0]] = True
    ranked = [*confusions[:, :2].ravel(), *np.argsort(-errors, kind="stable")]
    shown = sorted([label for label in dict.fromkeys(ranked) if present[label]][:MATRIX_CLASSES])
    size = len(shown) + int(present.sum() > len(shown))
    places = np.full(len(objects), len(shown))
    places[shown] = range(len(shown))
    members = (places == np.arange(size)[:, None]).astype(int)  # [size, classes]
    outcomes = members @ counts
    cells = np.diag(outcomes[:, Outcome.CORRECT])
    true, detected = places[confusions[:, :2]].T
    apart = true != detected  # confusions within the summed classes would pass for correct
    np.add.at(cells, (true[apart], detected[apart]), confusions[apart, 2])
    return {
        "labels": shown,
        "cells": cells,
        "outcomes": outcomes,
        "objects": members @ objects,
        "hidden": confusions[~apart, 2].sum(),
    }


def _short(path: Path, root: Path) -> str:
    """An image's path within the dataset. Reports get shared, so they leave out the full path."""
    return str(path.relative_to(root)) if path.is_relative_to(root) else path.name
