import click

from kdet.cli import options
from kdet.cli.console import start_tensorflow


@click.command()
@click.argument("model")
@click.option("--out", required=True, metavar="DIR", help="Gets the next numbered version folder.")
@click.option(
    "--format",
    type=click.Choice(["savedmodel", "darknet"]),
    default="savedmodel",
    show_default=True,
)
@options.max_detections
def export(model: str, out: str, format: str, max_detections: int | None) -> None:
    """Write MODEL as a SavedModel from encoded images to final boxes, or as Darknet files."""
    start_tensorflow()
    from kdet.factory import load_model
    from kdet.pipelines.export import export

    detector = load_model(model)
    if max_detections:
        detector.keep_up_to(max_detections)
    click.echo(export(detector, out, format))
