"""The parts of a training step, as pure functions of one replica's tensors.

A step is `gradients`, a sum over the replicas, and `update`. A balance loss needs the experts'
loads over the whole step, so a step in several parts starts with `counts`.

In a group, every tensor has an axis of trials: first in the state, and before the rows in a batch.
The functions are written for one trial and vectorised, so no sum or norm can reach across trials.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import keras
import tensorflow as tf

from ffn_lab.backend import attention, keras_private, matmuls, notes, pfor_private
from ffn_lab.backend.devices import Devices
from ffn_lab.backend.notes import Notes
from ffn_lab.config import Config
from ffn_lab.data.images.augment import Augmentation
from ffn_lab.layers.backbone import LogitCap
from ffn_lab.models import builder, passes, routers, whole
from ffn_lab.store.spec import DataSpec
from ffn_lab.training import optimizers, splitting
from ffn_lab.training.batches import Batch
from ffn_lab.training.cross_entropy import correct, cross_entropy
from ffn_lab.training.fused_attention import FusedAttention, for_trials
from ffn_lab.training.stacks import Stacks
from ffn_lab.training.state import Values

STEPS_BEFORE_SCALE_GROWS = 2000
_DRAWS_A_GENERATOR = 2**12

Tensors = list[tf.Tensor]
_Result = TypeVar("_Result")


class Sums(NamedTuple):
    """What adds up over a step's micro-batches and replicas."""

    gradients: Tensors
    metrics: tf.Tensor  # The task's loss, the accuracy, and the sum of the `add_loss` terms.
    counts: Tensors  # The choices of each mixture that is balanced by a bias.
    writes: Tensors  # What the forward pass has added to the weights, if it writes to any.


class Step:
    def __init__(
        self,
        core: keras.Model,
        stacks: Stacks,
        config: Config,
        spec: DataSpec,
        frozen: set[int],
        devices: Devices,
        trials: int = 1,
    ) -> None:
        self._trials = trials
        self._core = core
        self._frozen = frozen
        self._stacks = stacks
        self._train = config.train
        self._spec, self._classes = spec, len(spec.classes)
        self._preprocess = whole.preprocessor(config, spec)
        self._preprocess.build((None, *spec.input_shape))
        self._augmentation = Augmentation.of(config.data)
        self._cap = core.layers[-1].cap if isinstance(core.layers[-1], LogitCap) else None
        self._scales_loss = config.train.precision == "float16"
        mixtures, places = builder.mixtures(core), list(map(id, core.non_trainable_weights))
        self.has_balance_loss = any(layer.balance == "loss" for layer in mixtures)
        self._biased = {
            places.index(id(layer.bias)): layer
            for layer in mixtures
            if layer.balance == "bias" and layer.trainable and id(layer.bias) not in frozen
        }
        self._has_plugins = bool(config.model.plugin_parts)
        exact = set(map(id, routers.never_rounded(core))) if self._has_plugins else ()
        self._exact = [at for at, w in enumerate(core.trainable_variables) if id(w) in exact]
        precision, self.fused_attention = config.train.precision, None
        if devices.has_bfloat16 and config.runtime.fused_attention and precision != "float32":
            dtype = tf.float16 if self._scales_loss else tf.bfloat16
            self.fused_attention = FusedAttention(dtype, trials=trials)
        self._rewrite_matmuls = functools.partial(
            matmuls.rewrite,
            blocks_in_bfloat16=precision == "bfloat16_matmul",
            head_multiple=config.model.size_multiple,
            on_cpu=devices.kind == "CPU",
        )

    def counts(self, values: Values, batch: Batch, pieces: int) -> Tensors:
        """How often the batch chooses each expert, for each routing in the model."""
        parts = splitting.split(batch, pieces, self._augmentation.rows_together)

        @tf.function(autograph=False)
        def count(index: tf.Tensor) -> Tensors:
            of_one = functools.partial(self._counts, piece=index % pieces if pieces > 1 else None)
            return self._for_each_trial(of_one, values, parts.part(index))

        shapes = count.get_concrete_function(tf.TensorSpec((), tf.int32)).output_shapes
        return repeated(
            parts.seeds.shape[0],
            lambda index, totals: list(map(tf.add, totals, count(index))),
            [tf.zeros(shape) for shape in shapes],
        )

    def _counts(self, values: Values, batch: Batch, piece: tf.Tensor | None) -> Tensors:
        weights = self._stacks.unpack(values.weights)
        with self._training(weights, batch, [], piece) as noted:
            x, _ = self._examples(batch)
            self._forward(weights, values.buffers, x, batch.seeds)
            return [tf.identity(routing.counts) for routing in noted.routings]

    def gradients(
        self, values: Values, batch: Batch, step_counts: Tensors, pieces: int
    ) -> tuple[Sums, Tensors]:
        """This batch's share of the step's sums, and the new buffers.

        Each micro-batch is split into `pieces`, and one of those is in memory at a time.
        """
        parts = splitting.split(batch, pieces, self._augmentation.rows_together)

        def backward(values: Values, part: Batch, piece: tf.Tensor | None) -> tuple[Sums, Tensors]:
            of_one = functools.partial(self._backward, piece=piece)
            return self._for_each_trial(of_one, values, part, step_counts)

        if parts.seeds.shape[0] == 1:
            return backward(values, parts.part(0), None)

        @tf.function(autograph=False)
        def of_part(index: tf.Tensor, buffers: Tensors) -> tuple[Sums, Tensors]:
            piece = index % pieces if pieces > 1 else None
            return backward(values._replace(buffers=buffers), parts.part(index), piece)

        def add(index: tf.Tensor, so_far: tuple[Sums, Tensors]) -> tuple[Sums, Tensors]:
            sums, buffers = of_part(index, so_far[1])
            return tf.nest.map_structure(tf.add, so_far[0], sums), buffers

        traced = of_part.get_concrete_function(tf.TensorSpec((), tf.int32), list(values.buffers))
        nothing = tf.nest.map_structure(tf.zeros, traced.output_shapes[0])
        return repeated(parts.seeds.shape[0], add, (nothing, list(values.buffers)))

    def _for_each_trial(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        if self._trials == 1:
            return function(*arguments)
        return cast(_Result, pfor_private.vectorized(function, *arguments, fold=for_trials))

    @contextlib.contextmanager
    def _training(
        self, weights: Tensors, batch: Batch, step_counts: Tensors, piece: tf.Tensor | None
    ) -> Iterator[Notes]:
        """Goes around a pass in training mode, and rewrites its graph afterwards."""
        given = Notes(batch.weights, step_counts, self.fused_attention)
        with _new_operations() as operations, notes.taking(given):
            yield given
        exact = [weights[place] for place in self._exact]
        self._rewrite_matmuls(operations, exact=exact, head_in_bfloat16=self._train.uses_bfloat16)
        if piece is not None:
            splitting.continue_draws(operations, piece)

    def _backward(
        self, values: Values, batch: Batch, step_counts: Tensors, piece: tf.Tensor | None
    ) -> tuple[Sums, Tensors]:
        # Shares of the global batch add up to its mean, however unevenly it was divided.
        shares = batch.weights / self._train.examples_per_step
        weights = self._stacks.unpack(values.weights)
        trained = {place: weights[place] for place in self._stacks.trained}
        share, scale = tf.reduce_sum(shares), values.counters[1] if self._scales_loss else 1
        with self._training(weights, batch, step_counts, piece) as noted:
            noted.loss_scale = scale
            x, targets = self._examples(batch)
            with tf.GradientTape() as tape:
                tape.watch(trained)
                done, buffers = self._forward(weights, values.buffers, x, batch.seeds)
                logits = done.outputs
                loss = tf.reduce_sum(shares * _mean_over_tokens(self._losses(logits, targets)))
                auxiliary = share * sum(done.losses)
                scaled = (loss + auxiliary) * scale
                if self._has_plugins:
                    # A custom gradient gets that of this part's own mean loss, so a term that it
                    # adds has the same weight however the batch is divided.
                    scaled = tf.math.divide_no_nan(scaled, share)
            found = tape.gradient(scaled, trained, unconnected_gradients="zero")
            gradients = self._stacks.stacked(tf.nest.map_structure(tf.convert_to_tensor, found))
            gradients = [share * g for g in gradients] if self._has_plugins else gradients
            labels = targets if self._spec.tokens else tf.argmax(targets, -1, tf.int32)
            accuracy = tf.reduce_sum(shares * _mean_over_tokens(correct(logits, labels)))
        counts = [
            sum(
                (routing.counts for routing in noted.routings if routing.layer is layer),
                tf.zeros(layer.experts),
            )
            for layer in self._biased.values()
        ]
        writes = []
        if any(done.weights[at] is not weight for at, weight in trained.items()):
            added = {at: share * (done.weights[at] - weight) for at, weight in trained.items()}
            writes = self._stacks.stacked(added)
        return Sums(gradients, tf.stack([loss, accuracy, auxiliary]), counts, writes), buffers

    def _examples(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """Inputs and targets. A text's targets stay ids: a vocabulary is too wide for one-hot."""
        if self._spec.tokens:
            return batch.inputs, batch.labels
        labels = batch.labels
        targets = tf.one_hot(labels, self._classes) if self._classes else _as_vectors(labels)
        return self._augmentation.apply(self._preprocess(batch.inputs), targets, batch.draws)

    def _losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        if not self._classes:
            return tf.reduce_mean(tf.square(outputs - targets), -1)
        smoothing = self._train.label_smoothing
        if not self._spec.tokens:
            smoothed = targets * (1 - smoothing) + smoothing / self._classes
            return -tf.reduce_sum(smoothed * tf.nn.log_softmax(outputs), -1)
        losses = cross_entropy(outputs, targets, self._cap)
        if smoothing:
            uniform = -tf.reduce_mean(tf.nn.log_softmax(outputs), -1)
            losses = (1 - smoothing) * losses + smoothing * uniform
        return losses

    def update(
        self,
        values: Values,
        sums: Sums,
        buffers: Tensors,
        rate: tf.Tensor,
        decay: tf.Tensor,
    ) -> tuple[Values, tf.Tensor]:
        """The new state, and the step's metrics with its gradient's norm and its loss scale.

        If the norm is not finite, no weight changes.
        """
        return self._for_each_trial(self._update, values, sums, buffers, rate, decay)

    def _update(
        self, values: Values, sums: Sums, buffers: Tensors, rate: tf.Tensor, decay: tf.Tensor
    ) -> tuple[Values, tf.Tensor]:
        count, scale, calm = tf.unstack(values.counters)
        gradients, buffers = sums.gradients, list(buffers)
        for (place, layer), counts in zip(self._biased.items(), sums.counts, strict=True):
            buffers[place] = layer.rebalanced(values.buffers[place], counts)
        if self._scales_loss:
            gradients = [gradient / scale for gradient in gradients]
        norm = tf.sqrt(tf.add_n([tf.reduce_sum(tf.square(gradient)) for gradient in gradients]))
        if clip := self._train.clip_norm:
            gradients = [gradient * (clip / tf.maximum(norm, clip)) for gradient in gradients]
        written = [*map(tf.add, values.weights, sums.writes)] or values.weights
        updated = [
            optimizers.update(
                self._train, stack.info, *group, count=count + 1, rate=rate, decay=decay
            )
            for stack, *group in zip(
                self._stacks.stacks, written, gradients, values.slots, strict=True
            )
        ]
        grows = calm + 1 >= STEPS_BEFORE_SCALE_GROWS
        taken = Values(
            weights=self._constrained([weights for weights, _ in updated]),
            buffers=buffers,
            slots=[slots for _, slots in updated],
            counters=tf.stack(
                [
                    count + 1,
                    tf.where(grows, tf.minimum(2 * scale, 2.0**24), scale),
                    tf.where(grows, 0.0, calm + 1),
                ]
            ),
        )
        skipped = values._replace(counters=tf.stack([count, scale / 2, 0.0]))
        finite = tf.math.is_finite(norm)
        new = tf.nest.map_structure(lambda a, b: tf.where(finite, a, b), taken, skipped)
        return new, tf.concat([sums.metrics, [norm, new.counters[1]]], 0)

    def _constrained(self, stacked: Tensors) -> Tensors:
        variables = [self._core.trainable_variables[place] for place in self._stacks.trained]
        if not any(variable.constraint for variable in variables):
            return stacked
        found = passes.constrained(variables, [w for stack in stacked for w in tf.unstack(stack)])
        return self._stacks.stacked(dict(zip(self._stacks.trained, found, strict=True)))

    def score(
        self, stacked: Tensors, buffers: Tensors, x: tf.Tensor, labels: tf.Tensor
    ) -> tf.Tensor:
        """(3, rows): each row's summed loss, correct labels and labels. Padding is negative.

        On text, each token's loss follows, which makes it (3 + context, rows).
        The head stays in float32: rounded logits would blur small differences between models.
        All trials of a group score the same rows.
        """
        of_one = functools.partial(self._score, x=x, labels=labels)
        return self._for_each_trial(of_one, stacked, buffers)

    def _score(
        self, stacked: Tensors, buffers: Tensors, x: tf.Tensor, labels: tf.Tensor
    ) -> tf.Tensor:
        given = Notes(fused_attention=self.fused_attention)
        weights = self._stacks.unpack(stacked)
        with _new_operations() as operations, notes.taking(given):
            done, _ = self._forward(weights, buffers, self._preprocess(x))
            scores = self._scores(done.outputs, labels)
        self._rewrite_matmuls(operations, exact=[weights[place] for place in self._exact])
        return scores

    def _scores(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        if not self._classes:
            losses = self._losses(logits, labels[:, None])
            return tf.stack([losses, tf.zeros_like(losses), tf.ones_like(losses)])
        rows, labels = labels.shape[0], tf.reshape(labels, [-1])
        logits, is_real = tf.reshape(logits, (-1, self._classes)), labels >= 0
        if self._spec.separator is not None:
            is_real &= labels != self._spec.separator
        labels = tf.maximum(labels, 0)
        losses = cross_entropy(logits, labels, self._cap)
        columns = tf.stack([losses, correct(logits, labels), tf.ones_like(losses)])
        columns = tf.reshape(tf.where(is_real, columns, 0.0), (3, rows, -1))
        sums = tf.reduce_sum(columns, 2)
        return tf.concat([sums, tf.transpose(columns[0])], 0) if self._spec.tokens else sums

    def _forward(
        self, weights: Tensors, buffers: Tensors, x: tf.Tensor, seed: tf.Tensor | None = None
    ) -> tuple[passes.Pass, Tensors]:
        """The pass, and the new buffers. With a seed, the model is in training mode."""
        buffer_of = dict(zip(map(id, self._core.non_trainable_weights), buffers, strict=True))
        # The other variables are the states of seed generators: (key, number of draws made).
        key = 0 if seed is None else seed
        state = [
            buffer_of[id(variable)]
            if id(variable) in buffer_of
            else tf.cast(tf.stack([key, number * _DRAWS_A_GENERATOR]), variable.dtype)
            for number, variable in enumerate(self._core.non_trainable_variables)
        ]
        with keras_private.attending_with(attention.in_place_of_keras):
            done = passes.run(self._core, weights, state, x, key, training=seed is not None)
        new = dict(zip(map(id, self._core.non_trainable_variables), done.state, strict=True))
        return done, [(buffer_of if key in self._frozen else new)[key] for key in buffer_of]


def repeated(times: int | tf.Tensor, function: Any, first: Any) -> Any:
    """`value = function(index, value)` for each index in turn, as a loop in the graph."""
    return tf.while_loop(
        lambda index, _: index < times,
        lambda index, value: (index + 1, function(index, value)),
        (0, first),
        parallel_iterations=1,
    )[1]


@contextlib.contextmanager
def _new_operations() -> Iterator[list[tf.Operation]]:
    """A list that is filled, at the end of the block, with the operations traced in it."""
    graph, operations = tf.compat.v1.get_default_graph(), list[tf.Operation]()
    earlier = len(graph.get_operations())
    yield operations
    operations += graph.get_operations()[earlier:]


def _as_vectors(targets: tf.Tensor) -> tf.Tensor:
    """A regression's target is one number, and that of a layer that is being fitted its output."""
    return targets[:, None] if targets.shape.rank == 1 else targets


def _mean_over_tokens(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(values, 1) if values.shape.rank > 1 else values
