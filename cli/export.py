from pathlib import Path

import click

from kdet.cli import options
from kdet.cli.console import print_table, start_tensorflow
from kdet.cli.datasets import classes_option, data_option, images_option, prepare_to_read
from kdet.pipelines.portable.formats import FORMAT_NAMES, PORTABLE


@click.command()
@click.argument("model")
@click.option(
    "--out",
    default="export",
    metavar="DIR",
    help="Gets the next numbered version folder. [default: export]",
)
@click.option("--format", type=click.Choice(FORMAT_NAMES), default="savedmodel")
@click.option(
    "--score",
    type=click.FloatRange(0, 1),
    help="Lowest to report. [default: the model's best, or else 0.3]",
)
@options.iou
@options.max_detections
@options.precision
@click.option(
    "--int8", is_flag=True, help="Quantise to 8 bits, for a far smaller file. Needs --data."
)
@data_option
@images_option
@classes_option
def export(
    model: str,
    out: str,
    format: str,
    score: float | None,
    iou: float | None,
    max_detections: int | None,
    precision: str | None,
    int8: bool,
    data: tuple[str, ...],
    images: tuple[str, ...],
    classes: str | None,
) -> None:
    """Write MODEL, with decoding and NMS inside, for TF Serving, LiteRT or ONNX, or for Darknet.

    MODEL is a .keras file, a run folder, or coco for a detector that knows COCO's classes.

    The train split of --data calibrates --int8, and its val split measures the export.
    """
    if format == "darknet" and (precision is not None or data):
        raise click.UsageError(f"Darknet files have no {'--precision' if precision else '--data'}.")
    if precision == "auto":  # an export may run on any machine
        precision = "float32"
    if format in PORTABLE and precision not in (None, "float32"):
        raise click.UsageError(f"--format {format} computes in float32, or with --int8 in int8.")
    start_tensorflow()
    from kdet.pipelines.datasets.loading import load_dataset
    from kdet.pipelines.exporting.export import check_options, export, exportable
    from kdet.pipelines.inference.opening import adjusted

    check_options(format, score, iou, int8, bool(data))
    detector = exportable(adjusted(model, max_detections, precision))
    if not data:
        click.echo(export(detector, out, format, score, iou))
        return
    from kdet.pipelines.scoring.comparison import compared

    dataset = load_dataset(prepare_to_read(data, images=images, classes=classes))

    def print_comparison(version: Path) -> None:
        names = ("model", f"{format}, int8" if int8 else format)
        rows = [
            (name, "-" if ap is None else f"{ap:.3f}", f"{milliseconds:.1f}", f"{size / 1e6:.1f}")
            for name, (ap, milliseconds, size) in zip(
                names, compared(detector, version, dataset), strict=True
            )
        ]
        print_table([("", "AP", "ms", "MB"), *rows])

    click.echo(export(detector, out, format, score, iou, int8, dataset, print_comparison))
