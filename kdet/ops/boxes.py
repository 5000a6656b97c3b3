"""Areas and overlaps of boxes. Arguments broadcast over all axes but the last."""

from keras import ops

from kdet.ops.types import Tensor

EPSILON = 1e-12  # a floor under denominators, small enough for boxes given as image fractions


def corners(boxes: Tensor) -> list[Tensor]:
    """x1, y1, x2 and y2. Working on these keeps a short trailing axis out of big tensors."""
    return ops.unstack(boxes, num=4, axis=-1)


def centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x1, y1, x2, y2 = corners(boxes)
    return (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1


def area(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = corners(boxes)
    return ops.relu(x2 - x1) * ops.relu(y2 - y1)


def intersection(a: Tensor, b: Tensor) -> Tensor:
    ax1, ay1, ax2, ay2 = corners(a)
    bx1, by1, bx2, by2 = corners(b)
    width = ops.relu(ops.minimum(ax2, bx2) - ops.maximum(ax1, bx1))
    height = ops.relu(ops.minimum(ay2, by2) - ops.maximum(ay1, by1))
    return width * height


def enclosing_size(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Width and height of the smallest box around both."""
    ax1, ay1, ax2, ay2 = corners(a)
    bx1, by1, bx2, by2 = corners(b)
    width = ops.maximum(ax2, bx2) - ops.minimum(ax1, bx1)
    height = ops.maximum(ay2, by2) - ops.minimum(ay1, by1)
    return width, height


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return numerator / ops.maximum(denominator, EPSILON)


def iou_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    shared = intersection(a, b)
    union = area(a) + area(b) - shared
    return ratio(shared, union), union


def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """[..., M, 4] and [..., N, 4] give [..., M, N]."""
    return iou_and_union(a[..., :, None, :], b[..., None, :, :])[0]


def clip(boxes: Tensor, height: Tensor, width: Tensor) -> Tensor:
    limits = ops.stack([ops.cast(side, "float32") for side in (width, height, width, height)], -1)
    return ops.minimum(ops.relu(boxes), limits)
