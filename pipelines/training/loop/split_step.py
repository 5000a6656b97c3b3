"""One update from a batch that is split among devices, among passes, or both."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import keras
import tensorflow as tf

from kdet.detectors.base import Detector
from kdet.networks.conv_norm import ConvNorm
from kdet.pipelines.training.cluster import Cluster
from kdet.pipelines.training.loop.centring import means_of, set_means
from kdet.pipelines.training.loop.steps import for_each_size, loss_vector, prefetched


class SplitStep:
    """A `Step` whose dataset has the rows of one device's pass in each batch.

    Each device has a model and an optimizer of its own, and applies the sum of all devices'
    gradients, so no weights are sent. They are made outside the strategy's scope. Inside it, Keras
    would clip each replica's gradient by itself, and could neither accumulate nor use XLA.
    """

    def __init__(
        self,
        model: Detector,
        new_optimizer: Callable[[], keras.optimizers.Optimizer],
        cluster: Cluster,
        passes: int,
    ) -> None:
        self.model, self.passes = model, passes
        self.alone = cluster.replicas == 1
        self.strategy = tf.distribute.get_strategy() if self.alone else cluster.strategy
        home = model.weights[0].value.device
        self.replicas = []
        for device in [home] if self.alone else self.strategy.extended.worker_devices:
            with tf.device(device):
                own = model if _is_same(device, home) else _copy(model, new_optimizer())
                self.replicas.append(_Replica(own, device, passes))
        self.add_pass = for_each_size(model, self._new_pass)
        for replica in self.replicas:
            replica.model.train_function = model.train_function  # it tells them the size
        self.update = tf.function(self._update, autograph=False)

    def placed(self, batches: tf.data.Dataset) -> Iterator[Any]:
        if self.alone:
            parts = prefetched(batches, self.replicas[0].device)
        else:
            parts = iter(self.strategy.distribute_datasets_from_function(lambda _: batches))
        while batch := list(islice(parts, self.passes)):
            yield batch

    def __call__(self, batch: Any) -> tf.Tensor:
        return self.update([self.add_pass(x, y) for x, y in batch])

    def set_rate(self, rate: float) -> None:
        for replica in self.replicas:
            replica.model.optimizer.learning_rate = rate

    def sync(self) -> None:
        if all(replica.model is not self.model for replica in self.replicas):
            _assign(self.model, self.replicas[0].model)

    def _new_pass(self) -> Callable[[Any, Any], tf.Tensor]:
        def add_pass(x: Any, y: Any) -> tf.Tensor:
            losses = self.strategy.run(lambda x, y: self._here().add_pass(x, y), (x, y))
            return self.strategy.experimental_local_results(losses)[0]

        # Replicas cannot talk from inside XLA, so among several only their parts are compiled.
        jit_compile = self.alone and self.model.jit_compile
        return tf.function(add_pass, jit_compile=jit_compile, autograph=False)

    def _update(self, losses: list[tf.Tensor]) -> tf.Tensor:
        def summed() -> list[tf.Tensor]:
            sums = [total.read_value() for total in self._here().sums]
            return tf.distribute.get_replica_context().all_reduce("SUM", sums)

        gradients = self.strategy.experimental_local_results(self.strategy.run(summed))
        for replica, own in zip(self.replicas, gradients, strict=True):
            with tf.device(replica.device):
                replica.apply(own)
        return tf.add_n(losses) / self.passes

    def _here(self) -> "_Replica":
        number = tf.distribute.get_replica_context().replica_id_in_sync_group
        return self.replicas[int(tf.get_static_value(number)) % len(self.replicas)]


class _Replica:
    def __init__(self, model: Detector, device: str, passes: int) -> None:
        self.model, self.device, self.passes = model, device, passes
        self.sums = [tf.Variable(tf.zeros(weight.shape)) for weight in model.trainable_weights]
        # Batch norm's statistics and counters, which the forward pass changes.
        frozen = set(_frozen(model))
        self.statistics = [w for w in model.non_trainable_weights if id(w) not in frozen]
        self.add = tf.function(self._add, jit_compile=model.jit_compile, autograph=False)
        self.apply = tf.function(self._apply, jit_compile=model.jit_compile, autograph=False)

    def add_pass(self, x: Any, y: Any) -> tf.Tensor:
        model, context = self.model, tf.distribute.get_replica_context()
        before = [tf.identity(weight) for weight in self.statistics]
        model.reset_metrics()
        with tf.GradientTape() as tape:
            share = model.compute_loss(x, y)
            scaled = model.optimizer.scale_loss(share)
        self.add(tape.gradient(scaled, model.trainable_weights, unconnected_gradients="zero"))
        logs = {mean.name: mean.result() for mean in model.loss_means}
        losses = loss_vector(model, {"loss": share * context.num_replicas_in_sync, **logs})
        changes = [weight - old for weight, old in zip(self.statistics, before, strict=True)]
        losses, changes = context.all_reduce("MEAN", (losses, changes))
        for weight, old, change in zip(self.statistics, before, changes, strict=True):
            weight.assign(old + change)
        return losses

    def _add(self, gradients: list[tf.Tensor]) -> None:
        for total, gradient in zip(self.sums, gradients, strict=True):
            total.assign_add(tf.convert_to_tensor(gradient) / self.passes)

    def _apply(self, gradients: list[tf.Tensor]) -> None:
        self.model.optimizer.apply(gradients, self.model.trainable_weights)
        for total in self.sums:
            total.assign(tf.zeros_like(total))


def _is_same(device: str, other: str) -> bool:
    """Of two devices on this machine."""
    return device.rpartition("device:")[2] == other.rpartition("device:")[2]


def _copy(model: Detector, optimizer: keras.optimizers.Optimizer) -> Detector:
    copy = model.rebuilt()
    for own, twin in zip(model.network.layers, copy.network.layers, strict=True):
        if not own.trainable:  # a config lacks the parts that a stage has frozen
            twin.trainable = False
    set_means(copy, means_of(model))
    copy.compile(optimizer, jit_compile=model.jit_compile)
    copy.optimizer.build(copy.trainable_weights)
    _assign(copy, model)
    return copy


def _assign(target: Detector, source: Detector) -> None:
    ours, theirs = ([*model.variables, *model.optimizer.variables] for model in (target, source))
    for variable, other in zip(ours, theirs, strict=True):
        variable.assign(other.value)


def _frozen(model: keras.Model) -> Iterator[int]:
    """The ids of the weights that no step changes."""
    for layer in model.layers:
        if not layer.trainable or (isinstance(layer, ConvNorm) and layer.frozen_norm):
            yield from map(id, layer.weights)
        elif isinstance(layer, keras.Model):
            yield from _frozen(layer)
