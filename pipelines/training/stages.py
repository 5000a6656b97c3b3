"""Training recipes: one stage, R-CNN's three, or Faster R-CNN's four."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from kdet.backend import compiling
from kdet.detectors.base import Detector
from kdet.evaluation.types import box_areas
from kdet.factory import load_model
from kdet.pipelines.datasets.records import Record
from kdet.pipelines.feeding.batches import batches, feed_for
from kdet.pipelines.feeding.feed import Feed
from kdet.pipelines.feeding.proposals import collected
from kdet.pipelines.training.linear_heads import fit_linear_heads
from kdet.pipelines.training.loop.fitting import Fitting
from kdet.pipelines.training.run_folder import save_as

log = logging.getLogger(__name__)

HEAD = ("head", "class_logits", "box_deltas")


def train_rcnn(run: Fitting, model: Detector, training: Feed) -> None:
    log.info("Stage 1 of 3: softmax fine-tuning")
    run.fit(model, training)
    with run.cluster.led_by_chief():
        if run.cluster.is_chief:
            log.info("Stages 2 and 3: SVMs and box regression")
            best = load_model(run.folder.path)
            fit_linear_heads(best, run.dataset, scratch=run.folder.path)
            save_as(best, run.folder.path, "last.keras", "best.keras")


def train_alternating(run: Fitting, model: Detector, training: Feed) -> None:
    """`model` keeps its starting weights, which the first two steps each begin from."""
    batches(run.dataset, "val", model)  # a fault in it should not wait for the last step
    log.info("Step 1 of 4: the RPN")
    first = _copy(model, frozen=HEAD)
    run.fit(first, training, stage=1)

    log.info("Step 2 of 4: a separate detector on those proposals")
    second = _copy(model, frozen=("rpn",))
    proposer = partial(_rpn_proposals, first, run.rows_at_once)
    run.fit(second, feed_for(run.dataset, "train", model, proposer=proposer), stage=2)

    log.info("Step 3 of 4: a new RPN on that detector's frozen trunk")
    third = _copy(model, frozen=("trunk", *HEAD), weights=second)
    run.fit(third, training, stage=3)

    log.info("Step 4 of 4: the head on the new proposals")
    run.fit(_copy(model, frozen=("trunk", "rpn"), weights=third), training, saved_as=model)


# By the names in a preset's `recipes`.
RECIPES: dict[str, Callable[[Fitting, Detector, Feed], None]] = {
    "one stage": Fitting.fit,
    "linear heads": train_rcnn,
    "alternating": train_alternating,
}


def _copy(model: Detector, frozen: Sequence[str], weights: Detector | None = None) -> Detector:
    copy = model.rebuilt()
    copy.network.set_weights((weights or model).network.get_weights())
    for name in frozen:
        copy.network.get_layer(name).trainable = False
    return copy


def _rpn_proposals(model: Detector, batch_size: int, records: Sequence[Record]) -> list[np.ndarray]:
    def found() -> Iterator[np.ndarray]:
        sizes = (record.size for record in records)
        feed = Feed(records, model.image_size, model.resize, bit_depth=model.bit_depth)
        for x, y in feed.in_order(batch_size):
            proposals = compiling.run(model.proposals, x.numpy())
            for boxes, extent in zip(proposals, y["extent"].numpy(), strict=True):
                scale = np.tile((next(sizes) / extent)[::-1], 2).astype("float32")
                yield boxes[box_areas(boxes) > 0] * scale

    return collected(found(), records, "The RPN on train")
