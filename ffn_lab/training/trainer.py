"""Runs the compiled step on every replica, several steps a call."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ffn_lab.config import Config
from ffn_lab.data.rows import Split
from ffn_lab.models import builder
from ffn_lab.records.run import Scores
from ffn_lab.records.spec import DataSpec
from ffn_lab.training import batches, scores
from ffn_lab.training.batches import Batch
from ffn_lab.training.cluster import Cluster
from ffn_lab.training.state import State
from ffn_lab.training.step import Step, Tensors


class StepLog(NamedTuple):
    """One value a step."""

    loss: np.ndarray
    accuracy: np.ndarray
    auxiliary_loss: np.ndarray
    gradient_norm: np.ndarray
    loss_scale: np.ndarray
    signal: np.ndarray  # Not 0 when any worker was asked to stop.


class Trainer:
    """One compiled model. The seed, learning rate and weight decay are values that a run brings."""

    def __init__(self, config: Config, spec: DataSpec, cluster: Cluster) -> None:
        self.cluster = cluster
        self._spec = spec
        self._batch_size = config.train.batch_size
        self._lanes = batches.lanes(config, cluster)
        core = builder.build_core(config.model, spec, precision=config.train.precision)
        self.state = State(core, config.train.optimizer, cluster)
        self._step = Step(core, self.state.stacks, config, spec)
        self._traced: Callable[..., tf.Tensor] | None = None
        self._score = tf.function(self._score_on_replicas, autograph=False)

    def train(self, batch: Batch, rates: np.ndarray, decay: float, signal: int = 0) -> StepLog:
        """Take one step for each rate."""
        if self._traced is None:
            # The number of steps is left open, so that one graph serves every call.
            specs = [tf.TensorSpec((len(a), None, *a.shape[2:]), a.dtype) for a in batch]
            signature = [Batch(*specs), tf.TensorSpec([None]), tf.TensorSpec([]), tf.TensorSpec([])]
            self._traced = tf.function(self._steps, input_signature=signature, autograph=False)
        return StepLog(*self._traced(batch, rates, np.float32(decay), np.float32(signal)).numpy().T)

    def evaluate(self, split: Split) -> Scores:
        return scores.from_rows(self.score_rows(split), split, self._spec)

    def score_rows(self, split: Split) -> np.ndarray:
        """(3, examples): loss, correct labels and labels. The loss has no smoothing or penalty."""
        layout, rows = batches.Layout(self._batch_size, self.cluster), np.zeros((3, len(split)))
        with batches.ahead(batches.evaluation_batches(split, layout)) as feed:
            for x, labels, places, is_real in feed:
                rows[:, places[is_real]] = self._score(x, labels).numpy()[:, is_real]
        return self.cluster.total(rows)

    def _steps(
        self, batch: Batch, rates: tf.Tensor, decay: tf.Tensor, signal: tf.Tensor
    ) -> tf.Tensor:
        def one(index: tf.Tensor, log: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            shares = self.cluster.distribute(Batch(*(array[:, index] for array in batch)))
            row = self.cluster.strategy.run(
                self._replica_step, (shares, rates[index], decay, signal)
            )
            return index + 1, log.write(index, self.cluster.first(row))

        steps = tf.size(rates)
        start = (0, tf.TensorArray(tf.float32, steps))
        return tf.while_loop(lambda i, _: i < steps, one, start, parallel_iterations=1)[1].stack()

    @tf.autograph.experimental.do_not_convert
    def _replica_step(
        self, batch: Batch, rate: tf.Tensor, decay: tf.Tensor, signal: tf.Tensor
    ) -> tf.Tensor:
        values = tf.nest.map_structure(lambda variable: variable.read_value(), self.state.variables)
        buffers = values.buffers
        sums: Tensors = []
        for index in range(batch.inputs.shape[0]):
            if index % self._lanes == 0:
                earlier = sums
            with tf.control_dependencies(earlier):  # One batch in memory at a time.
                micro_batch = Batch(*(array[index] for array in batch))
            gradients, buffers, metrics = self._step.backward(
                values.weights, buffers, values.counters, micro_batch
            )
            terms = [*gradients, metrics]
            sums = [a + b for a, b in zip(sums, terms, strict=True)] if sums else terms
        if self.cluster.replicas > 1:
            sums, buffers, signal = self._combined(sums, buffers, signal)
        *gradients, metrics = sums
        new, norm = self._step.update(values, gradients, buffers, rate, decay)
        tf.nest.map_structure(
            lambda variable, value: variable.assign(value), self.state.variables, new
        )
        return tf.stack([*tf.unstack(metrics), norm, new.counters[1], signal])

    def _combined(
        self, sums: Tensors, buffers: Tensors, signal: tf.Tensor
    ) -> tuple[Tensors, Tensors, tf.Tensor]:
        """Gradients and metrics summed over replicas, and buffers averaged, in one exchange."""
        means = [tf.cast(buffer, tf.float32) / self.cluster.replicas for buffer in buffers]
        tensors = [*sums, *means, signal]
        flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
        flat = tf.distribute.get_replica_context().all_reduce("SUM", flat)
        pieces = tf.split(flat, [tensor.shape.num_elements() for tensor in tensors])
        *totals, signal = (tf.reshape(p, t.shape) for p, t in zip(pieces, tensors, strict=True))
        buffers = [
            tf.cast(mean, own.dtype) if own.dtype.is_floating else own
            for mean, own in zip(totals[len(sums) :], buffers, strict=True)
        ]
        return totals[: len(sums)], buffers, signal

    def _score_on_replicas(self, *arrays: tf.Tensor) -> tf.Tensor:
        @tf.autograph.experimental.do_not_convert
        def score(*rows: tf.Tensor) -> tf.Tensor:
            weights, buffers = tf.nest.map_structure(
                lambda v: v.read_value(), self.state.variables[:2]
            )
            return self._step.score(weights, buffers, *rows)

        strategy = self.cluster.strategy
        rows = strategy.run(score, self.cluster.distribute(arrays))
        return tf.stack(strategy.experimental_local_results(rows), 1)
