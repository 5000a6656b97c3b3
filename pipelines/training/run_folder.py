"""Claiming the folder of a training run, on a disk or in an object store."""

import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from kdet.detectors.base import Detector
from kdet.errors import InputError
from kdet.pipelines.scoring.run_records import TIME_FILE, read_time
from kdet.storage.atomic import replacing
from kdet.storage.paths import unused_path
from kdet.storage.reading import StrPath, read_yaml
from kdet.storage.remote import Remote, is_remote

LOCK = ".lock"
_CHECKPOINTS = "checkpoint"
_LOG = "logs/train.log"


class RunFolder:
    """A run works in `path`. If the run is `remote`, that is a copy, which `publish` uploads."""

    def __init__(self, path: Path, remote: Remote | None = None) -> None:
        self.path, self.remote = path, remote
        self.location: str | Path = remote.url if remote else path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.json"
        self.log = path / _LOG
        self.checkpoints = path / _CHECKPOINTS
        self.start = self.checkpoints / "start.keras"
        self.config_copy = self.checkpoints / "settings.yaml"
        self.images = self.checkpoints / "images.json"
        self.data_digest = self.checkpoints / "data.txt"  # what older runs have in place of that
        self.retried = self.checkpoints / "retried.txt"  # the step of a doubtful checkpoint
        self.divergence = path / "diverged.json"  # where the loss was not finite, and at what rate
        self.best_score = self.checkpoints / "best.txt"  # the AP of best.keras
        self.earlier_seconds: float | None = None  # that the run took before it was resumed
        self.owner = ""  # a store has no locks, so the latest run to publish there owns the folder
        self.has_published = False
        self.published = self._versions() if remote else {}

    def checkpoint(self, stage: int) -> Path:
        return self.checkpoints / (f"stage{stage}.npz" if stage else "latest.npz")

    def has_progress(self) -> bool:
        files = (self.path / "last.keras", self.divergence, *self.checkpoints.glob("*.npz"))
        return any(file.exists() for file in files)

    def has_finished(self) -> bool:
        return self.metrics.exists() and not self.start.exists()

    def is_a_runs(self) -> bool:
        """Whether kdet made this folder. A user's project may have a config.yaml too."""
        if self.start.exists():
            return True
        if not self.config.is_file() or "format_version" not in read_yaml(self.config):
            return False
        only_ours = set(_names(self.path)) <= {self.config.name, _CHECKPOINTS, "data"}
        return only_ours or (self.path / "best.keras").exists()

    def note_time(self, seconds: float, device: str) -> None:
        """For `kdet compare`. `seconds` are those of this command."""
        if self.earlier_seconds is not None:
            note = {"seconds": round(self.earlier_seconds + seconds, 1), "device": device}
            with replacing(self.path / TIME_FILE) as place:
                place.write_text(json.dumps(note) + "\n")

    def finish(self) -> None:
        self.publish()
        self.start.unlink(missing_ok=True)
        self.clear(f"{_CHECKPOINTS}/*.npz", f"{_CHECKPOINTS}/*.txt")
        for file in (self.config_copy, self.images, self.divergence):
            file.unlink(missing_ok=True)
        _remove_if_empty(self.checkpoints)
        self.publish()

    def publish(self) -> None:
        if not (self.remote and self.owner):
            return
        if not self.has_published:
            self.remote.write(LOCK, self.owner.encode())
        elif self.remote.read(LOCK) != self.owner.encode():
            self.owner = ""
            raise InputError(f"{self.location}: another run has taken over this folder")
        self.has_published = True
        versions = self._versions()
        # The upload may be cut short. A checkpoint or metrics.json implies that the files before
        # it are there, so these go last, and the config goes first.
        last = [self.start, *sorted(self.checkpoints.glob("stage*")), self.checkpoint(0)]
        ranks = {path: n for n, path in enumerate([*last, self.metrics], 1)} | {self.config: -1}
        for name in sorted(versions, key=lambda name: ranks.get(self.path / name, 0)):
            if versions[name] != self.published.get(name):
                self.remote.upload(name, self.path)
        # Files are removed in the opposite order, except that start.keras goes first.
        ranks[self.start] = len(ranks)
        gone = self.published.keys() - versions.keys()
        for name in sorted(gone, key=lambda name: -ranks.get(self.path / name, 0)):
            self.remote.remove(name)
        self.published = versions

    def clear(self, *patterns: str) -> None:
        for path in (path for pattern in patterns for path in self.path.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()

    def _versions(self) -> dict[str, int]:
        files = (path for path in self.path.rglob("*") if path.is_file())
        return {path.relative_to(self.path).as_posix(): path.stat().st_mtime_ns for path in files}


def previous(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"before-{checkpoint.name}")


def choose_location(out: StrPath | None, model: str | None, resume: bool) -> str:
    """`out`, or else a new runs/<model>, runs/<model>-2, ..., or the latest of them to resume."""
    if out is not None:
        return os.fspath(out)
    if resume:
        name = re.compile(rf"{re.escape(model)}(-\d+)?" if model else ".*")
        runs = [f for f in Path("runs").glob("*/config.yaml") if name.fullmatch(f.parent.name)]
        if runs:
            return str(max(runs, key=lambda file: file.stat().st_mtime_ns).parent)
    if model is None:
        raise InputError("there is no run to resume in runs/; give its folder as --out")
    return str(unused_path(Path("runs", model)))


@contextmanager
def opened(location: str) -> Iterator[RunFolder]:
    """Open a run's folder for reading. A remote one is fetched, without TensorBoard's files."""
    if not is_remote(location):
        yield RunFolder(Path(location))
        return
    remote = Remote(location)
    with tempfile.TemporaryDirectory(prefix="kdet-run-") as copy:
        logs = (_LOG, TIME_FILE)
        names = [n for n in remote.listing() if n in logs or not n.startswith((LOCK, "logs/"))]
        remote.download(names, Path(copy))
        yield RunFolder(Path(copy), remote)


@contextmanager
def claimed(location: str, resume: bool) -> Iterator[RunFolder]:
    """Lock a folder for this run. It must be new or empty or, with `resume`, hold a run.

    A new run that fails before its first checkpoint clears up, so that the same command can be
    run again.
    """
    remedy = "choose another --out, or delete it"
    if not resume:
        remedy += ", or go on with its run by --resume"
    taken = InputError(f"{location}: already exists; {remedy}")
    if is_remote(location):
        names = Remote(location).listing().keys() - {LOCK}
        if names and not (resume and "config.yaml" in names):
            raise taken
    with opened(location) as folder, ExitStack() as stack:
        path = folder.path
        if not path.exists():
            path.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove_if_empty, path)
        elif not path.is_dir() or (_names(path) and not folder.is_a_runs()):
            raise taken
        stack.enter_context(_locked(folder))
        new = not _names(path)
        if not new and not resume:
            raise taken
        # A run that was killed may have left these behind.
        folder.clear(".partial-*", ".features-*", f"{_CHECKPOINTS}/.partial-*")
        # A run that has trained without noting its time will never know the whole of it.
        folder.earlier_seconds = read_time(path)[0] if folder.has_progress() else 0.0
        try:
            yield folder
        except BaseException:
            if new and not folder.has_progress():
                folder.clear(_CHECKPOINTS, "data", "logs", "history*.csv", "config.yaml")
            raise


def _names(path: Path) -> list[str]:
    return [name for name in os.listdir(path) if name != LOCK and not name.startswith(".partial-")]


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()


@contextmanager
def _locked(folder: RunFolder) -> Iterator[None]:
    file = folder.path / LOCK
    if folder.remote:
        folder.owner = uuid.uuid4().hex
        try:
            yield
        finally:
            if folder.has_published and folder.owner:
                folder.publish()
                folder.remote.remove(LOCK)
        return
    lock = filelock.FileLock(file, blocking=False)  # the system frees it if the process dies
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"{folder.location}: another run is using this folder") from None
    try:
        yield
    finally:
        # Deleting it first keeps the next run from locking a file that is about to vanish.
        with suppress(PermissionError):  # Windows refuses that, and there `release` deletes it
            file.unlink(missing_ok=True)
        lock.release()


def save_as(model: Detector, folder: Path, first: str, *others: str) -> None:
    """Save `model` under each name. An older file stays until the new one is whole."""
    with replacing(folder / first) as place:
        model.save(place)
    for name in others:
        with replacing(folder / name) as place:
            shutil.copyfile(folder / first, place)
