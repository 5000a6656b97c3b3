import json
from collections import Counter
from itertools import chain
from pathlib import Path

import click

from kdet.cli import options
from kdet.cli.console import start_tensorflow


@click.command()
@click.argument("model")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--score", type=click.FloatRange(0, 1), default=0.3, help="Lowest to report.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each image.")
@click.option(
    "--format",
    "formats",
    type=click.Choice(["jsonl", "coco", "yolo"]),
    multiple=True,
    help="What to write to DIR; may be repeated. [default: jsonl]",
)
@click.option("--no-pictures", is_flag=True, help="Do not draw the boxes.")
@options.max_detections
@options.precision
@options.batch_size
@click.option(
    "--out",
    type=Path,
    metavar="DIR",
    help="For pictures and results. [default: runs/predict; nothing with --json alone]",
)
def predict(
    model: str,
    paths: list[str],
    score: float,
    as_json: bool,
    formats: list[str],
    no_pictures: bool,
    max_detections: int | None,
    precision: str | None,
    batch_size: int | None,
    out: Path | None,
) -> None:
    """Find objects with MODEL in images, videos, folders or patterns such as 'photos/**/*.jpg'."""
    start_tensorflow()
    from kdet.pipelines.inference.opening import adjusted, open_model
    from kdet.pipelines.inference.outputs import FORMATS, output_folder, saving_pictures
    from kdet.pipelines.inference.predict import predictions_of
    from kdet.pipelines.inference.sources import expand
    from kdet.storage.paths import unused_path

    pictures = expand(paths)
    if len(pictures) > 1:  # the shell may have expanded a pattern
        pictures = [picture._replace(optional=True) for picture in pictures]
    detector = open_model(adjusted(model, max_detections, precision))
    predictions = predictions_of(detector, pictures, score, batch_size)
    # Make the first prediction before any folder, so that a failure leaves no files behind.
    predictions = chain([next(predictions)], predictions)
    if out is not None or formats or not as_json:
        out = output_folder(out or unused_path(Path("runs", "predict")))
        if not no_pictures:
            predictions = saving_pictures(predictions, out)
        for name in dict.fromkeys(formats or ["jsonl"]):
            predictions = FORMATS[name](predictions, out, detector.class_names)
    for prediction in predictions:
        if as_json:
            click.echo(json.dumps(prediction.to_json()))
        else:
            counts = Counter(prediction.class_names).most_common()
            found = ", ".join(f"{count} {name}" for name, count in counts)
            frame = "" if prediction.frame is None else f", frame {prediction.frame}"
            image = click.format_filename(str(prediction.image))
            click.echo(f"{image}{frame}: {found or 'nothing'}")
