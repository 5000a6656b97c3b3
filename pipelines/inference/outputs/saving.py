"""The table of output formats, and writing predictions in them as they stream past."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from kdet.pipelines.datasets.formats.predicted import OUTPUT_MARK
from kdet.pipelines.datasets.formats.writers import check_voc_names
from kdet.pipelines.inference.outputs import prelabels, tables
from kdet.pipelines.inference.outputs.drawn import saving_pictures
from kdet.pipelines.inference.outputs.job import Job, Stream, marked
from kdet.pipelines.inference.sources import Picture
from kdet.storage.reading import StrPath
from kdet.storage.remote import writing_to

log = logging.getLogger(__name__)

FORMATS = {
    "jsonl": [tables.saving_jsonl],
    "csv": [tables.saving_csv],
    "coco": [tables.saving_coco_results, prelabels.saving_coco],
    "voc": [prelabels.saving_voc],
    "yolo": [prelabels.saving_yolo],
}
DATASET_FOLDERS = {"images", "labels", "coco", "voc", "yolo"}


@contextmanager
def saving(
    predictions: Stream,
    out: StrPath,
    formats: Sequence[str],
    class_names: list[str],
    pictures: Sequence[Picture],
    with_pictures: bool,
) -> Iterator[Stream]:
    """The same predictions, which are written to the folder or URL `out` as they are taken."""
    if "voc" in formats:
        check_voc_names(class_names)
    inputs = [picture.source for picture in pictures if isinstance(picture.source, Path)]
    with writing_to(out) as folder, ExitStack() as stack:
        job = Job(marked(folder), class_names, inputs, with_pictures, [])
        if with_pictures:
            drawn = marked(_place_to_draw(folder, formats, pictures))
            predictions = stack.enter_context(closing(saving_pictures(predictions, drawn)))
        # The last starts first, and YOLO's place depends on what the folder held before.
        for name in sorted(set(formats), key=list(FORMATS).index):
            for writer in FORMATS[name]:
                predictions = stack.enter_context(closing(writer(predictions, job)))
        yield predictions
    for path in job.saved:
        log.info("Saved %s/%s", str(out).rstrip("/"), path.relative_to(folder).as_posix())


def _place_to_draw(folder: Path, formats: Sequence[str], pictures: Sequence[Picture]) -> Path:
    """`folder` itself, unless drawn pictures would pass for a dataset's or join the user's own."""
    kept = {picture.folders[0] for picture in pictures if picture.folders}
    has_labels = "yolo" in formats or "voc" in formats or (folder / "labels").exists()
    is_users = not (folder / OUTPUT_MARK).exists()
    joins_others = is_users and any((folder / name).exists() for name in kept)
    if has_labels or joins_others or kept & DATASET_FOLDERS:
        return folder / "drawn"
    return folder
