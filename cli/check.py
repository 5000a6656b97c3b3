import json
from collections import Counter
from pathlib import Path
from typing import Any

import click

from kdet.cli.console import print_table, printable, start_tensorflow
from kdet.cli.datasets import (
    classes_option,
    data_option,
    images_option,
    paths_argument,
    prepare_to_read,
    val_data_option,
)
from kdet.cli.options import image_size

_COUNTS = {
    "images": "images",
    "background": "without objects",
    "most_boxes": "most boxes in one",
    "boxes": "boxes",
}


@click.command()
@paths_argument
@data_option
@val_data_option
@images_option
@classes_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--draw", type=Path, metavar="DIR", help="Save augmented training pictures here.")
@click.option("--samples", type=click.IntRange(1), default=16, help="To draw.")
@click.option("--model", metavar="NAME", help="Check this detector's anchors, and draw for it.")
@click.option(
    "--preset", type=click.Choice(["nano", "small", "paper", "large"]), help="As in `kdet train`."
)
@click.option("--image-size", type=image_size, metavar="N|HxW", help="As in `kdet train`.")
@click.option("--config", metavar="YAML", help="As in `kdet train`.")
def check(
    paths: tuple[str, ...],
    data: tuple[str, ...],
    as_json: bool,
    draw: Path | None,
    samples: int,
    **settings: Any,
) -> None:
    """Describe a dataset and list its problems. Fails only if training would."""
    options = {key: settings.pop(key) for key in ("val_data", "images", "classes")}
    with_model = draw is not None or any(settings.values())
    if with_model:
        start_tensorflow()
    request = prepare_to_read(**_with_config(settings["config"], paths + data, options))
    from kdet.pipelines.datasets.check import check_dataset
    from kdet.pipelines.datasets.loading import inspect_dataset

    if draw is not None and request.holds(draw):
        raise click.ClickException(f"{draw}: lies in the dataset, which the pictures would join")
    dataset = inspect_dataset(request)
    report = check_dataset(dataset)
    fatal = [problem for problem in report["problems"] if problem["fatal"]]
    if with_model and not fatal:
        from kdet.pipelines.training.preview import anchor_coverage, draw_samples, untrained_model

        model = untrained_model(dataset, **settings)
        report["model_anchors"] = anchor_coverage(model, dataset)
        if draw is not None:
            draw_samples(model, dataset, draw, samples)
            click.echo(f"Saved {samples} pictures in {draw}", err=True)
    if as_json:
        click.echo(json.dumps(report))
    else:
        _print_problems(report["problems"])
        _print_summary(dataset.name, dataset.format, report)
    if fatal:
        more = f" (and {len(fatal) - 1} more)" if len(fatal) > 1 else ""
        raise click.ClickException(f"training would be refused: {_line(fatal[0])}{more}")


def _with_config(
    file: str | None, data: tuple[str, ...], options: dict[str, Any]
) -> dict[str, Any]:
    """The settings that say what to read, as training would have them."""
    given = {"data": data, **options}
    if file is None:
        return given
    from kdet.pipelines.training.settings import given_settings

    settings = given_settings(file, {key: value or None for key, value in given.items()})
    return {key: settings.get(key) for key in given}


def _line(problem: dict[str, Any]) -> str:
    line = f", line {problem['line']}" if problem["line"] else ""
    return printable(f"{problem['file']}{line}: {problem['message']}")


def _print_problems(problems: list[dict[str, Any]]) -> None:
    for problem in sorted(problems, key=lambda problem: (problem["fatal"], problem["kind"])):
        click.echo(f"{'error' if problem['fatal'] else 'warning'}: {_line(problem)}")
    if problems:
        click.echo()


def _print_summary(path: str, format: str, report: dict[str, Any]) -> None:
    splits = report["splits"]
    click.echo(f"{printable(path)}: {format}, {len(report['classes'])} classes\n")
    rows = [["", *splits]]
    for key, heading in _COUNTS.items():
        rows.append([heading, *(str(split[key]) for split in splits.values())])
    for name in report["classes"]:
        rows.append([f"  {printable(name)}", *(str(s["per_class"][name]) for s in splits.values())])
    print_table(rows)
    if divided := report["divided"]:
        message = "\nTraining divides {from} into {train} train and {val} val images."
        click.echo(message.format(**divided))
    if sizes := report["box_sizes"]:
        click.echo()
        sides = [[side, *map("{:g}".format, sizes[side].values())] for side in ("width", "height")]
        print_table([["box, px", *sizes["width"]], *sides])
        click.echo("{small} small, {medium} medium and {large} large boxes\n".format(**sizes))
        fit = "match {recall:.1%} of the boxes, mean IoU {mean_iou:.2f}"
        anchors = report["anchors"]
        click.echo(f"{len(anchors['sizes'])} anchors fitted to the data {fit.format(**anchors)}")
        if own := report.get("model_anchors"):
            click.echo(f"The default anchors of {own['model']} {fit.format(**own)}")
    click.echo(f"{report['shared_images']} images are shared between splits\n")
    kinds = Counter(problem["kind"] for problem in report["problems"])
    click.echo("\n".join(f"{kind}: {n}" for kind, n in kinds.items()) or "No problems found")
