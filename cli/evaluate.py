import json

import click

from kdet.cli import options
from kdet.cli.console import print_metrics, start_runtime
from kdet.cli.datasets import classes_option, data_option, images_option, prepare_to_read


@click.command("eval")
@click.argument("model", required=False)
@data_option
@images_option
@classes_option
@click.option("--detections", metavar="RESULTS.json", help="COCO results, in place of MODEL.")
@click.option(
    "--split",
    help="train, val, test, or all of a set that kdet divides. "
    "[default: val, or all of a lone val or test set]",
)
@click.option("--metric", type=click.Choice(["coco", "voc07", "voc"]), default="coco")
@click.option("--save-detections", metavar="FILE", help="Write MODEL's COCO results to a new file.")
@click.option("--report", metavar="DIR", help="Write report.html there: curves, errors, pictures.")
@options.max_detections
@options.iou
@options.precision
@options.batch_size
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def evaluate(
    model: str | None,
    data: tuple[str, ...],
    images: tuple[str, ...],
    classes: str | None,
    detections: str | None,
    split: str | None,
    metric: str,
    save_detections: str | None,
    report: str | None,
    max_detections: int | None,
    iou: float | None,
    precision: str | None,
    batch_size: int | None,
    as_json: bool,
) -> None:
    """Measure the average precision of MODEL: a .keras file, a run, an export or coco."""
    if detections is not None and model is None:
        for_models = {"--precision": precision, "--save-detections": save_detections, "--iou": iou}
        for option, value in for_models.items():
            if value is not None:
                raise click.UsageError(f"{option} needs MODEL.")
        request = prepare_to_read(data, images=images, classes=classes)
        from kdet.pipelines.scoring.saved_results import evaluate_results

        metrics = evaluate_results(detections, request, split, metric, report)
    elif model is not None and detections is None:
        started = start_runtime(model)
        request = prepare_to_read(data, images=images, classes=classes)
        from kdet.pipelines.inference.opening import adjusted
        from kdet.pipelines.scoring.evaluate import evaluate

        opened = adjusted(started, max_detections, precision, iou)
        metrics = evaluate(
            opened, request, split, metric, save_detections, report, model, batch_size
        )
    else:
        raise click.UsageError("Give either MODEL or --detections.")
    if as_json:
        click.echo(json.dumps(metrics))
    else:
        print_metrics(metrics)
