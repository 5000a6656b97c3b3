"""Annotation readers. Each has `recognises(path)` and `read(...)`, and gives the same records."""

from pathlib import Path

from kdet.errors import InputError
from kdet.pipelines.formats import coco, voc, yolo
from kdet.pipelines.formats.dataset import Dataset
from kdet.pipelines.formats.records import Notes
from kdet.reading import StrPath

READERS = {"YOLO": yolo, "VOC": voc, "COCO": coco}


def load_dataset(data: Dataset | StrPath, need_images: bool = True) -> Dataset:
    """Read the VOC, COCO or YOLO dataset at a path. A `Dataset` passes through.

    Without `need_images`, a COCO file is read even if its images are absent.
    """
    if isinstance(data, Dataset):
        return data
    path = Path(data)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    name = next((name for name, reader in READERS.items() if reader.recognises(path)), None)
    if name is None:
        raise InputError(
            f"{path}: not a dataset that kdet knows. Expected a data.yaml (YOLO), "
            "Annotations/*.xml beside JPEGImages (VOC), or JSON annotations (COCO)"
        )
    notes = Notes()
    dataset = Dataset.from_annotations(path, name, READERS[name].read(path, notes, need_images))
    if need_images:
        trained = {record.path for record in dataset.splits["train"]}
        for record in dataset.splits["val"]:
            notes.add("Images in both train and val", record.path, record.path in trained)
    notes.report()
    return dataset
