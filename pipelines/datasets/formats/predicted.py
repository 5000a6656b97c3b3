"""What `kdet predict` leaves in a folder, as far as the readers of datasets must know it."""

import re
from pathlib import Path

from kdet.pipelines.datasets.formats.layout import subfolders
from kdet.storage.reading import FileError

OUTPUT_MARK = ".kdet-predictions"  # in a folder that `kdet predict` made
TABLE_START = '\ufeff"image","frame","time",'.encode()  # of its CSV files, which are no labels


def sole_dataset(folder: Path) -> Path | None:
    """The dataset in a folder of predictions, if it has a folder of its own there."""
    if not (folder / OUTPUT_MARK).exists():
        return None
    found = [
        inner
        for inner in subfolders(folder)
        if re.fullmatch(r"(voc|coco|yolo)(-\d+)?", inner.name) and (inner / OUTPUT_MARK).exists()
    ]
    own = list(folder.glob("data.yaml"))  # of YOLO labels in the folder itself
    if len(choices := own + found) > 1:  # the user may have corrected any of them
        raise FileError(folder, f"holds several datasets; pass {' or '.join(map(str, choices))}")
    return found[0] if found and not (folder / "labels").exists() else None
