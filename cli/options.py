"""Option types that several commands share."""

import click


def image_size(text: str) -> int | tuple[int, int]:
    height, cross, width = text.lower().partition("x")
    try:
        return (int(height), int(width)) if cross else int(height)
    except ValueError:
        raise ValueError(f"{text!r} is neither N nor HEIGHTxWIDTH") from None


max_detections = click.option(
    "--max-detections", type=click.IntRange(1), help="In one image or tile. [default: the model's]"
)
iou = click.option(
    "--iou",
    type=click.FloatRange(0, 1),
    help="The overlap above which NMS drops the weaker box. [default: the model's]",
)
batch_size = click.option(
    "--batch-size",
    type=click.IntRange(1),
    help="Pictures that run at once. [default: 8, up to 32 on a large GPU]",
)
precision = click.option(
    "--precision",
    type=click.Choice(["auto", "float32", "mixed_bfloat16", "mixed_float16"]),
    help="auto is this machine's fastest, and float32 in an export. [default: the model's]",
)
