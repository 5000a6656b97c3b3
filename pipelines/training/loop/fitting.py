"""The training loop of a run. Unlike `fit`, it works across machines and from mid-epoch."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kdet.augment.mosaic import PARTS, Mosaic
from kdet.backend.gpu import device_name
from kdet.detectors.base import Detector
from kdet.detectors.multi_scale import Size, SizeSwitch
from kdet.errors import InputError
from kdet.evaluation.callback import deciding_score, is_due
from kdet.pipelines.datasets.dataset import Dataset
from kdet.pipelines.feeding.feed import Feed
from kdet.pipelines.training.cluster import Cluster
from kdet.pipelines.training.loop.background import Background
from kdet.pipelines.training.loop.centring import centre, means_of, set_means, uncentre
from kdet.pipelines.training.loop.checkpoint import (
    DivergenceError,
    Position,
    Snapshot,
    restore_checkpoint,
)
from kdet.pipelines.training.loop.deadline import Deadline
from kdet.pipelines.training.loop.history import History
from kdet.pipelines.training.loop.interrupts import HeldSignals
from kdet.pipelines.training.loop.progress import Progress, say
from kdet.pipelines.training.loop.run_ahead import RunAhead
from kdet.pipelines.training.loop.split_step import SplitStep
from kdet.pipelines.training.loop.steps import Step, compile_for, loss_names, step_for
from kdet.pipelines.training.loop.validation import Validation, ValidationData, since_best
from kdet.pipelines.training.optimizer import make_optimizer, make_schedule
from kdet.pipelines.training.run_folder import RunFolder, previous
from kdet.pipelines.training.settings import TrainConfig
from kdet.storage.atomic import replacing

log = logging.getLogger(__name__)

STEPS_BETWEEN_VOTES = 8  # of several machines, on whether to stop; each one waits for the device


@dataclass(frozen=True)
class Fitting:
    """What the stages of a run share."""

    config: TrainConfig  # completed
    dataset: Dataset
    folder: RunFolder
    cluster: Cluster
    began: float = field(default_factory=time.monotonic)  # the command, for `minutes`

    @property
    def rows_at_once(self) -> int:
        """On one device."""
        assert self.config.batch_size is not None
        return self.config.batch_size // (self.cluster.replicas * self.config.accumulate)

    def fit(
        self, model: Detector, training: Feed, stage: int = 0, saved_as: Detector | None = None
    ) -> None:
        """Train from the stage's checkpoint, if it has one, and leave the final weights in `model`.

        Stages from 1 are the early ones of a recipe. Only stage 0 is validated and saved, with
        the settings of `saved_as` if that is given.
        """
        _Stage(self, model, stage, training).train(training, saved_as or model)
        uncentre(model, means_of(model))

    def note_time(self) -> None:
        self.folder.note_time(time.monotonic() - self.began, device_name())

    def say(self, line: str) -> None:
        """On the chief's standard error, and in the run's log file."""
        if self.cluster.is_chief:
            say(self.folder.log, line)


@dataclass(frozen=True)
class _Chief:
    """What only the first worker has."""

    progress: Progress
    history: History
    validation: Validation | None

    def close(self) -> None:
        self.progress.close()
        self.history.close()


class _Stage:
    """The host starts steps ahead of the device, and a second thread writes the files."""

    def __init__(self, run: Fitting, model: Detector, number: int, training: Feed) -> None:
        config = run.config
        assert config.epochs and config.batch_size
        self.run, self.model, self.number = run, model, number
        self.epochs, self.every = config.epochs, config.validate_every
        self.steps = math.ceil(len(training) / config.batch_size)
        self.rows = config.batch_size // run.cluster.workers
        self.file = run.folder.checkpoint(number)
        self.saved_at = time.monotonic()
        self.signals = HeldSignals()
        self.background = Background(when_idle=run.folder.publish)
        self.chief: _Chief | None = None
        self.compiled_sizes: set[Size] = set()

        # tf.data mixes this into every other seed. With 0 here, it refuses a tensor as a seed.
        keras.utils.set_random_seed(self._seed("global", 0))
        self.new_optimizer = partial(make_optimizer, config, self.epochs * self.steps)
        compile_for(model, config, self.epochs * self.steps)
        model.optimizer.build(model.trainable_weights)
        if self.file.exists():
            self.position = restore_checkpoint(self.file, model)
            if self.position.input_means:
                set_means(model, self.position.input_means)
        else:
            self.position = Position()
            if config.optimizer == "muon":
                self.position.input_means = centre(model, training)
            weights = set(map(id, model.weights))
            for n, state in enumerate(v for v in model.variables if id(v) not in weights):
                state.assign([self._seed("generator", n), 0])
        self.deadline = self._deadline() if config.minutes else None

    def _deadline(self) -> Deadline:
        model, config = self.model, self.run.config
        assert config.batch_size
        # A forward pass is about half a step, but of whole images where a step may see crops.
        seen = math.prod(min((config.crop or side) / side, 1) for side in model.image_size)
        validation = len(self.run.dataset.split("val")) / config.batch_size / 2 / seen
        return Deadline(config, self.position, self.run.began, self.epochs * self.steps, validation)

    def train(self, training: Feed, saved_as: Detector) -> None:
        model, position = self.model, self.position
        if position.finished:
            if self.run.cluster.is_chief:  # version 0.1.0 counted this stage's epochs from 0
                History(self.run.folder.path, self.number).write_table(position.history)
            return
        self._announce()
        self.step = self._step_function()
        if self.deadline:
            self.step.set_rate(self.deadline.rate())
        self.ahead = RunAhead(self.step, self.step.placed(self._batches(training)))
        with ExitStack() as stack:
            stack.enter_context(self._noting_divergence())
            stack.enter_context(self.signals)
            if self.run.cluster.is_chief:
                self.chief = stack.enter_context(closing(self._chief(training, saved_as)))
            stack.enter_context(self.background)
            while not position.finished:
                self._epoch()
            self.step.sync()
            model.optimizer.finalize_variable_values(model.trainable_weights)
            self._save()

    @contextmanager
    def _noting_divergence(self) -> Iterator[None]:
        """For `recovery`, which then goes back far enough."""
        try:
            yield
        except DivergenceError as error:
            if self.run.cluster.is_chief:
                note = self.run.config.model_dump(include={"learning_rate", "clip_norm"})
                note |= {"checkpoint": self.file.name, "step": error.step}
                with replacing(self.run.folder.divergence) as place:
                    place.write_text(json.dumps(note))
            raise

    def _announce(self) -> None:
        model, run = self.model, self.run
        length = f"{run.config.minutes:g} minutes, in" if self.deadline else self.epochs
        line = f"{length} epochs of {self.steps} steps, {model.dtype_policy.name}"
        if model.jit_compile:
            line += " with XLA"
        if run.cluster.replicas > 1:
            line += f", on {run.cluster.replicas} devices"
        if self.position.step:
            line += f"; resuming after step {self.position.step}"
        elif not self.number and run.folder.best_score.exists():
            line += "; starting over, since the run had no checkpoint yet"
        run.say(line)
        if run.rows_at_once < PARTS and any(isinstance(x, Mosaic) for x in model.augmentation):
            log.warning("Mosaic is off: it needs %d images in each pass of each device", PARTS)

    def _step_function(self) -> Step:
        model, cluster, passes = self.model, self.run.cluster, self.run.config.accumulate
        step: Step
        if cluster.replicas * passes > 1:
            step = SplitStep(model, self.new_optimizer, cluster, passes)
        else:
            step = step_for(model)
        if isinstance(model.train_function, SizeSwitch):
            model.train_function.seek(self._seed("size", 0), self.position.step, passes)
        return step

    def _batches(self, training: Feed) -> tf.data.Dataset:
        cluster, epoch = self.run.cluster, len(self.position.history)
        return training.shard(cluster.worker, cluster.workers).epochs(
            self.run.rows_at_once,
            seeds=[self._seed("order", n) for n in range(epoch, self.epochs)],
            length=self.steps * self.rows,
            skip=(self.position.step - epoch * self.steps) * self.rows,
        )

    def _chief(self, training: Feed, saved_as: Detector) -> "_Chief":
        run, validation = self.run, None
        if not self.number:
            data = ValidationData(run.dataset, training, run.rows_at_once, self._seed("norms", 0))
            validation = Validation(self.model, saved_as, data, run.folder, self.background)
        to_come = sum(map(self._is_validated, range(len(self.position.history), self.epochs)))
        progress = Progress(
            run.folder.log, self.epochs, self.steps, self.position.step, to_come, self.deadline
        )
        return _Chief(progress, History(run.folder.path, self.number), validation)

    @cached_property
    def _schedule(self) -> Callable[[int], Any]:
        return make_schedule(self.run.config, self.epochs * self.steps)

    def _is_out_of_time(self) -> bool:
        return self.deadline is not None and self.deadline.is_up()

    def _is_validated(self, epoch: int) -> bool:
        if self._is_out_of_time():
            return True
        if self.every is None:
            return self.deadline is not None and self.deadline.wants_validation()
        return not self.number and is_due(epoch, self.every, self.epochs)

    def _epoch(self) -> None:
        position, cluster = self.position, self.run.cluster
        end = (len(position.history) + 1) * self.steps
        while position.step < end and not self._is_out_of_time():
            self._start_step()
            # Several machines must all find a bad loss or a signal at the same step.
            if cluster.workers > 1 and position.step % STEPS_BETWEEN_VOTES:
                continue
            if cluster.workers > 1 or self.ahead.is_due():
                self._read_losses()
            self._stop_if_signalled()
            if time.monotonic() - self.saved_at >= 60 * self.run.config.checkpoint_minutes:
                self._checkpoint()
        self._read_losses()
        row = self._means() | self._validate()
        self._stop_if_signalled()
        position.history.append(row)
        position.losses = {}
        out_of_patience = self._record(row)
        is_last = end == self.epochs * self.steps or self._is_out_of_time()
        position.finished = cluster.anywhere(out_of_patience or is_last)

    def _start_step(self) -> None:
        """A step that compiles is read by itself, and says nothing of the run's pace."""
        sizes = self.model.train_function
        size = sizes.size if isinstance(sizes, SizeSwitch) else self.model.image_size
        if compiles := size not in self.compiled_sizes:
            self._read_losses()
        self.ahead.start_step()
        self.position.step += 1
        if compiles:
            self.compiled_sizes.add(size)
            self._read_losses(is_timed=False)

    def _read_losses(self, is_timed: bool = True) -> None:
        """Wait for the device. Nothing is saved or validated without this."""
        if not self.ahead.unread:
            return
        position, stretch = self.position, self.ahead.read()
        first = position.step - len(stretch.losses) + 1
        for step, values in enumerate(stretch.losses.tolist(), first):
            losses = dict(zip(loss_names(self.model), values, strict=True))
            if not math.isfinite(losses["loss"]):
                names = [name for name in self.model.loss_names if not math.isfinite(losses[name])]
                verb = "are" if len(names) > 1 else "is"
                raise DivergenceError(f"{' and '.join(names) or 'the loss'} {verb}", step)
            for name, value in losses.items():
                position.losses[name] = position.losses.get(name, 0.0) + value
        self.background.check()
        if self.deadline:
            self.deadline.stepped(len(stretch.losses), stretch.seconds, is_timed)
            self.step.set_rate(self.deadline.rate())
        if self.chief:
            self.chief.progress.stepped(stretch, self._means(), is_timed)

    def _means(self) -> dict[str, float]:
        done = self.position.step - len(self.position.history) * self.steps
        return {name: self.position.losses[name] / done for name in loss_names(self.model)}

    def _validate(self) -> dict[str, float]:
        epoch, began = len(self.position.history), time.perf_counter()
        if not (self.chief and self.chief.validation and self._is_validated(epoch)):
            return {}
        self.step.sync()
        figures = self.chief.validation.measure(lambda: bool(self.signals.received))
        self.chief.progress.validated(seconds := time.perf_counter() - began)
        if self.deadline:
            self.deadline.validated(seconds, self.chief.validation.norm_seconds)
        return figures

    def _record(self, row: dict[str, float]) -> bool:
        """Write what an epoch has added, and tell whether the run is out of patience."""
        if not self.chief:
            return False
        history, waited = self.position.history, 0
        self.chief.progress.end_epoch(row)
        if self.chief.validation and "val_AP" in row:
            waited = since_best(history)
            self.chief.validation.save(self.position.step, deciding_score(row), is_best=not waited)
        rate = self.deadline.rate if self.deadline else partial(self._schedule, self.position.step)
        self.background.submit(partial(self.chief.history.write, [*history], rate))
        self.background.submit(self.run.note_time)
        if out_of_patience := 0 < self.run.config.patience <= waited:
            self.run.say(f"Stopping early: no better AP in {waited} validations")
        return out_of_patience

    def _stop_if_signalled(self) -> None:
        if self.run.cluster.anywhere(bool(self.signals.received)):
            self._checkpoint()
            self.background.wait()
            self.run.cluster.wait()  # a scheduler may kill the chief once another worker has left
            self.run.say(f"Stopped after step {self.position.step}; go on with --resume")
            self.signals.leave()

    def _checkpoint(self) -> None:
        self._read_losses()
        self.step.sync()
        self._save()

    def _save(self) -> None:
        if self.chief:
            self.background.wait()  # so that there is one snapshot at most
            # In a store, the older one would have to be uploaded again under its new name.
            older = None if self.run.folder.remote else previous(self.file)
            snapshot = Snapshot(self.model, self.position)
            self.background.submit(partial(snapshot.save, self.file, older))
            self.background.submit(self.run.note_time)
        self.saved_at = time.monotonic()

    def _seed(self, purpose: str, count: int) -> int:
        entropy = [self.run.config.seed, self.number, count, *purpose.encode()]
        return int(np.random.default_rng(entropy).integers(1, 2**30))


@contextmanager
def naming_lack_of_memory(config: TrainConfig, model: Detector) -> Iterator[None]:
    try:
        yield
    except (tf.errors.ResourceExhaustedError, RuntimeError) as error:
        text = str(error)
        if "No space left on device" in text:  # TensorBoard's writer
            raise InputError("no space is left on the run folder's disk") from error
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in text:  # JAX's word
            raise
        raise InputError(
            "the device ran out of memory on batches of {} at {}x{} px. Raise --accumulate, which "
            "keeps the batch size, or lower --batch-size or --image-size".format(
                config.batch_size, *model.training_sizes()[-1]
            )
        ) from error
