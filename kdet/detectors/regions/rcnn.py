"""R-CNN (Girshick et al., 2014)."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import initializers, layers, ops

from kdet.detectors.base import Channels
from kdet.detectors.regions.base import RegionDetector, narrowed, output_layer
from kdet.detectors.regions.layers import WarpedCrops
from kdet.errors import InputError
from kdet.losses.multitask import MultiTaskLoss
from kdet.networks.backbones.stages import features_of
from kdet.networks.heads import dense_head
from kdet.ops.boxes import clip
from kdet.ops.coding import PLAIN_DELTAS
from kdet.ops.types import Batch, Tensor, split_inputs

RIDGE = "ridge"
MARGIN_SLOPE = 3.0  # a score is sigmoid(this * margin), so a margin of -1 is just under 0.05


class Fitted(layers.Layer):
    """Chooses the fitted heads' scores and deltas while `is_set`, and else the softmax's scores.

    A training step changes the features that they were fitted to, so it clears the flag.
    """

    def build(self, *_: Any) -> None:
        self.is_set = self.add_weight((), "zeros", trainable=False, name="is_set", autocast=False)

    def call(self, outputs: list[Tensor], training: bool = False) -> dict[str, Tensor]:
        if training:
            self.is_set.assign(0.0)
        logits, margins, deltas = (ops.cast(rows, "float32") for rows in outputs)
        fitted = self.is_set > 0
        scores = ops.where(fitted, ops.sigmoid(MARGIN_SLOPE * margins), ops.softmax(logits)[:, 1:])
        return {"scores": scores, "box_deltas": deltas * ops.cast(fitted, deltas.dtype)}


@keras.saving.register_keras_serializable("kdet")
class RCNN(RegionDetector):
    """A classifier on a warped crop of each given proposal. Defaults are the paper's.

    `fit` is the first stage, softmax fine-tuning. `kdet.fit_linear_heads` then fills the layers
    "svm" and "box_deltas", and until it has, the softmax scores the proposals as they are.

    Args:
        backbone: Gives the map `level`, which stands for pool5.
        crop_size: Default: 227 for AlexNet, else 224.
        width: Channels in that map, at most.
        head_width: Units in fc6 and fc7.
        dropout: After each of them.
        search_size: The longer side at which selective search sees a picture.
        **kwargs: See `RegionDetector` and `Detector`.
    """

    saved_settings = (
        *RegionDetector.saved_settings,
        *("level", "crop_size", "width", "head_width", "dropout", "search_size"),
    )
    loss_names = ("class_loss",)
    coder = PLAIN_DELTAS
    regions_at_once = 32

    def __init__(
        self,
        class_names: Sequence[str],
        backbone: keras.Model,
        loss: MultiTaskLoss | None = None,
        level: str = "C5",
        crop_size: int | None = None,
        width: int = 512,
        head_width: int = 4096,
        dropout: float = 0.5,
        search_size: int = 500,
        **kwargs: Any,
    ) -> None:
        crop_size = crop_size or (227 if backbone.name == "alexnet" else 224)
        if backbone.name == "alexnet" and (level, crop_size) != ("C5", 227):
            raise InputError("AlexNet takes crops of 227 px and gives C5; use --preset paper")
        crop = keras.Input((crop_size, crop_size, 3), name="crops")
        pooled = narrowed(features_of(backbone, crop, (level,))[level], width)
        trunk = keras.Model(crop, layers.Flatten()(pooled), name="trunk")

        images = keras.Input((None, None, 3), name="images")
        proposals = keras.Input((None, 4), dtype="float32", name="proposals")
        pool5 = trunk(WarpedCrops(crop_size, name="crop")(images, proposals))
        fc7 = dense_head(pool5.shape[-1], head_width, dropout)(pool5)
        classes, fitted = len(class_names), {"kernel_initializer": "zeros", "trainable": False}
        logits = output_layer("class_logits", classes + 1, 0.01)(fc7)
        svm = layers.Dense(
            classes, bias_initializer=initializers.Constant(-1), name="svm", **fitted
        )
        deltas = layers.Dense(4 * (classes + 1), name="box_deltas", **fitted)(pool5)
        outputs = Fitted(name="fitted")([logits, svm(fc7), deltas])
        outputs |= {"class_logits": logits, "pool5": pool5, "fc7": fc7}
        network = keras.Model({"images": images, "proposals": proposals}, outputs, name="network")

        kwargs = {"regions_per_image": 16, "max_proposals": 2000, **kwargs}
        super().__init__(network, class_names, backbone.name, loss, **kwargs)
        self.level = level
        self.crop_size = crop_size
        self.width = width
        self.head_width = head_width
        self.dropout = dropout
        self.use_selective_search(search_size)

    @classmethod
    def box_loss_options(
        cls, box_loss: keras.losses.Loss | str, weight: float, like: Any = None
    ) -> dict[str, Any]:
        if (box_loss, weight) != (RIDGE, 1.0):
            raise InputError("rcnn fits its boxes by ridge regression, so it has no box loss")
        return {}

    def output_channels(self) -> dict[str, Channels]:
        return {**super().output_channels(), "svm": [(0, name) for name in self.class_names]}

    def loss_terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        proposals = self.given_proposals(batch.proposals)
        regions, labels, _ = self.sampled_regions(batch, proposals, training)
        rows = self.network({"images": batch.images, "proposals": regions}, training=training)
        logits = self.by_image(rows["class_logits"], regions)
        return {"class_loss": self.objective.ratios(labels, logits, regions, regions)["class_loss"]}

    def candidates(self, inputs: Any) -> tuple[Tensor, Tensor]:
        regions, found = self._outputs(inputs, "scores", "box_deltas")
        return self.decoded(regions, found["scores"], found["box_deltas"])

    def features(self, inputs: Any) -> dict[str, Tensor]:
        """The "pool5" and "fc7" [B, R, n] of the proposals in `inputs`."""
        return self._outputs(inputs, "pool5", "fc7")[1]

    def _outputs(self, inputs: Any, *names: str) -> tuple[Tensor, dict[str, Tensor]]:
        images, proposals = split_inputs(inputs)
        regions = clip(self.given_proposals(proposals), *images.shape[1:3])

        def rows(some: Tensor) -> dict[str, Tensor]:
            outputs = self.network({"images": images, "proposals": some}, training=False)
            return {name: outputs[name] for name in names}

        return regions, self.in_chunks(rows, regions)
