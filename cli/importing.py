from pathlib import Path
from typing import Any

import click

from kdet.cli.console import start_tensorflow
from kdet.cli.options import image_size
from kdet.storage.atomic import replacing
from kdet.storage.paths import local_output


def _new_keras_file(_context: Any, _option: Any, out: Path) -> Path:
    if out.suffix != ".keras" or out.exists():
        raise click.ClickException(f"{out}: --out must be a .keras file that does not exist yet")
    return local_output(out)


_out = click.option(
    "--out",
    required=True,
    type=Path,
    callback=_new_keras_file,
    metavar="MODEL.keras",
    help="A new file.",
)


@click.group("import")
def import_model() -> None:
    """Convert another framework's model to a .keras file."""


@import_model.command()
@click.argument("cfg")
@click.argument("weights")
@click.option("--names", metavar="FILE", help="One class name on each line. [default: 0, 1, ...]")
@click.option(
    "--resize",
    type=click.Choice(["stretch", "letterbox"]),
    help="[default: stretch, unless the cfg has letter_box=1]",
)
@_out
def darknet(cfg: str, weights: str, names: str | None, resize: str | None, out: Path) -> None:
    """Read Darknet's CFG and WEIGHTS files."""
    start_tensorflow()
    from kdet.weights.darknet import import_darknet

    _save(import_darknet(cfg, weights, names, resize), out)


@import_model.command()
@click.argument("checkpoint")
@click.option(
    "--model", required=True, metavar="NAME", help="retinanet, faster-rcnn-fpn or ssd300."
)
@click.option(
    "--names", metavar="FILE", help="One class name on each line. [default: COCO's, or numbers]"
)
@click.option(
    "--image-size", type=image_size, metavar="N|HxW", help="[default: 1088; for SSD, 300]"
)
@click.option(
    "--norm-epsilon",
    type=click.FloatRange(0),
    help="Give 0 for a model fine-tuned from the COCO weights. [default: 0 for those; else 1e-5]",
)
@_out
def torchvision(out: Path, **options: Any) -> None:
    """Read a CHECKPOINT with the state_dict of a torchvision detector."""
    start_tensorflow()
    from kdet.weights.torchvision import import_torchvision

    _save(import_torchvision(**options), out)


def _save(model: Any, out: Path) -> None:
    with replacing(out) as place:
        model.save(place)
    size = "{}x{} px".format(*model.image_size)
    click.echo(f"{out}: {model.name}, {len(model.class_names)} classes, {size}, {model.resize}")
