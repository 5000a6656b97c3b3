import json
from collections import Counter
from pathlib import Path

import click

from kdet.cli.console import start_tensorflow


@click.command()
@click.argument("model")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--score", type=click.FloatRange(0, 1), default=0.3, show_default=True, help="Lowest to report."
)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each image.")
@click.option(
    "--out",
    type=Path,
    metavar="DIR",
    help="For pictures and detections.jsonl. [default: runs/predict; nothing with --json]",
)
def predict(model: str, paths: list[str], score: float, as_json: bool, out: Path | None) -> None:
    """Find objects in images, or folders of them, with MODEL."""
    start_tensorflow()
    from kdet.pipelines.files import unused_path
    from kdet.pipelines.predict import saving, stream_predictions

    predictions = stream_predictions(model, paths, score)
    if out is not None or not as_json:
        predictions = saving(predictions, out or unused_path(Path("runs", "predict")))
    for prediction in predictions:
        if as_json:
            click.echo(json.dumps(prediction.to_json()))
        else:
            counts = Counter(prediction.class_names).most_common()
            found = ", ".join(f"{count} {name}" for name, count in counts)
            click.echo(f"{prediction.image}: {found or 'nothing'}")
