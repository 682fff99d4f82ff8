"""Tries a block on its own before a challenge. A failure names the line of the user's code."""

import contextlib
import inspect
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.config import ModelConfig, TrainConfig
from ffn_lab.errors import InputError, TranslationError, first_line
from ffn_lab.layers import Residual, registry
from ffn_lab.models import biases, builder, causality, params
from ffn_lab.store.spec import DataSpec
from ffn_lab.system import plugins
from ffn_lab.system.names import plugged_in
from ffn_lab.system.plugins import Line
from ffn_lab.tools import mup_check

_BATCH, _WIDTH, _PATCHES = 96, 48, 7  # Enough rows for a sparse block to use all of its parts.
_LONGEST = 64


class _FailedError(Exception):
    def __init__(self, cause: str, line: Line | None = None) -> None:
        super().__init__(cause)
        self.line = line


def run(model: ModelConfig, spec: DataSpec, train: TrainConfig | None = None) -> list[str]:
    """The names of the checks, all of which have passed if this returns."""
    # A matrix that starts at zero would hide what lies behind it.
    model = model.model_copy(update={"context": min(model.context, _LONGEST), "zero_branch": False})
    vocabulary = len(spec.classes)
    with _blaming(model, "shape"):
        block = _Block(model, spec, "float32")
    checks: dict[str, Callable[[], object]] = {}
    if registry.is_from_pytorch(block.branch):
        checks["agreement with PyTorch"] = lambda: block.branch.compare_with_pytorch(vocabulary)
    checks |= {
        "causality": block.is_causal,
        "independent examples": block.keeps_examples_apart,
        "finite gradients": block.has_finite_gradients,
        "every weight reached": block.reaches_every_weight,
        "weights' roles": block.has_known_roles,
        "XLA": block.compiles,
        "bfloat16": lambda: _Block(model, spec, "bfloat16").has_finite_gradients(),
        "saving and loading": block.survives_saving,
    }
    if not spec.tokens:
        del checks["causality"]
    if model.parametrization == "mup" and model.plugin_parts:
        checks["µP"] = lambda: _keeps_its_size(model, spec, train or TrainConfig())
    for name, check in checks.items():
        with _blaming(model, name):
            check()
    return ["shape", *checks]


def _keeps_its_size(model: ModelConfig, spec: DataSpec, train: TrainConfig) -> None:
    if fault := mup_check.fault(model, spec, train):
        raise _FailedError(
            f"{fault}. See `describe --weights`, and look for a sum or a scale that follows the "
            "width. To do without µP, add --set model.parametrization=standard"
        )


class _Block:
    """The block with no norm and no skip connection, and a made-up batch for it."""

    def __init__(self, model: ModelConfig, spec: DataSpec, precision: str) -> None:
        tokens = {"tokens": [model.context], "patches": [_PATCHES], "flatten": []}[model.stem]
        self._random, self._made_at = np.random.default_rng(0), dict[int, Line | None]()
        self._x = self._random.normal(size=(_BATCH, *tokens, _WIDTH)).astype(np.float32)
        self._vocabulary, self._by_shape = len(spec.classes), model.guess_roles
        ids = self._random.integers(self._vocabulary or 1, size=self._x.shape[:-1], dtype=np.int32)
        with (
            builder.in_precision(precision),
            biases.noting_defaults(model),
            tf.variable_creator_scope(self._noting_the_line),
        ):
            place, narrow = (0, model.depth), model.at_width(_WIDTH)
            branch = builder.feedforward(narrow, spec, model.blocks[0], model.expansions[0], place)
            self._layer = layer = Residual(branch, norm="none", skip=False)
            self.branch: Any = branch
            x, tokens = keras.Input(self._x.shape[1:]), keras.Input(ids.shape[1:], dtype="int32")
            y = layer(x, **registry.tokens_for(layer, tokens))
            biases.drop_defaults(layer)
        self._model = keras.Model([x, tokens] if layer.wants_tokens else [x], y)
        self._ids = [tf.constant(ids)] if layer.wants_tokens else []
        try:
            with tf.device("CPU"):  # It alone refuses an index that is outside its table.
                shape = tuple(self._model([tf.constant(self._x), *self._ids]).shape)
        except tf.errors.InvalidArgumentError as error:
            if self._ids:
                causality.check_tables(error, self._vocabulary)
            raise
        if shape != self._x.shape:
            raise _FailedError(f"it turns an input of shape {self._x.shape} into {shape}")

    def is_causal(self) -> None:
        for leak in causality.LATER_TOKENS:
            if causality.leaks(self._layer, self._x.shape, leak, self._vocabulary):
                cause = "a token's output depends on later tokens"
                cause += "" if leak.training else " when the block is scored"
                raise _FailedError(cause, self._first_to_leak(leak))

    def keeps_examples_apart(self) -> None:
        leak = causality.ROWS_IN_SCORING
        if causality.leaks(self._layer, self._x.shape, leak, self._vocabulary):
            cause = "an example's output depends on the rest of its batch when the block is scored"
            raise _FailedError(cause, self._first_to_leak(leak))

    def has_known_roles(self) -> None:
        infos = params.of_layer(self._layer, (1, *self._x.shape[1:]))
        for weight in () if self._by_shape else self._layer.trainable_variables:
            if not infos[id(weight)].is_known:
                raise _FailedError(
                    f"nothing tells what {self._called(weight)} is for. Declare "
                    'it in a method weight_roles(self) that returns [(weight, "matrix")], or the '
                    'role "experts", "embedding" or "vector"',
                    self._made_at.get(id(weight.value)),
                )

    def _called(self, weight: keras.Variable) -> str:
        """A module's weights are made by the lab, so no line of the user's can point at one."""
        if registry.is_from_pytorch(self.branch):
            return f"the weight {weight.path.rpartition(f'{self.branch.name}/')[2]}"
        return f"a weight of shape {tuple(weight.shape)}"

    def _first_to_leak(self, leak: causality.Leak) -> Line | None:
        """The first line whose values, in their first half, follow the input's second half."""
        half, before = self._x.shape[leak.axis] // 2, [slice(None)] * leak.axis
        other, first = self._x.copy(), (*before, slice(half))
        other[(*before, slice(half, None))] += 1
        weights = self._moved_weights()
        runs = (self._traced(weights, x, leak.training) for x in (self._x, other))
        for (line, one, _), (_, two, _) in zip(*runs, strict=True):
            is_aligned = one.shape[: leak.axis + 1] in (self._x.shape[: leak.axis + 1], (_BATCH, 1))
            if is_aligned and not np.allclose(one[first], two[first], 1e-5, 1e-5, True):
                return line
        return None

    def has_finite_gradients(self) -> None:
        weights = [tf.convert_to_tensor(w.value) for w in self._model.trainable_variables]
        if all(
            gradient is None or _is_finite(gradient)
            for gradient in self._gradients(weights, self._x)
        ):
            return
        steps = self._traced(weights, self._x)
        for line, output, _ in steps:
            if not _is_finite(output):
                raise _FailedError("a value is not finite", line)
        lines = (line for line, _, inputs in reversed(steps) if not all(map(_is_finite, inputs)))
        raise _FailedError("a gradient is not finite", next(lines, None))

    def reaches_every_weight(self) -> None:
        _, *gradients = self._gradients(self._moved_weights(), self._x)
        for weight, gradient in zip(self._model.trainable_variables, gradients, strict=True):
            if gradient is None or not np.any(gradient):
                raise _FailedError(
                    f"{self._called(weight)} gets no gradient, so it cannot learn",
                    self._made_at.get(id(weight.value)),
                )

    def compiles(self) -> None:
        compiled = tf.function(self._gradients, jit_compile=True, autograph=False)
        compiled(self._moved_weights(), self._x)

    def survives_saving(self) -> None:
        for weight, value in zip(
            self._model.trainable_variables, self._moved_weights(), strict=True
        ):
            weight.assign(value)
        with tempfile.TemporaryDirectory() as folder:
            self._model.save(path := Path(folder, "block.keras"))
            loaded = keras.saving.load_model(path)
        inputs = [tf.constant(self._x), *self._ids]
        if not np.allclose(loaded(inputs), self._model(inputs), 1e-4, 1e-4, equal_nan=True):
            raise _FailedError("the loaded block gives other outputs than the saved one")

    def _noting_the_line(self, create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        variable = create(**arguments)
        self._made_at[id(variable)] = _in_plugin(traceback.extract_stack())
        return variable

    def _moved_weights(self) -> list[tf.Tensor]:
        """A weight that starts at zero would hide what lies behind it."""
        return [
            tf.constant(weight.numpy() + self._random.normal(0, 0.05, weight.shape), weight.dtype)
            for weight in self._model.trainable_variables
        ]

    def _loss(self, weights: list[tf.Tensor], x: tf.Tensor, training: bool = True) -> tf.Tensor:
        state = [variable.value for variable in self._model.non_trainable_variables]
        y, _, losses = self._model.stateless_call(
            weights, state, [x, *self._ids], training=training, return_losses=True
        )
        return sum(tf.reduce_sum(tf.cast(term, tf.float32)) for term in (y * y, *losses))

    def _gradients(self, weights: list[tf.Tensor], x: np.ndarray) -> list[tf.Tensor | None]:
        """For the input, and then for each weight."""
        sources = [tf.convert_to_tensor(x), *weights]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            loss = self._loss(weights, sources[0])
        return [g if g is None else tf.convert_to_tensor(g) for g in tape.gradient(loss, sources)]

    def _traced(
        self, weights: list[tf.Tensor], x: np.ndarray, training: bool = True
    ) -> list[tuple[Line, np.ndarray, list[tf.Tensor]]]:
        """Each of the user's operations in turn: its line, its output, its inputs' gradients."""
        lines: list[Line] = []

        @tf.function(autograph=False)
        def values(weights: list[tf.Tensor], x: tf.Tensor) -> list[Any]:
            loss, found = self._loss(weights, x, training), []
            for op in loss.graph.get_operations():
                is_numeric = op.inputs and op.outputs and op.outputs[0].dtype.is_floating
                if is_numeric and (line := _in_plugin(op.traceback)):
                    lines.append(line)
                    gradients = tf.gradients(
                        loss, [tensor for tensor in op.inputs if tensor.dtype.is_floating]
                    )
                    dense = [
                        tf.convert_to_tensor(gradient)
                        for gradient in gradients
                        if gradient is not None
                    ]
                    found.append((tf.cast(op.outputs[0], tf.float32), dense))
            return found

        steps = values(weights, tf.convert_to_tensor(x))
        return [
            (line, y.numpy(), gradients) for line, (y, gradients) in zip(lines, steps, strict=True)
        ]


def _is_finite(values: Any) -> bool:
    return bool(np.isfinite(tf.cast(values, tf.float32)).all())


def _in_plugin(frames: Any) -> Line | None:
    return plugins.innermost((frame.filename, frame.lineno) for frame in frames)


@contextlib.contextmanager
def _blaming(model: ModelConfig, check: str) -> Iterator[None]:
    try:
        yield
    except TranslationError:
        raise
    except Exception as error:
        line = error.line if isinstance(error, _FailedError) else plugins.line_of(error)
        raise InputError(
            f"The {builder.plugins_named(model)} fails the check of {check}: {first_line(error)}."
            + plugins.pointing_at(line or _likely_line(model, check))
        ) from error


def _likely_line(model: ModelConfig, check: str) -> Line | None:
    """Where no one operation is at fault: the constructor, or the last line of the call."""
    for kind, name in model.plugin_parts:
        part, is_saving = plugged_in(kind)[name], check.startswith("saving")
        method = "forward" if registry.is_from_pytorch(part) else "call"
        function = part = getattr(part, "module_class", part)
        if inspect.isclass(part):
            function = getattr(part, "__init__" if is_saving else method)
        if code := getattr(inspect.unwrap(function), "__code__", None):
            last = max(line or 0 for _, _, line in code.co_lines())
            return plugins.innermost(
                [(code.co_filename, code.co_firstlineno if is_saving else last)]
            )
    return None
