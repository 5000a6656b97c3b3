import click

from kdet.cli import options
from kdet.cli.console import start_tensorflow


@click.command()
@click.argument("model")
@click.option("--out", required=True, metavar="DIR", help="Gets the next numbered version folder.")
@click.option("--format", type=click.Choice(["savedmodel", "darknet"]), default="savedmodel")
@click.option(
    "--score",
    type=click.FloatRange(0, 1),
    help="Lowest to report. [default: the model's best threshold]",
)
@options.iou
@options.max_detections
@options.precision
def export(
    model: str,
    out: str,
    format: str,
    score: float | None,
    iou: float | None,
    max_detections: int | None,
    precision: str | None,
) -> None:
    """Write MODEL as a SavedModel from encoded images to final boxes, or as Darknet files."""
    if precision is not None and format == "darknet":
        raise click.UsageError("Darknet files have no --precision.")
    if precision == "auto":  # an export may run on any machine
        precision = "float32"
    start_tensorflow()
    from kdet.pipelines.exporting.export import export
    from kdet.pipelines.inference.opening import adjusted

    click.echo(export(adjusted(model, max_detections, precision), out, format, score, iou))
