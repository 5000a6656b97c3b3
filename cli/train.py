import time
from typing import Any

import click

from kdet.cli.console import print_metrics, start_tensorflow
from kdet.cli.datasets import classes_option, data_option, images_option, val_data_option
from kdet.cli.options import image_size


@click.command()
@click.option(
    "--model",
    metavar="NAME",
    help="A detector; see `kdet models`. [default: the small retinanet]",
)
@data_option
@val_data_option
@images_option
@classes_option
@click.option(
    "--preset",
    type=click.Choice(["nano", "small", "paper", "large"]),
    help="nano and large are for retinanet. [default: paper, given --model and --data]",
)
@click.option("--backbone", metavar="NAME", help="Replaces the preset's; see `kdet models`.")
@click.option(
    "--weights",
    metavar="FILE",
    help="imagenet, coco, none, a backbone file or a .keras model. [default: imagenet]",
)
@click.option(
    "--image-size",
    type=image_size,
    metavar="N|HxW",
    help="Mostly multiples of 32. [default: the preset's longer side, shaped to the data]",
)
@click.option(
    "--tile",
    type=image_size,
    metavar="N|HxW",
    help="Work on pieces of this size, for small objects in large images; 0 for none.",
)
@click.option(
    "--max-detections", type=int, help="In one image or tile. [default: 100, more for fuller data]"
)
@click.option("--epochs", type=int, help="[default: 30, more for a small dataset or from scratch]")
@click.option("--minutes", type=float, help="Fit the whole run into this time, report included.")
@click.option("--batch-size", type=int, help="Images in one update. [default: 8 for each device]")
@click.option("--accumulate", type=int, metavar="N", help="Take each batch in N passes, to fit.")
@click.option("--learning-rate", type=float, help="Its peak. [default: the preset's]")
@click.option("--seed", type=int, help="[default: 0]")
@click.option("--freeze", type=int, metavar="0-5", help="Backbone stages that are not trained.")
@click.option(
    "--alternating", is_flag=True, default=None, help="For Faster R-CNN: train in four steps."
)
@click.option("--tree", metavar="FILE", help="For yolo9000: a WordTree of the classes.")
@click.option("--image-labels", metavar="DIR", help="For yolo9000: a folder of images per class.")
@click.option("--config", metavar="YAML", help="These and further settings. Options win over it.")
@click.option("--out", metavar="DIR", help="A new or empty folder. [default: runs/MODEL]")
@click.option("--resume", is_flag=True, help="Go on with the run in --out, or the latest in runs/.")
def train(**options: Any) -> None:
    """Train a detector, and keep its best and last model. Without --data, on built-in shapes."""
    began = time.monotonic()
    start_tensorflow()
    from kdet.pipelines.training.train import train

    given = {key: value for key, value in options.items() if value not in (None, ())}
    run = train(began=began, **given)
    print_metrics(run.metrics)
