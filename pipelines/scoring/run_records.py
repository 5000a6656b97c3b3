"""What a run has noted about itself as it went: its history and the time that it took."""

import csv
from contextlib import suppress
from pathlib import Path

import numpy as np

from kdet.storage.reading import FileError, read_json, read_text, reading

TIME_FILE = "logs/time.json"


def read_history(path: Path) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Epochs from 1, and the other columns, with NaN where nothing was measured."""
    with reading(path, "training history", csv.Error):
        rows = list(csv.DictReader(read_text(path).splitlines()))
        epochs = np.array([int(row.pop("epoch")) for row in rows])
        if rows and epochs[0] == 0:  # as version 0.1.0 counted
            epochs += 1
        return epochs, {
            name: np.array([row[name].replace("NA", "") or "nan" for row in rows], float)
            for name in (rows[0] if rows else ())
        }


def read_time(run: Path) -> tuple[float | None, str | None]:
    """The seconds so far, and the latest device. Older runs have not noted them."""
    with suppress(FileError), reading(file := run / TIME_FILE, "note of the time"):
        note = read_json(file)
        return float(note["seconds"]), str(note["device"])
    return None, None
