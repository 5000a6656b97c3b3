"""Detections with their scores: as lines of JSON, as COCO results, and for a spreadsheet."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kdet.pipelines.datasets.formats.coco_results import result_rows
from kdet.pipelines.inference.outputs.job import Job, Passed, Stream, growing

PLACE_COLUMNS = ("image", "frame", "time")
DETECTION_COLUMNS = ("class", "score", "x1", "y1", "x2", "y2")

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_KEPT = re.compile(
    rf"""
    ['\t\r\n].* | \s*[-=+@\uff0d\uff1d\uff0b\uff20].*
    | [\s.($]*\d[-\d\s.,:/%)e+]*([ap]m)?
    | {_MONTH}[-\s/.]*\d[-\d\s,/]* | \d+[-\s/.]*{_MONTH}[-\d\s/]*
    | true | false
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_PLAIN_NUMBER = re.compile(r"0|[1-9][0-9]{0,10}")  # which it shows as it was written


def saving_jsonl(predictions: Stream, job: Job) -> Passed:
    with growing(job.folder / "detections.jsonl", job.saved) as path, path.open("x") as lines:
        for prediction in predictions:
            print(json.dumps(prediction.to_json()), file=lines)
            yield prediction


def saving_coco_results(predictions: Stream, job: Job) -> Passed:
    """COCO results, with the ids that kdet gives a dataset that has none: stem and class index."""
    with growing(job.folder / "results.json", job.saved) as path, path.open("x") as file:
        file.write("[")
        separator = ""
        for found in predictions:
            for row in result_rows(found.stem, found.detections):
                file.write(separator + json.dumps(row))
                separator = ",\n"
            yield found
        file.write("]\n")


def saving_csv(predictions: Stream, job: Job) -> Passed:
    """A table with a row for each detection, and one of counts with a row for each picture."""
    own = [*PLACE_COLUMNS, "total"]
    headings = [f"{name} (class)" if name in own else as_text(name) for name in job.class_names]
    with (
        _table("counts.csv", [*own, *headings], job) as counts,
        _table("detections.csv", [*PLACE_COLUMNS, *DETECTION_COLUMNS], job) as detections,
    ):
        for found in predictions:
            line = found.to_json()
            place = [as_text(line["image"]), line.get("frame"), line.get("time")]
            for item in line["detections"]:
                detections.writerow([*place, as_text(item["label"]), item["score"], *item["box"]])
            numbers = Counter(found.class_names)
            counts.writerow([*place, numbers.total(), *(numbers[name] for name in job.class_names)])
            yield found


def as_text(text: str) -> str:
    """With an apostrophe first if a spreadsheet would not keep it as it is, or it has one."""
    if _NOT_KEPT.fullmatch(text) and not _PLAIN_NUMBER.fullmatch(text):
        return f"'{text}"
    return text


@contextmanager
def _table(name: str, headings: list[str], job: Job) -> Iterator[Any]:
    """Excel takes a file for UTF-8 only if it starts with a byte order mark."""
    with (
        growing(job.folder / name, job.saved) as path,
        path.open("x", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_STRINGS)
        writer.writerow(headings)
        yield writer
