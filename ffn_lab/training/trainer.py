"""Runs the compiled step on every replica, several steps a call."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2

from ffn_lab.config import Config
from ffn_lab.data import splits
from ffn_lab.data.rows import Split
from ffn_lab.models import builder, freezing, params
from ffn_lab.records.run import Scores
from ffn_lab.records.spec import DataSpec
from ffn_lab.training import batches, scores
from ffn_lab.training.batches import Batch
from ffn_lab.training.cluster import Cluster
from ffn_lab.training.stacks import Stacks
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

    def __init__(
        self, config: Config, spec: DataSpec, cluster: Cluster, core: keras.Model | None = None
    ) -> None:
        """With a `core`, that is trained in place of the model that the settings describe."""
        self.cluster = cluster
        self._spec = spec
        self._batch_size = config.train.batch_size
        self._lanes = batches.lanes(config, cluster)
        base = None
        if core is None:
            core = builder.build_core(config.model, spec, precision=config.train.precision)
            base = builder.build_base(config.model, spec)
        frozen = freezing.frozen(core, config.train.only)
        places = [at for at, weight in enumerate(core.trainable_variables) if id(weight) in frozen]
        stacks = Stacks(params.of(core, base), places)
        self.state = State(core, stacks, config.train.optimizer, cluster)
        self._step = Step(core, stacks, config, spec, frozen, on_cpu=cluster.kind == "CPU")
        self._traced: Callable[..., tf.Tensor] | None = None
        self._score = tf.function(self._score_on_replicas, autograph=False)
        self._step_bytes: int | None = None

    def warm_up(self, batch: Batch, rates: np.ndarray, held_out: Split) -> None:
        """Take a step and score a batch, which compiles both. One compiles as the other traces."""
        layout = batches.Layout(self._batch_size, self.cluster)
        first = next(batches.evaluation_batches(splits.sample(held_out, 1), layout))
        score = self._score.get_concrete_function(*first[:2])
        with ThreadPoolExecutor(1, "compile") as thread:
            scored = thread.submit(score, *map(tf.constant, first[:2]))
            self.train(batch, rates, decay=0.0)
            scored.result()

    def train(self, batch: Batch, rates: np.ndarray, decay: float, signal: int = 0) -> StepLog:
        """Take one step for each rate."""
        if self._traced is None:
            # The number of steps is left open, so that one graph serves every call.
            specs = [tf.TensorSpec((len(a), None, *a.shape[2:]), a.dtype) for a in batch]
            signature = [Batch(*specs), tf.TensorSpec([None]), tf.TensorSpec([]), tf.TensorSpec([])]
            self._traced = tf.function(self._steps, input_signature=signature, autograph=False)
        return StepLog(*self._traced(batch, rates, np.float32(decay), np.float32(signal)).numpy().T)

    def step_memory_mb(self, batch: Batch) -> float | None:
        """What XLA reserves for one batch's forward and backward pass. It compiles again.

        The allocator's own peak will not do, since it hands out blocks up to twice too large.
        """
        if self._step_bytes is None:
            values = tf.nest.map_structure(lambda own: own.read_value(), self.state.variables)
            part = Batch(*(tf.convert_to_tensor(array[0, 0, 0]) for array in batch))
            compiled = self._step.backward.experimental_get_compiler_ir(
                values.weights, values.buffers, values.counters, part, []
            )
            program = hlo_pb2.HloProto.FromString(compiled("optimized_hlo_proto_serialized"))
            self._step_bytes = self._lanes * sum(
                own.size
                for own in program.buffer_assignment.buffer_allocations
                if not (own.is_entry_computation_parameter or own.is_constant)
            )
        return self._step_bytes / 1e6 or None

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
        buffers, replicas = values.buffers, self.cluster.replicas
        parts = range(batch.inputs.shape[0])
        counts: Tensors = []
        if self._step.has_balance_loss and len(parts) * replicas > 1:
            each = [self._step.count(values.weights, buffers, batch.part(index)) for index in parts]
            counts = self._over_replicas(tf.nest.map_structure(lambda *own: sum(own), *each))
        sums = None
        for index in parts:
            if index % self._lanes == 0:
                earlier = tf.nest.flatten(sums or ())
            with tf.control_dependencies(earlier):  # One batch in memory at a time.
                part = batch.part(index)
            own, buffers = self._step.backward(
                values.weights, buffers, values.counters, part, counts
            )
            sums = tf.nest.map_structure(tf.add, sums, own) if sums else own
        if replicas > 1:
            shares = [tf.cast(buffer, tf.float32) / replicas for buffer in buffers]
            sums, means, signal = self._over_replicas((sums, shares, signal))
            buffers = [
                tf.cast(mean, own.dtype) if own.dtype.is_floating else own
                for mean, own in zip(means, buffers, strict=True)
            ]
        assert sums, "a step has at least one batch"
        new, norm = self._step.update(values.moving(), sums, buffers, rate, decay)
        tf.nest.map_structure(
            lambda variable, value: variable.assign(value), self.state.variables.moving(), new
        )
        return tf.stack([*tf.unstack(sums.metrics), norm, new.counters[1], signal])

    def _over_replicas(self, nested: Any) -> Any:
        """Each tensor summed over the replicas, in one exchange."""
        if self.cluster.replicas == 1:
            return nested
        tensors = tf.nest.flatten(nested)
        flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
        flat = tf.distribute.get_replica_context().all_reduce("SUM", flat)
        pieces = tf.split(flat, [tensor.shape.num_elements() for tensor in tensors])
        totals = [tf.reshape(p, t.shape) for p, t in zip(pieces, tensors, strict=True)]
        return tf.nest.pack_sequence_as(nested, totals)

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
