"""Each epoch's figures, in a CSV file and for TensorBoard."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from kdet.storage.atomic import replacing


class History:
    """Of one stage."""

    def __init__(self, folder: Path, stage: int) -> None:
        self.file = folder / (f"history-stage{stage}.csv" if stage else "history.csv")
        self.logs = folder / "logs" / (f"stage{stage}" if stage else "")
        self.writers: dict[str, Any] = {}

    def write_table(self, rows: list[dict[str, float]]) -> None:
        """`rows` are all so far. The file is written whole, so that a resumed run repeats none."""
        with replacing(self.file) as place, place.open("w", newline="") as file:
            writer = csv.DictWriter(file, ["epoch", *sorted(set().union(*rows))], restval="NA")
            writer.writeheader()
            writer.writerows({"epoch": number, **row} for number, row in enumerate(rows, 1))

    def write(self, rows: list[dict[str, float]], rate: Callable[[], Any]) -> None:
        """The table, and its last row for TensorBoard."""
        self.write_table(rows)
        with tf.device("CPU"):
            figures = {**rows[-1], "learning_rate": float(rate())}
            for name, value in figures.items():
                part = "validation" if name.startswith("val_") else "train"
                if part not in self.writers:
                    self.writers[part] = tf.summary.create_file_writer(str(self.logs / part))
                with self.writers[part].as_default():
                    tf.summary.scalar(f"epoch_{name.removeprefix('val_')}", value, len(rows))
            for events in self.writers.values():
                events.flush()

    def close(self) -> None:
        for events in self.writers.values():
            events.close()
