"""What the commands that take a dataset share."""

import click

from kdet.cli.console import start_tensorflow

val_data_option = click.option(
    "--val-data", metavar="PATH", help="A separate validation set, in any format."
)


def prepare_to_read(*paths: str | None) -> None:
    """Start TensorFlow quietly if a dataset may need it."""
    from kdet.pipelines.datasets.formats import tfrecord
    from kdet.storage.remote import local_folder

    roots = [local_folder(path) for path in paths if path]
    places = (place for root in roots for place in (root, *root.glob("*/")))
    if any(map(tfrecord.find, places)):
        start_tensorflow()
