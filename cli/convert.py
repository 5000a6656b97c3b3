import click

from kdet.cli.console import start_tensorflow
from kdet.cli.datasets import prepare_to_read, val_data_option


@click.command()
@click.argument("path")
@click.option(
    "--format",
    "--to",
    "format",
    required=True,
    type=click.Choice(["voc", "coco", "yolo", "tfrecord"], case_sensitive=False),
)
@click.option("--out", required=True, metavar="DIR", help="A new or empty folder, or its URL.")
@val_data_option
def convert(path: str, format: str, out: str, val_data: str | None) -> None:
    """Write a dataset in another format, with copies of its images."""
    if format == "tfrecord":
        start_tensorflow()
    prepare_to_read(path, val_data)
    from kdet.pipelines.datasets.convert import convert_dataset

    click.echo(convert_dataset(path, out, format, val_data))
