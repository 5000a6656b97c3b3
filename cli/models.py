import click

from kdet.cli.console import print_table, start_tensorflow


@click.command()
def models() -> None:
    """List the detectors, their presets and the backbones."""
    start_tensorflow()
    from kdet.detectors.catalog import MODELS
    from kdet.networks.backbones.table import NETWORKS
    from kdet.networks.darknet.backbones import DARKNETS

    rows = [
        (model, name, preset.backbone, str(preset.image_size), preset.box_loss, preset.summary)
        for model, presets in MODELS.items()
        for name, preset in presets.items()
    ]
    print_table([("model", "preset", "backbone", "size", "box loss", "network"), *rows])
    click.echo(f"\nbackbones: {', '.join(NETWORKS)}; for YOLO also {', '.join(DARKNETS)}")
