"""Training settings: from defaults, then a YAML file, then arguments."""

import logging
import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import yaml
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from kdet.detectors.catalog import find_preset
from kdet.errors import InputError
from kdet.pipelines.files import StrPath, read_yaml

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of the run folder

DEMO_SETTINGS = {"preset": "small", "image_size": 192, "epochs": 14}
MIN_EPOCHS, MAX_EPOCHS, TARGET_STEPS = 30, 150, 1000

Fraction = Annotated[float, Field(ge=0, le=1)]


class TrainConfig(pydantic.BaseModel):
    """docs/training.md describes each setting. `None` means: chosen from the preset or the data."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

    format_version: Annotated[int, Field(le=FORMAT_VERSION)] = FORMAT_VERSION
    model: str
    data: Annotated[str, Field(min_length=1)] | None = None
    preset: str = "paper"
    backbone: str | None = None
    weights: str = "imagenet"
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    box_loss: str | None = None
    box_weight: NonNegativeFloat | None = None
    precision: str = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    batch_size: PositiveInt = 8
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: PositiveFloat | None = None
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat | None = None
    clip_norm: NonNegativeFloat = 10.0
    warmup_steps: NonNegativeInt | None = None
    schedule: Literal["cosine", "steps"] = "cosine"
    drop_steps: list[PositiveInt] = []
    average_weights: bool = True
    validate_every: PositiveInt | None = None
    patience: NonNegativeInt = 20

    flip: Fraction = 0.5
    scale: tuple[PositiveFloat, PositiveFloat] = (0.7, 1.4)
    shift: Fraction = 0.05
    color_jitter: bool = True

    @classmethod
    def load(cls, file: StrPath | None, arguments: dict[str, Any]) -> "TrainConfig":
        """An argument of `None` is not set, except that `weights=None` means random weights."""
        settings = read_yaml(Path(file)) if file is not None else {}
        given = {key: value for key, value in arguments.items() if value is not None}
        for name in given.keys() & settings.keys() & {"model", "preset"}:
            if "format_version" in settings and given[name] != settings[name]:
                raise InputError(
                    f"{file}: a run's settings were chosen for its {name}, so keep that"
                )
        if "epochs" in given:
            settings.pop("steps", None)
        settings |= given
        if (settings | arguments).get("weights", "") is None:
            settings["weights"] = "none"
        settings = {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in settings.items()
            if value is not None
        }
        if "data" not in settings:
            settings = DEMO_SETTINGS | settings
        try:
            config = cls.model_validate(settings)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            key = problem["loc"][0]
            where = f"{file}: " if file is not None and key not in given else ""
            cause = "unknown setting" if problem["type"] == "extra_forbidden" else problem["msg"]
            raise InputError(f"{where}{key}: {cause}") from error
        find_preset(config.model, config.preset)
        if bool(config.drop_steps) != (config.schedule == "steps"):
            raise InputError("`drop_steps` and `schedule: steps` must be set together")
        return config

    def completed(self, train_images: int, canvas: tuple[int, int]) -> "TrainConfig":
        """A copy with every open choice made."""
        preset = find_preset(self.model, self.preset)
        per_epoch = math.ceil(train_images / self.batch_size)
        if self.steps:
            epochs = math.ceil(self.steps / per_epoch)
        else:
            enough = min(max(math.ceil(TARGET_STEPS / per_epoch), MIN_EPOCHS), MAX_EPOCHS)
            epochs = self.epochs or enough
        if (last := max([self.warmup_steps or 0, *self.drop_steps])) >= epochs * per_epoch:
            log.warning(
                "The schedule changes at step %d, past this run's %d", last, epochs * per_epoch
            )
        if self.optimizer == "sgd":
            rate, decay = 0.01 * self.batch_size / 16, 1e-4
        else:
            rate, decay = preset.learning_rate * math.sqrt(self.batch_size / 8), 0.05
        choices = {
            "backbone": preset.backbone,
            "image_size": canvas,
            "box_loss": preset.box_loss,
            "box_weight": preset.box_weight,
            "learning_rate": rate,
            "weight_decay": decay,
            "warmup_steps": min(epochs * per_epoch // 10, 500),
            "validate_every": max(20 // per_epoch, 1),
        }
        open_choices = {key: value for key, value in choices.items() if getattr(self, key) is None}
        return self.model_copy(update={**open_choices, "epochs": epochs})

    def save(self, path: Path) -> None:
        settings = self.model_dump(mode="json")
        for key in ("data", "weights"):  # so that the file also works from another folder
            if settings[key] not in (None, "imagenet", "none") and os.path.exists(settings[key]):
                settings[key] = os.path.abspath(settings[key])
        text = yaml.safe_dump(
            settings, sort_keys=False, default_flow_style=None, allow_unicode=True
        )
        path.write_text(text, encoding="utf-8")
