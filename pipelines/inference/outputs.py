"""Writing predictions as they stream past. Nothing is overwritten."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path

import numpy as np

from kdet.pipelines.datasets.formats.coco_results import result_rows
from kdet.pipelines.images.video import read_frames, video_writer
from kdet.pipelines.inference.predict import Prediction, new_file
from kdet.pipelines.inference.sources import OUTPUT_MARK
from kdet.storage.paths import unused_path

log = logging.getLogger(__name__)

Stream = Iterable[Prediction]


def output_folder(folder: Path) -> Path:
    """A new one is marked, so that a later run on the folder above does not read its pictures."""
    if not folder.is_dir():
        folder.mkdir(parents=True)
        (folder / OUTPUT_MARK).touch()
    return folder


def saving_pictures(predictions: Stream, folder: Path) -> Iterator[Prediction]:
    """A JPEG of each image and an MP4 of each video, with the boxes drawn."""
    starts = 0

    def file_of(prediction: Prediction) -> int:
        nonlocal starts
        starts += not prediction.frame
        return starts

    for _, group in groupby(predictions, file_of):
        first = next(group)
        if first.frame is None or not isinstance(video := first.image, Path):
            first.save_picture(folder)
            yield first
            continue
        with video_writer(new_file(folder, f"{first.name}.mp4"), video, first.size) as write:
            for prediction, pixels in zip(chain([first], group), read_frames(video), strict=False):
                write(np.asarray(prediction.draw(pixels)))
                yield prediction


def saving_jsonl(predictions: Stream, folder: Path, _: Sequence[str]) -> Iterator[Prediction]:
    with unused_path(folder / "detections.jsonl").open("x") as lines:
        for prediction in predictions:
            print(json.dumps(prediction.to_json()), file=lines)
            yield prediction
    log.info("Saved %s", lines.name)


def saving_coco(predictions: Stream, folder: Path, _: Sequence[str]) -> Iterator[Prediction]:
    """COCO results, with the ids that kdet gives a dataset that has none: stem and class index."""
    with unused_path(folder / "results.json").open("x") as file:
        file.write("[")
        separator = ""
        for found in predictions:
            for row in result_rows(found.stem, found.detections):
                file.write(separator + json.dumps(row))
                separator = ",\n"
            yield found
        file.write("]\n")
    log.info("Saved %s", file.name)


def saving_yolo(predictions: Stream, folder: Path, names: Sequence[str]) -> Iterator[Prediction]:
    """Label files without scores, so that they can be corrected and trained on."""
    (labels := unused_path(folder / "labels")).mkdir()
    listed = "".join(" ".join(name.splitlines()) + "\n" for name in names)
    (labels / "classes.txt").write_text(listed, encoding="utf-8")
    for found in predictions:
        boxes = found.boxes / (found.size[::-1] * 2)
        rows = np.column_stack(
            [found.labels, (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]
        )
        np.savetxt(new_file(labels, f"{found.stem}.txt"), rows, "%d" + " %.7f" * 4)
        yield found
    log.info("Saved %s", labels)


FORMATS = {"jsonl": saving_jsonl, "coco": saving_coco, "yolo": saving_yolo}
