"""One self-contained HTML page that shows how good a model is and where it fails."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kdet.evaluation.mistakes import Analysis, analyse
from kdet.evaluation.names import pair_names
from kdet.evaluation.types import Detections
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.datasets.records import Record
from kdet.storage.atomic import replacing
from kdet.storage.paths import local_output, unused_path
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

    def labelled(self) -> np.ndarray:
        """For each class, whether the dataset has it, and so can tell a right detection of it."""
        return np.array(pair_names(self.class_names, self.dataset.class_names)) >= 0

    def analysis(self) -> Analysis:
        labelled = self.labelled()
        detections = [found.select(labelled[found.labels]) for found in self.detections]
        return analyse([record.truth for record in self.records], detections, len(labelled))


def check_report_folder(folder: StrPath | None) -> None:
    """Refuse before the evaluation what would fail after it."""
    if folder is not None:
        path = local_output(folder)
        nearest = next(p for p in (path, *path.parents) if p.exists())
        if not nearest.is_dir():
            raise FileError(nearest, "not a folder; the report is written into one")


def write_report(
    evaluation: Evaluation, folder: StrPath, title: str, run: Path | None = None
) -> Path:
    """Write report.html, numbered if that is taken. `run` is a folder with a history.csv."""
    from kdet.pipelines.scoring.report.page import render

    page = render(evaluation, title, run)
    path = unused_path(Path(folder, "report.html"))
    with replacing(path) as place:
        place.write_text(page, encoding="utf-8", errors="replace")  # a file name may be any bytes
    return path
