import csv
from importlib.resources import files

import click

from kdet.cli.console import print_table, start_tensorflow

PURPOSES = {
    "nano": "phones and small boards",
    "small": "training on a laptop",
    "large": "the best accuracy",
    "paper": "the paper's method, on a GPU",
}
HEADINGS = ("model", "preset", "backbone", "px", "MB", "ms", "for", "box loss", "network")


@click.command()
def models() -> None:
    """List the detectors, their presets and the backbones."""
    start_tensorflow()
    from kdet.detectors.catalog import MODELS
    from kdet.networks.backbones.table import NETWORKS
    from kdet.networks.darknet.backbones import DARKNETS

    # benchmarks/presets.py writes this file.
    lines = files("kdet.cli").joinpath("presets.csv").read_text().splitlines()
    measured = {(model, name): figures for model, name, *figures in csv.reader(lines)}
    rows: list[tuple[str, ...]] = [HEADINGS]
    for model, presets in MODELS.items():
        for name, preset in presets.items():
            sizes = (str(preset.image_size), *measured[model, name])
            about = (PURPOSES[name], preset.box_loss, preset.summary)
            rows.append((model, name, preset.backbone, *sizes, *about))
    print_table(rows)
    click.echo("\nMB is the weights' size, and ms one prediction on one AMD EPYC core.")
    click.echo(f"backbones: {', '.join(NETWORKS)}; for YOLO also {', '.join(DARKNETS)}")
