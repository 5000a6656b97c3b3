"""Models that are given to training as Python objects, and what a run's settings say of them."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from kdet.detectors.base import Detector
from kdet.detectors.catalog import MODELS
from kdet.errors import InputError
from kdet.factory import GIVEN_WEIGHTS
from kdet.pipelines.training.model_setup import AUGMENTING, crop_of
from kdet.pipelines.training.settings import DEFAULT_MODEL, SIZES, given_settings
from kdet.storage.reading import StrPath

# Of these, a built detector has its own, which no setting can name.
_BUILT_IN = ("backbone", "weights", "box_loss", "box_weight", "tree", "tree_map")


@dataclass(frozen=True)
class Given:
    """At most one is set."""

    detector: Detector | None = None  # to train as it is
    weights: keras.Model | None = None  # a backbone or a detector, to build a new detector from


def split_off_models(
    file: StrPath | None, arguments: dict[str, Any]
) -> tuple[Given, dict[str, Any]]:
    """The model among the arguments of `kdet.train`, and arguments that only describe it."""
    keys = [
        k for k in ("model", "backbone", "weights") if isinstance(arguments.get(k), keras.Model)
    ]
    if not keys:
        return Given(), arguments
    if len(keys) > 1:
        raise InputError(f"give a model as either `{keys[0]}` or `{keys[1]}`")
    others = dict(arguments)
    model = others.pop(key := keys[0])
    if isinstance(model, Detector) and key == "backbone":
        raise InputError("`backbone` is a whole detector; give it as `model` or `weights`")
    if isinstance(model, Detector) and key == "model":
        settings = others | settings_of(model, file, others)
        return Given(detector=model), settings | {"from_python": f"detector {_digest(model)}"}
    is_random = "weights" in others and others["weights"] in (None, "none")
    if others.get("backbone") or (others.get("weights") and not is_random):
        raise InputError("a backbone or detector that is given as a model brings its own weights")
    others["weights"] = "none" if is_random else GIVEN_WEIGHTS
    if isinstance(model, Detector):
        others["model"] = others.get("model") or _catalog_name(model)
        others["from_python"] = f"weights {_digest(model)}"
    else:
        others |= {"backbone": model.name, "from_python": f"backbone {_digest(model)}"}
    return Given(weights=model), others


def settings_of(model: Detector, file: StrPath | None, arguments: dict[str, Any]) -> dict[str, Any]:
    """The settings that a built detector has decided. Those that contradict it are refused."""
    asked = given_settings(file, arguments)
    if "format_version" in asked:  # a run's file has every setting, whether asked for or not
        asked = given_settings(None, arguments)
    origin, fresh = model.origin, model.untrained_origin()
    left_open = fresh.left_open if fresh else set()
    own: dict[str, Any] = {
        "model": origin.model if origin else _catalog_name(model),
        "precision": model.precision,
        "tile": model.tile or 0,
        "multi_scale": list(model.multi_scale) or False,
    }
    if origin:
        own["preset"] = origin.preset
    if "multi_scale" in left_open:
        own["multi_scale"] = bool(model.multi_scale)
    if "image_size" not in left_open or model.tile or model.multi_scale:
        own["image_size"] = tuple(model.image_size)
    barred = [*_BUILT_IN]
    if "augmentation" not in left_open:
        barred += [*AUGMENTING, "crop"]
    for key, value in asked.items():
        if key in barred or (key in own and not _is_same(key, value, own[key])):
            raise InputError(f"`{key}` is part of a built detector, so choose it in kdet.build")
    if "augmentation" not in left_open:
        own["crop"] = crop_of(model)
    if "image_size" in left_open and not model.tile and "data" in asked:
        own.pop("image_size", None)  # multi-scale fixes only the longer side
    own["weights"] = fresh.weights if fresh else GIVEN_WEIGHTS
    own["backbone"] = origin.backbone if origin else None
    return {"preset": asked.get("preset", DEFAULT_MODEL["preset"]), **own}


def copy_of[Model: keras.Model](model: Model) -> Model:
    """With the same weights. A run validates and saves copies, so its model must allow them."""
    try:
        config = keras.saving.serialize_keras_object(model)
        copy = keras.saving.deserialize_keras_object(config | {"compile_config": None})
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"{model.name} could not be opened again once saved: {_reason(error)}. Your classes "
            "need keras.saving.register_keras_serializable, and a Lambda must become such a class"
        ) from error
    if [w.trainable for w in copy.weights] != [w.trainable for w in model.weights]:
        raise InputError(
            f"{model.name}: a saved model would not keep what you have frozen by `trainable`. "
            "Freeze only layers of the backbone, or use `freeze`, or train with kdet.prepare_fit"
        )
    copy.set_weights(model.get_weights())
    if isinstance(model, Detector) and (origin := model.origin):
        copy.origin = replace(origin, left_open=set(origin.left_open))
    return copy


def _reason(error: BaseException) -> str:
    while error.__context__ is not None:  # Keras wraps it once for each enclosing object
        error = error.__context__
    return str(error).strip().partition("\n")[0].partition(". ")[0]


def _is_same(key: str, asked: Any, own: Any) -> bool:
    if key in SIZES and np.ndim(asked) == 0:
        return bool(np.all(np.equal(asked, own)))
    return np.array_equal(asked, own)


def _catalog_name(model: Detector) -> str:
    """The model whose training defaults it gets. A new family gets the default model's."""
    names = [name for name, presets in MODELS.items() if presets["paper"].can_start_from(model)]
    return model.name if model.name in names else next(iter(names), DEFAULT_MODEL["model"])


def _digest(model: keras.Model) -> str:
    """Of its structure and settings, which are the same each time that a script builds it."""
    shapes = [(weight.shape, weight.trainable) for weight in model.weights]
    settings = _without_names(model.get_config()) if isinstance(model, Detector) else None
    text = json.dumps([shapes, settings], sort_keys=True, default=list)
    return hashlib.blake2b(text.encode(), digest_size=4).hexdigest()


def _without_names(config: Any) -> Any:
    """Keras numbers names anew in each process, and a backbone's config is full of them."""
    if isinstance(config, dict):
        passed_over = ("name", "backbone", "trained_on", "seed", "shared_object_id")
        return {key: _without_names(v) for key, v in config.items() if key not in passed_over}
    return [*map(_without_names, config)] if isinstance(config, list | tuple) else config
