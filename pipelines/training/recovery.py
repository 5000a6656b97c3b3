"""Putting a run's folder in order before it is resumed, after damage or a loss that diverged."""

import json
import logging
import shutil
import zipfile
import zlib
from pathlib import Path

import numpy as np

from kdet.errors import InputError
from kdet.pipelines.training.run_folder import RunFolder, previous
from kdet.pipelines.training.settings import TrainConfig
from kdet.storage.atomic import replacing
from kdet.storage.reading import read_json, read_yaml

log = logging.getLogger(__name__)

# Weights blow up some steps before the loss overflows, so a closer checkpoint may be ruined too.
STEPS_BEFORE_DIVERGENCE = 50
LONG_RUN = 500  # steps, which are not given up lightly


def mend_settings(folder: RunFolder) -> None:
    """Restore a config.yaml that is missing or cut short. One that a user has edited stays."""
    try:
        text = folder.config.read_bytes()
        is_whole = "multi_scale" in read_yaml(folder.config)  # the last of every version's keys
    except (OSError, InputError):
        text, is_whole = b"", False
    if folder.config_copy.exists():
        kept = folder.config_copy.read_bytes()
        if not is_whole or (kept.startswith(text) and kept != text):
            log.warning("%s was damaged, so the run takes its own copy", folder.config.name)
            _copy(folder.config_copy, folder.config)
    elif not is_whole:
        raise InputError(
            f"{folder.location}: its config.yaml is damaged or cut short; "
            "start a new run with its last.keras as --weights"
        )


def mend_models_and_checkpoints(folder: RunFolder, config: TrainConfig) -> None:
    has_model = _mend_models(folder)
    if config.tile and not folder.images.exists():  # such an older run has scored only tiles
        _write(folder.best_score, "0")
    failure = read_json(folder.divergence) if folder.divergence.exists() else {}
    if (failure.get("learning_rate"), failure.get("clip_norm")) == config.pace():
        failure = {}  # nothing has changed that going further back would help
    for file in map(folder.checkpoint, range(4)):
        # Without a model, the last stage must validate once more to save one.
        steps = _usable(file, may_be_finished=has_model or file != folder.checkpoint(0))
        if failure.get("checkpoint") == file.name:
            _drop_ruined(folder, steps, failure["step"])
        if steps:
            next(iter(steps)).replace(file)
    if failure:
        folder.divergence.unlink()


def _usable(latest: Path, may_be_finished: bool) -> dict[Path, int]:
    """The step of that checkpoint and of the one before it. Those of no use are deleted."""
    steps = {}
    for path in (path for path in (latest, previous(latest)) if path.exists()):
        if not _is_whole(path):
            log.warning("Passing over %s, which is damaged", path.name)
            path.unlink()
            continue
        with np.load(path) as arrays:
            header = json.loads(arrays["header"].item())
        if header["finished"] and not may_be_finished:
            path.unlink()
        else:
            steps[path] = header["step"]
    return steps


def _drop_ruined(folder: RunFolder, steps: dict[Path, int], diverged: int) -> None:
    """Delete the checkpoints from just before that step. A long run's last one gets one try."""
    tried = folder.retried.read_text() if folder.retried.exists() else ""
    for path, step in list(steps.items()):
        if not diverged - STEPS_BEFORE_DIVERGENCE < step < diverged:
            return
        if len(steps) == 1 and step >= LONG_RUN and str(step) != tried:
            _write(folder.retried, str(step))
            return
        log.warning("Passing over %s, which is too close to the step that diverged", path.name)
        path.unlink()
        del steps[path]


def _mend_models(folder: RunFolder) -> bool:
    """Replace a damaged model with the other one. The result tells whether there is any."""
    best, last = folder.path / "best.keras", folder.path / "last.keras"
    whole = [path for path in (best, last) if _is_whole(path)]
    for path in (path for path in (best, last) if path not in whole and (whole or path.exists())):
        if whole:
            log.warning("%s was damaged, so %s takes its place", path.name, whole[0].name)
            _copy(whole[0], path)
        else:
            log.warning("%s was damaged; the next validation writes it anew", path.name)
            path.unlink()
        if path == best:
            _write(folder.best_score, "0")
    return bool(whole)


def _is_whole(archive: Path) -> bool:
    try:
        with zipfile.ZipFile(archive) as content:
            return content.testzip() is None
    except (FileNotFoundError, zipfile.BadZipFile, zlib.error, EOFError):
        return False


def _write(file: Path, text: str) -> None:
    with replacing(file) as place:
        place.write_text(text)


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as place:
        shutil.copyfile(source, place)
