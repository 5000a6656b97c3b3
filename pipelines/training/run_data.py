"""Telling whether a dataset is still the one that a run began with. It may have moved."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from kdet.errors import InputError
from kdet.pipelines.datasets.dataset import Dataset, image_key
from kdet.pipelines.datasets.records import UNSPLIT, Record
from kdet.pipelines.feeding.feed import Feed
from kdet.pipelines.images.pillow_files import upright_size
from kdet.pipelines.training.run_folder import RunFolder
from kdet.storage.atomic import replacing
from kdet.storage.reading import read_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of the list of images


def note_images(folder: RunFolder, dataset: Dataset, feed: Feed) -> None:
    listing = {name: [*map(_key, dataset.split(name))] for name in ("train", "val")}
    unused = {*map(_key, dataset.splits["train"])} - {*listing["train"]}  # copies of val images
    fed = _digest(feed.records, dataset.class_names)
    content = {"format_version": FORMAT_VERSION, "fed": fed, "unused": sorted(unused), **listing}
    with replacing(folder.images) as place:
        place.write_text(json.dumps(content))


def split_as_noted(folder: RunFolder, dataset: Dataset) -> Dataset:
    """The dataset with the run's own split. Validation images may have been removed since."""
    if not folder.images.exists():  # the run is from before that list, and from its split
        return dataset.with_name_split()
    noted, splits = read_json(folder.images), dict(dataset.splits)
    known = {*noted["train"], *noted["val"], *noted["unused"]}
    for name in ("train", "val"):
        pool = dataset.splits[UNSPLIT if dataset.divided else name]
        keys, wanted = [*map(_key, pool)], set(noted[name])
        if not known.issuperset(keys):
            raise _changed(folder, dataset)
        splits[name] = [record for record, key in zip(pool, keys, strict=True) if key in wanted]
    if gone := len(noted["val"]) - len(splits["val"]):
        log.warning("Validation images that are gone since the run began: %d", gone)
    return replace(dataset, splits=splits)


def check_training_images(folder: RunFolder, dataset: Dataset, feed: Feed) -> None:
    if folder.images.exists():
        records, expected = feed.records, read_json(folder.images)["fed"]
    else:
        records, expected = [*feed.records, *dataset.split("val")], folder.data_digest.read_text()
    if _digest(records, dataset.class_names) != expected:
        raise _changed(folder, dataset)


def content_digest(dataset: Dataset) -> str:
    """Of the classes, images and labels, however kdet divides them."""
    names = [dataset.divided] if dataset.divided else ["train", "val"]
    keys = [sorted(map(_key, dataset.stated[name])) for name in names]
    return _digest([], [*dataset.class_names, json.dumps(keys)])


def with_present_val(dataset: Dataset) -> Dataset:
    """Without the validation images that were removed or resized after it was read."""

    def is_present(record: Record) -> bool:
        try:
            return upright_size(record.path) == record.size
        except InputError:
            return False

    val = dataset.split("val")
    if not (gone := {record.path for record in val if not is_present(record)}):
        return dataset
    log.warning("Validation images that were removed or resized during the run: %d", len(gone))
    splits, stated = (
        {name: [r for r in records if r.path not in gone] for name, records in sets.items()}
        for sets in (dataset.splits, dataset.stated)
    )
    return replace(dataset, splits=splits, stated=stated)


def _changed(folder: RunFolder, dataset: Dataset) -> InputError:
    return InputError(
        f"{folder.location}: cannot resume, because the images or labels of {dataset.name} are "
        "not those that the run began with. Put them back, or start a new run with this one's "
        "last.keras as --weights"
    )


def _key(record: Record) -> str:
    """It does not touch the file, which may be gone by the end of a run."""
    return _digest([record], identify=lambda _: ascii(record.path.name))[:16]


def _digest(
    records: Iterable[Record],
    names: Sequence[str] = (),
    identify: Callable[[Record], str] = image_key,
) -> str:
    digest = hashlib.blake2b(repr(names).encode(errors="replace"), digest_size=16)
    for record in records:
        truth = record.truth
        digest.update(f"{identify(record)} {record.digest} {record.image_label}".encode())
        for column in (truth.boxes, truth.labels, truth.crowd, truth.difficult):
            digest.update(column.astype("<f4").tobytes())
    return digest.hexdigest()
