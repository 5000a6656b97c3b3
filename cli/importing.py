from pathlib import Path

import click

from kdet.cli.console import start_tensorflow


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
@click.option("--out", required=True, type=Path, metavar="MODEL.keras", help="A new file.")
def darknet(cfg: str, weights: str, names: str | None, resize: str | None, out: Path) -> None:
    """Read Darknet's CFG and WEIGHTS files."""
    if out.suffix != ".keras" or out.exists():
        raise click.ClickException(f"{out}: --out must be a .keras file that does not exist yet")
    start_tensorflow()
    from kdet.weights.darknet import import_darknet

    model = import_darknet(cfg, weights, names, resize)
    out.parent.mkdir(parents=True, exist_ok=True)
    model.save(out)
    size = "{}x{} px".format(*model.image_size)
    click.echo(f"{out}: {model.name}, {len(model.class_names)} classes, {size}, {model.resize}")
