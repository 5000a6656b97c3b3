"""The `kdet` command. Installed as `kdet.cli`.

Commands import what they need when they run, so that `--help` is instant.
"""

import click

import kdet
from kdet.cli.anchors import anchors
from kdet.cli.check import check
from kdet.cli.compare import compare
from kdet.cli.console import Commands
from kdet.cli.convert import convert
from kdet.cli.evaluate import evaluate
from kdet.cli.export import export
from kdet.cli.importing import import_model
from kdet.cli.models import models
from kdet.cli.predict import predict
from kdet.cli.train import train

_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100, "show_default": True}
_STEPS = (check, train, compare, evaluate, predict, export)  # in the order of use
_TOOLS = (models, convert, anchors, import_model)


@click.group(
    cls=Commands,
    commands=[*_STEPS, *_TOOLS],
    context_settings=_SETTINGS,
)
@click.version_option(kdet.__version__, prog_name="kdet")
def main() -> None:
    """Classic object detectors for TensorFlow and Keras 3."""
