import json

import click

from kdet.cli.datasets import classes_option, images_option, paths_argument, prepare_to_read


@click.command()
@paths_argument
@images_option
@classes_option
@click.option("-k", "count", type=click.IntRange(1, 100), default=9)
@click.option("--image-size", type=click.IntRange(1), default=416)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def anchors(
    paths: tuple[str, ...],
    images: tuple[str, ...],
    classes: str | None,
    count: int,
    image_size: int,
    as_json: bool,
) -> None:
    """Fit K anchors to the training boxes of a dataset."""
    request = prepare_to_read(paths, images=images, classes=classes)
    from kdet.pipelines.datasets.anchor_check import find_anchors

    found = find_anchors(request, count, image_size)
    if as_json:
        click.echo(json.dumps(found))
        return
    for unit, size in ((f"pixels at {image_size}", 1), ("cells, for [region]", 32)):
        pairs = ",  ".join(f"{w / size:.4g},{h / size:.4g}" for w, h in found["anchors"])
        click.echo(f"width,height in {unit}: {pairs}")
    click.echo(f"mean IoU: {found['mean_iou']:.3f}")
    click.echo(f"recall at IoU 0.5: {found['recall']:.3f}")
