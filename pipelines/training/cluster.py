"""The devices of a training run, and what its processes tell each other."""

import functools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from kdet.errors import InputError

_LOST = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.DeadlineExceededError,
    tf.errors.CancelledError,
)


class Cluster:
    """`workers` processes, of which this is number `worker`, with `replicas` devices in all.

    Default: the machines in TF_CONFIG, or else this one's GPUs.
    """

    def __init__(self, strategy: tf.distribute.Strategy | None = None) -> None:
        if tf.distribute.has_strategy():
            raise InputError("pass the strategy to kdet.train as `strategy`, outside its scope")
        self.strategy = strategy or _default_strategy(os.environ.get("TF_CONFIG", ""))
        self.replicas: int = self.strategy.num_replicas_in_sync
        self.worker, self.workers = 0, 1
        if (resolver := self.strategy.cluster_resolver) and (spec := resolver.cluster_spec()):
            tasks = [(job, n) for job in sorted(spec.jobs) for n in spec.task_indices(job)]
            self.worker = tasks.index((resolver.task_type, resolver.task_id))  # "chief" sorts first
            self.workers = len(tasks)
        self._summed = tf.function(
            self._sum, input_signature=[tf.TensorSpec([None], tf.int64)], autograph=False
        )

    @property
    def is_chief(self) -> bool:
        return self.worker == 0

    def anywhere(self, flag: bool) -> bool:
        """Whether any worker gave true. Every worker must call this, and waits for the others."""
        return flag if self.workers == 1 else bool(self._summed([int(flag)])[0])

    def wait(self) -> None:
        self.anywhere(False)

    @contextmanager
    def led_by_chief(self) -> Iterator[dict[str, Any]]:
        """A dict for the chief to fill. On leaving, every worker has its content, or its error."""
        shared: dict[str, Any] = {}
        try:
            yield shared
        except Exception as error:
            if self.is_chief:
                self._broadcast({"error": f"the chief stopped: {error}"})
            raise
        shared |= self._broadcast(shared)
        if "error" in shared:
            raise InputError(shared["error"])

    @contextmanager
    def naming_lost_workers(self) -> Iterator[None]:
        try:
            yield
        except _LOST as error:
            if self.workers == 1:
                raise
            raise InputError("a worker was lost; start them all again with --resume") from error

    def _broadcast(self, message: dict[str, Any]) -> dict[str, Any]:
        if self.workers == 1:
            return message
        text = json.dumps(message).encode() if self.is_chief else b""
        length = int(self._summed([len(text)])[0])
        return json.loads(bytes(self._summed(list(text.ljust(length, b"\0"))).numpy().tolist()))

    def _sum(self, values: tf.Tensor) -> tf.Tensor:
        """Over the workers."""
        total = self.strategy.reduce("SUM", self.strategy.run(tf.identity, (values,)), axis=None)
        return total // (self.replicas // self.workers)


@functools.cache  # a process can join a cluster only once
def _default_strategy(tf_config: str) -> tf.distribute.Strategy:
    if tf_config and _task_count(tf_config) > 1:
        if keras.backend.backend() != "tensorflow":
            raise InputError("training on several machines needs KERAS_BACKEND=tensorflow")
        return tf.distribute.MultiWorkerMirroredStrategy()
    if keras.backend.backend() == "tensorflow" and len(tf.config.list_logical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def _task_count(tf_config: str) -> int:
    try:
        settings: Any = json.loads(tf_config)
        if not (jobs := settings.get("cluster")):
            return 1
        task = settings["task"]
        if jobs.keys() <= {"chief", "worker"} and 0 <= int(task["index"]) < len(jobs[task["type"]]):
            return sum(map(len, jobs.values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise InputError(
        'TF_CONFIG must be JSON with a "cluster" of "worker" and at most one "chief", '
        'and a "task" with the "type" and "index" of one of them'
    )
