from typing import Any

import click

from kdet.cli.console import start_tensorflow
from kdet.cli.datasets import (
    classes_option,
    data_option,
    images_option,
    paths_argument,
    prepare_to_read,
    val_data_option,
)


@click.command()
@paths_argument
@data_option
@click.option(
    "--format",
    "--to",
    "format",
    required=True,
    type=click.Choice(["voc", "coco", "yolo", "tfrecord"], case_sensitive=False),
)
@click.option("--out", required=True, metavar="DIR", help="A new or empty folder, or its URL.")
@val_data_option
@images_option
@classes_option
def convert(
    paths: tuple[str, ...], data: tuple[str, ...], format: str, out: str, **options: Any
) -> None:
    """Write a dataset, or several as one, in another format, with copies of its images."""
    if format == "tfrecord":
        start_tensorflow()
    request = prepare_to_read(paths + data, **options)
    from kdet.pipelines.datasets.convert import convert_dataset

    click.echo(convert_dataset(request, out, format))
