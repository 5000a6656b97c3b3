"""The base class of every detector."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from kdet.augment.base import Augmentation
from kdet.augment.recipes import augmentation_layers
from kdet.backend import compiling, cpu, distribution, processor
from kdet.backend import precision as precisions
from kdet.detectors.multi_scale import SizeSwitch, resized, scaled_size
from kdet.detectors.origin import Origin, weights_mark
from kdet.errors import InputError
from kdet.ops.batch_checks import check_batch
from kdet.ops.boxes import area, clip
from kdet.ops.indexing import gather
from kdet.ops.nms import suppress, top_candidates
from kdet.ops.replicas import Ratio, global_share, replica_count
from kdet.ops.types import PADDING, Batch, Tensor, images_of
from kdet.sizes import check_size

FORMAT_VERSION = 2  # version 1 named a dense detector's parts by its constructor's short options
LIMITS: tuple[str, ...] = ("score_threshold", "report_threshold", "nms_threshold")
LIMITS += ("max_detections", "max_candidates")

# For each output of a layer: where it is, and what it is. For a class, that is its name, and for
# anything else it is not a string.
Channels = list[tuple[Hashable, Hashable]]


class Detector(keras.Model):
    """A functional network, and what it takes to train it with `fit` and read boxes from it.

    A family supplies `loss_terms` and `candidates`. This class augments, logs the named losses,
    suppresses and serialises. A setting that is assigned later takes effect at the next call.

    `x` is RGB [B, H, W, 3] in 0 to 255. `y` is a dict of "boxes" [B, M, 4] in the pixels of `x` and
    "labels" [B, M], padded with -1, and optionally the flags "crowd" and "difficult" [B, M].
    YOLO9000 also takes "image_label" [B]: the class of an image without boxes, else -1.
    For R-CNN and Fast R-CNN, `x` is a dict of "images" and "proposals" [B, P, 4], padded with 0.

    Args:
        network: Gives raw outputs from images. It stays available as `detector.network`.
        image_size: The side, or height and width, that pictures are resized to.
        resize: "letterbox" keeps a picture's shape and pads it; "stretch" fills the canvas.
        tile: The side, or height and width, of the overlapping pieces that `kdet.batches` and
            `kdet.predict` cut each picture into before resizing. Default: pictures stay whole.
        bit_depth: How many bits of a 16-bit image file are in use, such as a camera's 12. Reading
            such a file scales that range to 0 to 255.
        multi_scale: Longer sides, among which training draws a new one every ten batches.
        augmentation: Layers applied in training. Default: `ColorJitter` and `FlipScaleCrop`.
        precision: Of the training step.
        inference_precision: float32 gives the same boxes through every interface. The others are
            faster where the hardware has them, and move boxes and scores a little.
        **limits: Any of `LIMITS`, in place of the family's defaults.
    """

    # The constructor arguments that are kept as attributes.
    saved_settings: ClassVar[tuple[str, ...]] = (
        *("name", "class_names", "image_size", "resize", "tile", "multi_scale", "augmentation"),
        *("precision", "inference_precision", "bit_depth", *LIMITS),
    )
    loss_names: ClassVar[tuple[str, ...]]
    size_multiple: ClassVar[int] = 32
    resize_modes: ClassVar[tuple[str, ...]] = ("letterbox", "stretch")
    score_threshold = 0.05  # low, as AP needs it
    report_threshold: float | None = None  # the default of prediction and exports
    nms_threshold = 0.5
    max_detections = 100
    max_candidates = 3000  # pairs of box and class that enter suppression

    # What a family tells the pipelines about itself.
    search_size = 0  # the longer side at which selective search sees a picture, if it needs that
    max_proposals = 0  # that it takes for each picture
    parents: Sequence[int] = ()  # of each class, if classes form a tree
    learns_from_image_labels: ClassVar[bool] = False
    boxes_need_a_kept_class: ClassVar[bool] = False  # or new classes also bring new anchors
    backbone_name = ""  # of its layer in the network, if it is one

    trained_on = ""  # keys of images, for evaluation. The detector only saves and restores them
    origin: Origin | None = None  # if `kdet.build` made this very object
    _has_changed = False  # since the training step was made

    def __init__(
        self,
        network: keras.Model,
        class_names: Sequence[str],
        image_size: int | Sequence[int] = 640,
        resize: str = "letterbox",
        tile: int | Sequence[int] | None = None,
        multi_scale: Sequence[int] = (),
        augmentation: Sequence[Augmentation] | None = None,
        precision: str = "auto",
        inference_precision: str = "float32",
        name: str | None = None,
        bit_depth: int = 16,
        **limits: Any,
    ) -> None:
        # `compile` reads this policy to add loss scaling. Autocasting would round coordinates.
        super().__init__(name=name, dtype=precisions.resolved(precision), autocast=False)
        names = [str(class_name) for class_name in class_names]
        if isinstance(class_names, str) or not names or len(set(names)) < len(names):
            raise InputError(f"class_names must be a list of distinct names, not {class_names!r}")
        for side in multi_scale:
            self._checked_size(side)
        if resize not in self.resize_modes:
            raise InputError(f"unknown resize {resize!r}; use {' or '.join(self.resize_modes)}")
        for key, value in limits.items():
            if key not in LIMITS:
                raise TypeError(f"{type(self).__name__} has no argument {key!r}")
            setattr(self, key, value)
        if processor.is_slow_on_one_image() and cpu.is_in_use():
            processor.warn_of_slow_kernels()
        precisions.set_policy(network, "float32")
        self.network = network
        self.class_names = names
        self.image_size = self._checked_size(image_size)
        self.resize = resize
        self.tile = tuple(np.broadcast_to(tile, 2).tolist()) if tile else None
        self.bit_depth = bit_depth
        self.multi_scale = list(multi_scale)
        self.augmentation = augmentation_layers() if augmentation is None else list(augmentation)
        self.precision = precision
        self.predict_in(inference_precision)
        self.loss_means = [keras.metrics.Mean(name=n, dtype="float32") for n in self.loss_names]
        self.built = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.saved_settings:
            check_size(name, value)
            if self.origin is not None:
                self.origin.left_open.discard(name)
        super().__setattr__(name, value)
        is_compiled_in = name in self.saved_settings and name != "report_threshold"
        if is_compiled_in and hasattr(self, "loss_means"):
            compiling.forget(self)
            self.predict_function: Any = None
            self.test_function: Any = None
            self._has_changed = True  # a running `fit` still needs its `train_function`

    def loss_terms(self, batch: Batch, training: bool) -> Mapping[str, Tensor | Ratio]:
        """Forward, assign and score. For each of `loss_names`: a float32 mean over the images,
        or a `Ratio`, whose divisor is then counted over all devices."""
        raise NotImplementedError

    def candidates(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """Forward and decode: boxes [B, A, 4] or [B, A, K, 4], and class scores [B, A, K]."""
        raise NotImplementedError

    @classmethod
    def box_loss_options(
        cls, box_loss: keras.losses.Loss | str, weight: float, like: Any = None
    ) -> dict[str, Any]:
        """The constructor arguments that choose this box loss, and the rest of the loss `like`."""
        raise NotImplementedError

    def loss_settings(self) -> Any:
        """Something with this detector's `box_loss` and `box_weight`, to pass as `like`."""
        return self

    def output_channels(self) -> dict[str, Channels]:
        """For each layer whose size depends on the classes."""
        raise NotImplementedError

    def successor(self, class_names: Sequence[str], **changes: Any) -> Self:
        """A detector with new weights, for training to go on from this one's."""
        changes.setdefault("report_threshold", None)  # it was measured on this one's scores
        return self.rebuilt(class_names=list(class_names), **changes)

    def rebuilt(self, **changes: Any) -> Self:
        """A detector with the same settings, except for `changes`, and new weights."""
        return self.from_config(self.get_config() | keras.saving.serialize_keras_object(changes))

    def untrained_origin(self) -> Origin | None:
        """`origin`, unless the weights have been trained or replaced since."""
        is_untrained = self.origin is not None and self.origin.mark == weights_mark(self.network)
        return self.origin if is_untrained else None

    def freeze_stages(self, stages: int) -> None:
        """Freeze the backbone up to its map of stride 2 ** `stages`, and train the rest."""
        raise NotImplementedError

    def resize_to(self, image_size: int | Sequence[int]) -> None:
        """Set `image_size`, for a network that takes any."""
        self.image_size = self._checked_size(image_size)

    def keep_up_to(self, detections: int) -> None:
        """Set `max_detections`, and raise the caps before it to suit."""
        self.max_detections = detections
        self.max_candidates = max(self.max_candidates, 10 * detections)

    def predict_in(self, precision: str) -> None:
        """Set `inference_precision`."""
        precisions.resolved(precision)
        self.inference_precision = precision

    def training_sizes(self) -> list[tuple[int, int]]:
        """Smallest first. Training images are best supplied at the last."""
        sizes = {scaled_size(self.image_size, side) for side in self.multi_scale}
        return sorted(sizes) or [self.image_size]

    def make_train_function(self, force: bool = False) -> None:
        if self.optimizer is not None and not self.optimizer.built:
            # TensorFlow traces a step twice if that step creates variables.
            self.optimizer.build(self.trainable_variables)
        if force or self._has_changed or self.train_function is None:
            self._has_changed, sizes = False, self.training_sizes()
            new = self._new_train_function
            self.train_function: Any = SizeSwitch(sizes, new) if self.multi_scale else new()

    def make_test_function(self, force: bool = False) -> None:
        with self._as_new_function("test_step"):
            super().make_test_function(force)

    def _new_train_function(self) -> Callable[..., Any]:
        with self._as_new_function("train_step"):
            super().make_train_function(force=True)
        return self.train_function

    @contextmanager
    def _as_new_function(self, method: str) -> Iterator[None]:
        """JAX would reuse its old trace of the same function, with the old settings in it."""
        setattr(self, method, partial(getattr(self, method)))
        yield
        delattr(self, method)

    def shortlist(self, inputs: Any) -> dict[str, Tensor]:
        """The best "boxes", "scores" and "labels" [B, N], clipped and sorted but not suppressed."""
        size = self._checked_size(images_of(inputs).shape[1:3])
        inputs = keras.tree.map_structure(lambda x: ops.cast(x, "float32"), inputs)
        with precisions.computing_in(self.network, precisions.resolved(self.inference_precision)):
            best = top_candidates(*self.candidates(inputs), self.max_candidates)
        return {**best, "boxes": clip(best["boxes"], *size)}

    def call(self, inputs: Any, training: bool = False) -> dict[str, Tensor]:
        """Padded "boxes" [B, D, 4], "scores" and "labels" [B, D], and their "count" [B].

        With `training` there are none: that forward pass needs `y`, so `compute_loss` runs it.
        """
        if training:
            return {}
        best = self.shortlist(inputs)
        confident = (best["scores"] > self.score_threshold) & (area(best["boxes"]) > 0)
        rows = suppress(
            best["boxes"], best["labels"], confident, self.nms_threshold, self.max_detections
        )
        found = rows >= 0
        kept = {key: gather(values, ops.maximum(rows, 0)) for key, values in best.items()}
        return {
            "boxes": ops.where(found[..., None], kept["boxes"], 0.0),
            "scores": ops.where(found, kept["scores"], 0.0),
            "labels": ops.where(found, kept["labels"], PADDING),
            "count": ops.sum(ops.cast(found, "int32"), axis=1),
        }

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Keras's `fit`, after a check of the arrays or of a `tf.data.Dataset`'s first batch."""
        if y is not None:
            check_batch(x, y, len(self.class_names))
        elif hasattr(x, "as_numpy_iterator"):
            for batch in x.take(1).as_numpy_iterator():
                check_batch(batch[0], batch[1], len(self.class_names))
            kwargs.setdefault("shuffle", False)  # Keras cannot shuffle a dataset, and warns
        return super().fit(x, y, *args, **kwargs)

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: str | int = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Keras's losses, then COCO's "AP" and "AP50". `fit` logs these for `validation_data`.

        AP takes a second pass over the data, so a generator gets none.
        """
        from kdet.evaluation.callback import with_average_precision  # it is slow to import

        figures: dict[str, float] = {}
        data = x if y is None else (x, y)
        callbacks = with_average_precision(callbacks, self, data, batch_size, steps, figures)
        losses = super().evaluate(
            x, y, batch_size, verbose, sample_weight, steps, callbacks, return_dict, **kwargs
        )
        return losses | figures if return_dict else [*losses, *figures.values()]

    def compute_loss(
        self,
        x: Tensor = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        if getattr(self, "loss", None) is not None:
            raise InputError("a detector takes its loss in the constructor, not in compile()")
        if sample_weight is not None:
            raise InputError("detectors do not take sample or class weights")
        self._checked_size(images_of(x).shape[1:3])

        def forward(x: Any, y: Any) -> tuple[Mapping[str, Tensor | Ratio], Tensor]:
            batch = Batch.from_xy(x, y)
            if training:
                batch = self.augmented(batch)
            with precisions.computing_in(self.network, self.dtype_policy.name):
                terms = self.loss_terms(batch, training)
            return terms, sum((ops.cast(cost, "float32") for cost in self.network.losses), 0.0)

        terms, penalty = distribution.compiled_in_replica(forward)(x, y)
        shares = [global_share(terms[name]) for name in self.loss_names]
        for mean, share in zip(self.loss_means, shares, strict=True):
            mean.update_state(share * replica_count(), sample_weight=ops.shape(images_of(x))[0])
        return sum(shares) + global_share(penalty)

    def augmented(self, batch: Batch) -> Batch:
        if isinstance(self.train_function, SizeSwitch):
            batch = resized(batch, self.train_function.size)
        for layer in self.augmentation:
            batch = layer(batch)
        return batch

    @classmethod
    def _checked_size(cls, size: int | Sequence[int | None]) -> tuple[int, int]:
        height, width = (size, size) if isinstance(size, int) else size
        if height is None or width is None:
            raise InputError(
                "images must have one fixed size. To go on at another, call compile() again"
            )
        if any(side <= 0 or side % cls.size_multiple for side in (height, width)):
            raise InputError(
                f"image height and width must be multiples of {cls.size_multiple}, "
                f"not {height} and {width}"
            )
        return height, width

    def save(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `save`. The optimizer of `kdet.prepare_fit` is left out, as in a run's models."""
        if not self._has_kdets_optimizer():
            return super().save(*args, **kwargs)
        optimizer: Any = self.optimizer
        self.optimizer: Any = None
        try:
            return super().save(*args, **kwargs)
        finally:
            self.optimizer = optimizer

    def get_compile_config(self) -> dict[str, Any] | None:
        if getattr(self, "optimizer", None) is None or self._has_kdets_optimizer():
            return None
        return super().get_compile_config()

    def _has_kdets_optimizer(self) -> bool:
        """It belongs to one schedule, and opening a model must not need the pipelines."""
        optimizer = getattr(self, "optimizer", None)
        return type(getattr(optimizer, "inner_optimizer", optimizer)).__module__.startswith("kdet.")

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"format_version": FORMAT_VERSION, "trained_on": self.trained_on}
        for name in self.saved_settings:
            value = getattr(self, name)
            value = value.tolist() if isinstance(value, np.ndarray) else value
            config[name] = list(value) if isinstance(value, list | tuple) else value
        return keras.saving.serialize_keras_object(config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        if (version := config.pop("format_version")) > FORMAT_VERSION:
            raise InputError(f"the model has format version {version}; upgrade kdet to open it")
        trained_on = config.pop("trained_on", "")
        detector = cls(**keras.saving.deserialize_keras_object(config))
        detector.trained_on = trained_on
        return detector
