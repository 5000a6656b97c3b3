"""Training settings: from defaults, then a YAML file, then arguments."""

import logging
import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import keras
import numpy as np
import pydantic
import yaml
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from kdet.detectors.catalog import find_preset
from kdet.errors import InputError
from kdet.factory import GIVEN_WEIGHTS, load_model
from kdet.pipelines.datasets.joining.classes import class_map
from kdet.sizes import MOST_DETECTIONS
from kdet.storage.atomic import replacing
from kdet.storage.reading import StrPath, read_yaml
from kdet.weights.timm import REPOSITORIES

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of the run folder

DEFAULT_MODEL = {"model": "retinanet", "preset": "small"}
DEMO_SETTINGS = {"preset": "small", "image_size": 192, "epochs": 14}
MIN_EPOCHS, MAX_EPOCHS, TARGET_STEPS = 30, 150, 1000
MAX_TIMED_EPOCHS = 1000  # with `minutes`
FROM_SCRATCH = 5  # times as many epochs as with pretrained weights
VALIDATIONS = 10  # in a run

CROP_PASSES = 16  # how often crops should cover each image
IMAGES_PER_DEVICE = 8
PATHS = ("data", "val_data", "images", "weights", "tree", "tree_map", "image_labels")
NAMED_WEIGHTS = ("imagenet", "coco", "none", GIVEN_WEIGHTS)
SIZES = ("image_size", "tile")  # a side is the same as a square
# What may change when a run is resumed. The data may move, as long as its content stays.
ADJUSTABLE = (
    *("data", "val_data", "images", "image_labels", "accumulate", "checkpoint_minutes"),
    *("learning_rate", "clip_norm", "patience", "validate_every", "xla", "data_digest"),
)

Fraction = Annotated[float, Field(ge=0, le=1)]
PathText = Annotated[str, Field(min_length=1)]
Paths = PathText | Annotated[list[PathText], Field(min_length=1)]


class TrainConfig(pydantic.BaseModel):
    """docs/training.md describes each setting. `None` means: chosen from the preset or the data."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

    format_version: Annotated[int, Field(le=FORMAT_VERSION)] = FORMAT_VERSION
    model: str
    data: Paths | None = None
    val_data: Paths | None = None
    images: Paths | None = None
    classes: dict[str, str] | None = None
    preset: str = "paper"
    backbone: str | None = None
    weights: str = "imagenet"
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    tile: NonNegativeInt | tuple[PositiveInt, PositiveInt] | None = None
    max_detections: Annotated[int, Field(gt=0, le=MOST_DETECTIONS)] | None = None
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    box_loss: str | None = None
    box_weight: NonNegativeFloat | None = None
    fit_anchors: bool = True
    freeze: Annotated[int, Field(ge=0, le=5)] | None = None
    alternating: bool = False
    tree: str | None = None
    tree_map: str | None = None
    image_labels: str | None = None
    precision: str = "auto"
    xla: bool | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    batch_size: PositiveInt | None = None
    accumulate: PositiveInt = 1
    optimizer: Literal["adamw", "muon", "sgd"] | None = None
    learning_rate: PositiveFloat | None = None
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat | None = None
    clip_norm: NonNegativeFloat = 10.0
    warmup_steps: NonNegativeInt | None = None
    schedule: Literal["cosine", "steps"] = "cosine"
    drop_steps: list[PositiveInt] = []
    average_weights: bool = True
    validate_every: PositiveInt | None = None
    patience: NonNegativeInt = 0
    checkpoint_minutes: NonNegativeFloat = 10.0

    flip: Fraction = 0.5
    scale: tuple[PositiveFloat, PositiveFloat] | None = None
    shift: Fraction | None = None
    crop: NonNegativeInt | None = None
    color_jitter: bool = True
    mosaic: Fraction | None = None
    multi_scale: bool | list[PositiveInt] | None = None

    from_python: str | None = None  # no setting: what kind of model object the run got, and which
    data_digest: str | None = None  # no setting: a run notes here which data it had

    @classmethod
    def load(cls, file: StrPath | None, arguments: dict[str, Any]) -> "TrainConfig":
        settings = given_settings(file, arguments)
        if name := model_name(settings):
            settings["model"] = name
        if settings.get("tile"):
            settings.setdefault("image_size", settings["tile"])
        if "data" not in settings:
            settings = DEMO_SETTINGS | settings
        if "model" not in settings:
            settings = DEFAULT_MODEL | settings
        return cls._checked(settings, file, arguments)

    @classmethod
    def _checked(
        cls, settings: dict[str, Any], file: StrPath | None, arguments: dict[str, Any]
    ) -> "TrainConfig":
        try:
            config = cls.model_validate(settings)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            where = f"{file}: " if file is not None and arguments.get(key) is None else ""
            cause = "unknown setting" if problem["type"] == "extra_forbidden" else problem["msg"]
            raise InputError(f"{where}{key}: {cause}") from error
        preset = find_preset(config.model, config.preset)
        if not preset.detector.learns_from_image_labels and (config.tree or config.image_labels):
            raise InputError("`tree` and `image_labels` are only for yolo9000")
        if config.recipe() not in preset.recipes:
            raise InputError("`alternating` is only for faster-rcnn and faster-rcnn-fpn")
        if config.minutes and config.recipe() != "one stage":
            raise InputError("`minutes` is not for rcnn or `alternating`, which train in stages")
        if config.minutes and (config.warmup_steps is not None or config.drop_steps):
            raise InputError("with `minutes`, there are no `warmup_steps` or `drop_steps`")
        if (config.val_data or config.images) and not config.data:
            raise InputError(f"{'--val-data' if config.val_data else '--images'} needs --data")
        if config.tree_map and not config.tree:
            raise InputError("`tree_map` needs `tree`")
        if bool(config.drop_steps) != (config.schedule == "steps"):
            raise InputError("`drop_steps` and `schedule: steps` must be set together")
        return config

    def resumed(self, file: StrPath | None, arguments: dict[str, Any], run: str) -> "TrainConfig":
        """A run's saved settings, with the changes that are asked for, if they are allowed."""
        given = given_settings(file, arguments)
        if "steps" in given:
            given.pop("epochs", None)
        fixed = [key for key in given if key not in ADJUSTABLE]
        old = self.model_dump()
        if (model := given.get("model", self.model)) != self.model:
            raise InputError(f"{run}: cannot resume a {self.model} run as {model}")
        if given.get("from_python", self.from_python) != self.from_python:
            raise InputError(f"{run}: cannot resume, since the run began with another model")
        new = self._checked(old | given, file, arguments).model_dump()
        for key in fixed:
            same = np.all(np.equal(old[key], new[key])) if key in SIZES else old[key] == new[key]
            if not same and not (key in PATHS and old[key] == os.path.abspath(new[key])):
                raise InputError(
                    f"{run}: cannot resume with {key} {new[key]}, since the run has {old[key]}"
                )
        return TrainConfig(**new | {key: old[key] for key in fixed})

    def for_devices(self, devices: int) -> "TrainConfig":
        """A copy with a batch size, which is checked against how it will be split."""
        parts = devices * self.accumulate
        size = self.batch_size or devices * IMAGES_PER_DEVICE
        if size % parts:
            noun = "device" if devices == 1 else "devices"
            raise InputError(
                f"a batch of {size} cannot be split evenly in {parts}: "
                f"{devices} {noun}, --accumulate {self.accumulate}"
            )
        if parts > 1 and keras.backend.backend() != "tensorflow":
            raise InputError("--accumulate and strategies need KERAS_BACKEND=tensorflow")
        return self.model_copy(update={"batch_size": size})

    def pace(self) -> tuple[float | None, float]:
        """The settings that can save a run whose loss diverged."""
        return self.learning_rate, self.clip_norm

    def recipe(self) -> str:
        default = find_preset(self.model, self.preset).recipes[0]
        return "alternating" if self.alternating else default

    def is_from_scratch(self) -> bool:
        if self.weights == "imagenet":
            backbone = self.backbone or find_preset(self.model, self.preset).backbone
            return backbone not in REPOSITORIES
        return self.weights.lower() == "none"

    def completed(
        self, per_epoch: int, base_rate: float, seen: float = 1.0, **choices: Any
    ) -> "TrainConfig":
        """A copy with the schedule chosen for `per_epoch` steps, and `choices` where it is open.

        `base_rate` is the preset's learning rate at batch 8, and `seen` the share of the canvas
        that a crop shows.
        """
        preset = find_preset(self.model, self.preset)
        batch_size = self.batch_size or IMAGES_PER_DEVICE
        if self.steps:
            epochs = math.ceil(self.steps / per_epoch)
        elif self.minutes:
            epochs = self.epochs or MAX_TIMED_EPOCHS
        else:
            least = max(MIN_EPOCHS, math.ceil(CROP_PASSES / seen))
            enough = min(max(math.ceil(TARGET_STEPS / per_epoch), least), MAX_EPOCHS)
            if self.is_from_scratch():
                enough *= FROM_SCRATCH
            epochs = self.epochs or (math.ceil(enough / 2) if self.alternating else enough)
        if (last := max([self.warmup_steps or 0, *self.drop_steps])) >= epochs * per_epoch:
            log.warning(
                "The schedule changes at step %d, past this run's %d", last, epochs * per_epoch
            )
        if self.optimizer == "sgd":
            rate, decay = 0.01 * batch_size / 16, 1e-4
        else:
            rate, decay = base_rate * math.sqrt(batch_size / 8), 0.05
        choices |= {"mosaic": preset.mosaic, "learning_rate": rate, "weight_decay": decay}
        choices.setdefault("optimizer", preset.optimizer)
        if not self.minutes:  # or the clock decides these
            choices["warmup_steps"] = min(epochs * per_epoch // 10, 500)
            choices["validate_every"] = max(round(epochs / VALIDATIONS), 1)
        open_choices = {key: value for key, value in choices.items() if getattr(self, key) is None}
        return self.model_copy(update={**open_choices, "epochs": epochs})

    def save(self, path: Path) -> None:
        settings = self.model_dump(mode="json")
        # Paths become absolute, to work from anywhere.
        for key in PATHS:
            given = settings[key]
            if isinstance(given, list):
                settings[key] = [_absolute(path) for path in given]
            elif given and not (key == "weights" and given in NAMED_WEIGHTS):
                settings[key] = _absolute(given)
        text = yaml.safe_dump(
            settings, sort_keys=False, default_flow_style=None, allow_unicode=True
        )
        with replacing(path) as place:
            place.write_text(text, encoding="utf-8")


def given_settings(file: StrPath | None, arguments: dict[str, Any]) -> dict[str, Any]:
    """An argument of `None` is not set, except that `weights=None` means random weights."""
    settings = read_yaml(Path(file)) if file is not None else {}
    given = {key: value for key, value in arguments.items() if value is not None}
    if "format_version" in settings:  # they are a run's
        for name in given.keys() & settings.keys() & {"model", "preset"}:
            if given[name] != settings[name]:
                raise InputError(
                    f"{file}: a run's settings were chosen for its {name}, so keep that"
                )
        if "data" in given:
            settings.pop("val_data", None)
            settings.pop("images", None)
        changed = {key for key in given if given[key] != settings.get(key)}
        if changed & {"image_size", "tile", "multi_scale", "data"}:
            settings.pop("crop", None)  # it was chosen for the old ones
        if "tile" in changed:
            settings.pop("image_size", None)  # it was chosen for the old tile
        if "minutes" in changed:
            for key in ("epochs", "steps", "warmup_steps", "validate_every"):
                settings.pop(key, None)
    if "epochs" in given:
        settings.pop("steps", None)
    settings |= given
    if (settings | arguments).get("weights", "") is None:
        settings["weights"] = "none"
    return {key: _plain(key, value) for key, value in settings.items() if value is not None}


def _plain(key: str, value: Any) -> Any:
    """A setting in the one form that a run's config.yaml has for it."""
    if key == "classes":
        return class_map(value)
    if key in PATHS and isinstance(value, list | tuple):
        paths = [_plain(key, path) for path in value]
        return paths[0] if len(paths) == 1 else paths
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _absolute(path: str) -> str:
    return os.path.abspath(path) if os.path.exists(path) else path


def model_name(settings: dict[str, Any]) -> str | None:
    """The one that is given, or else that of a detector given as weights."""
    if "model" not in settings and str(settings.get("weights")).endswith(".keras"):
        return load_model(settings["weights"]).name
    return str(settings["model"]) if "model" in settings else None
