import json
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kdet.cli import options
from kdet.cli.console import start_runtime

if TYPE_CHECKING:
    from kdet.pipelines.inference.results import Prediction


@click.command()
@click.argument("model")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--score",
    type=click.FloatRange(0, 1),
    help="Lowest to report. [default: the model's best, or else 0.3]",
)
@options.iou
@click.option("--classes", multiple=True, metavar="A,B", help="Report only these. [default: all]")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each image.")
@click.option(
    "--format",
    "formats",
    type=click.Choice(["jsonl", "csv", "coco", "voc", "yolo"]),
    multiple=True,
    help="What to write to DIR; may be repeated. coco, voc and yolo give a dataset to correct "
    "and train on. [default: jsonl]",
)
@click.option("--no-pictures", is_flag=True, help="Neither draw nor copy pictures.")
@options.max_detections
@options.precision
@options.batch_size
@click.option(
    "--out",
    metavar="DIR",
    help="The folder or URL to write to. [default: runs/predict; nothing with --json alone]",
)
def predict(
    model: str,
    paths: list[str],
    score: float | None,
    iou: float | None,
    classes: list[str],
    as_json: bool,
    formats: list[str],
    no_pictures: bool,
    max_detections: int | None,
    precision: str | None,
    batch_size: int | None,
    out: str | None,
) -> None:
    """Find objects with MODEL in images, videos, folders or patterns such as 'photos/**/*.jpg'.

    MODEL is a .keras file, a run folder, an export, or coco for a detector that knows COCO's
    classes.

    PATH may also be one camera's number, such as 0, or a stream's URL. Ctrl-C ends it.
    """
    started = start_runtime(model)
    from kdet.pipelines.images.live import LiveSource
    from kdet.pipelines.inference.class_choice import chosen_labels
    from kdet.pipelines.inference.opening import adjusted, means_published, open_model
    from kdet.pipelines.inference.outputs.saving import saving
    from kdet.pipelines.inference.predict import predictions_of
    from kdet.pipelines.inference.published import real_classes
    from kdet.pipelines.inference.sources import expand, live_frames
    from kdet.storage.paths import unused_path

    live = LiveSource.named_by(paths[0]) if len(paths) == 1 else None
    pictures = [] if live else expand(paths)
    if len(pictures) > 1:  # the shell may have expanded a pattern
        pictures = [picture._replace(optional=True) for picture in pictures]
    detector = open_model(adjusted(started, max_detections, precision, iou))
    if not classes and means_published(model):
        classes = real_classes()
    sources = live_frames(live) if live else pictures
    predictions = predictions_of(detector, sources, score, batch_size, classes=classes or None)
    # Make the first prediction before any folder, so that a failure leaves no files behind.
    predictions = chain([next(predictions)], predictions)
    if live:
        click.get_current_context().with_resource(_on_interrupt(live.stop))
    if out is None and not formats and as_json:
        _print(predictions, as_json)
        return
    folder = out or unused_path(Path("runs", "predict"))
    names = [detector.class_names[label] for label in chosen_labels(detector, classes or None)]
    formats = formats or ["jsonl"]
    with saving(predictions, folder, formats, names, pictures, not no_pictures) as saved:
        _print(saved, as_json)


@contextmanager
def _on_interrupt(stop: Callable[[], None]) -> Iterator[None]:
    """A signal is how a live source ends, so its results are completed. A second one aborts."""

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        restore()
        stop()

    usual = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        restore()


def _print(predictions: Iterable["Prediction"], as_json: bool) -> None:
    for prediction in predictions:
        if as_json:
            click.echo(json.dumps(prediction.to_json()))
        else:
            click.echo(click.format_filename(prediction.summary()))
