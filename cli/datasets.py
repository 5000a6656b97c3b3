"""What the commands that take a dataset share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from kdet.cli.console import start_tensorflow

if TYPE_CHECKING:
    from kdet.pipelines.datasets.joining.request import Request

paths_argument = click.argument("paths", nargs=-1, metavar="PATH...")
data_option = click.option(
    "--data", multiple=True, metavar="PATH", help="A dataset in any format. Repeat it to join more."
)
val_data_option = click.option(
    "--val-data", multiple=True, metavar="PATH", help="A separate validation set, in any format."
)
images_option = click.option(
    "--images", multiple=True, metavar="DIR", help="Where the images are, if not with the labels."
)
classes_option = click.option(
    "--classes",
    multiple=True,
    callback=lambda context, option, values: ",".join(values) or None,
    metavar="A,B=C,*",
    help="Keep class A, and rename B to C or merge it with C. A * keeps the others too.",
)


def prepare_to_read(data: str | Sequence[str] | None, **options: Any) -> "Request":
    """What the options ask for. TensorFlow is started quietly if a dataset may need it."""
    from kdet.pipelines.datasets.formats.standard import tfrecord
    from kdet.pipelines.datasets.joining.request import Request
    from kdet.pipelines.datasets.loading import local_path
    from kdet.storage.archives import unpacked

    if not data:
        raise click.UsageError("Give a dataset, with --data.")
    request = Request().updated(data, **options)
    roots = [unpacked(local_path(path)) for path in (*request.data, *request.val_data)]
    places = (place for root in roots for place in (root, *root.glob("*/")))
    if any(map(tfrecord.find, places)):
        start_tensorflow()
    return request
