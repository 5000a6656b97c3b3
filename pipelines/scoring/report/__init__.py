"""One self-contained HTML page that shows how good a model is and where it fails."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kdet.evaluation.types import Detections
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.records import Record
from kdet.storage.paths import unused_path
from kdet.storage.reading import FileError, StrPath


@dataclass(frozen=True)
class Evaluation:
    """The detections on a split, with their figures."""

    dataset: Dataset
    split: str
    records: Sequence[Record]
    detections: Sequence[Detections]
    class_names: Sequence[str]  # what the labels of both index
    metric: str
    metrics: dict[str, Any]


def check_report_folder(folder: StrPath | None) -> None:
    """Refuse before the evaluation what would fail after it."""
    if folder is not None:
        nearest = next(p for p in (Path(folder), *Path(folder).parents) if p.exists())
        if not nearest.is_dir():
            raise FileError(nearest, "not a folder; the report is written into one")


def write_report(
    evaluation: Evaluation, folder: StrPath, title: str, run: Path | None = None
) -> Path:
    """Write report.html, numbered if that is taken. `run` is a folder with a history.csv."""
    from kdet.pipelines.scoring.report.page import render

    page = render(evaluation, title, run)
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = unused_path(Path(folder, "report.html"))
    with path.open("x", encoding="utf-8", errors="replace") as file:  # a file name may be any bytes
        file.write(page)
    return path
