"""Tries whether a user's block lets a token see a later one, or an example see another."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.config import ModelConfig
from ffn_lab.errors import InputError
from ffn_lab.layers import parts, registry
from ffn_lab.layers.parts import Shape
from ffn_lab.models import builder, params
from ffn_lab.store.spec import DataSpec
from ffn_lab.system import plugins
from ffn_lab.system.names import plugged_in


class Leak(NamedTuple):
    axis: int  # 0 for the examples of a batch, and 1 for tokens.
    training: bool


LATER_TOKENS = Leak(1, training=True), Leak(1, training=False)
# A batch norm does this in training, which is sound. A score must not depend on the batch.
ROWS_IN_TRAINING, ROWS_IN_SCORING = Leak(0, training=True), Leak(0, training=False)


def first_leak(
    pieces: Iterable[tuple[keras.Layer, Shape]], tried: tuple[Leak, ...], vocabulary: int
) -> Leak | None:
    """The first of these that any of the pieces shows, at random weights."""
    for piece, shape in pieces:
        for leak in tried:
            if leaks(piece, shape, leak, vocabulary):
                return leak
    return None


def with_plugins(model: ModelConfig, spec: DataSpec) -> Iterator[tuple[keras.Layer, Shape]]:
    """The parts of the model that run a user's code, each with the shape of a small batch."""
    classes = [plugged_in(kind)[name] for kind, name in model.plugin_parts if kind != "activation"]
    if not any(map(registry.reads_tokens, classes)):
        spec = spec.model_copy(update={"classes": ("a", "b")})  # A vocabulary can be large.
    alone = dict.fromkeys(("embedding_shortcut", "value_residual", "zero_branch"), False)
    core = builder.build_core(model.model_copy(update=alone), spec, seed=0)
    has_function = any(key == "activation" for key, _ in model.plugin_parts)
    for layer in core.layers[2:-1]:
        for piece in builder.pieces(layer):
            if has_function or parts.holds_plugin(piece):
                yield piece, (4, *params.input_shape(core, layer)[1:])


def leaks(layer: keras.Layer, shape: Shape, leak: Leak, vocabulary: int) -> bool:
    """Whether an output depends on a later token, or on another example."""
    random, length = np.random.default_rng(0), shape[leak.axis]
    output = _at_moved_weights(layer, leak.training, random)
    x, other = random.normal(size=(2, *shape)).astype(np.float32)
    ids = random.integers(max(1, vocabulary), size=shape[:-1], dtype=np.int32)
    ids.flat[0] = vocabulary - 1  # A table that is too short for it then fails.
    other_ids = (ids + random.integers(1, max(2, vocabulary), ids.shape)) % max(1, vocabulary)
    try:
        expected = output(x, ids)
    except tf.errors.InvalidArgumentError as error:
        if registry.reads_tokens(layer):
            check_tables(error, vocabulary)
        raise
    rounding = 1e-5 * max(1.0, float(np.nan_to_num(np.abs(expected)).mean()))
    slices = [slice(cut) for cut in {1, length // 2, length - 1} - {0}]
    for kept in slices if leak.axis else (slice(1), slice(-1, None)):
        where = (*[slice(None)] * leak.axis, kept)
        changed, changed_ids = other.copy(), other_ids.astype(np.int32)
        changed[where], changed_ids[where] = x[where], ids[where]
        found = output(changed, changed_ids)
        if not np.allclose(found[where], expected[where], 1e-5, rounding, equal_nan=True):
            return True
    return False


def check_tables(error: tf.errors.InvalidArgumentError, vocabulary: int) -> None:
    """A compiled step would read another row instead, and say nothing."""
    if found := re.search(r"= (-?\d+) is not in \[0, (\d+)\)", error.message):
        raise InputError(
            f"A block looks up row {found[1]} of a table that has {found[2]} rows. The text has "
            f"{vocabulary:,} different tokens, and a constructor that names `vocabulary` gets that "
            "number." + plugins.pointing_at(plugins.line_of(error))
        ) from error


def _at_moved_weights(
    layer: keras.Layer, training: bool, random: np.random.Generator
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Weights that start at zero would hide a leak until training had moved them."""
    variables = layer.trainable_variables + layer.non_trainable_variables
    values = [v.numpy() + random.normal(0, 0.1, v.shape) for v in layer.trainable_variables]
    values += [v.numpy() for v in layer.non_trainable_variables]
    # Only a CPU refuses an index that is outside its table.
    device = "CPU" if registry.reads_tokens(layer) else None

    def output(x: np.ndarray, ids: np.ndarray) -> np.ndarray:
        with tf.device(device), keras.StatelessScope([*zip(variables, values, strict=True)]):
            return np.asarray(layer(x, training=training, **registry.tokens_for(layer, ids)))

    return output
