"""Starts a plug-in's branch at zero, so that it adds nothing at first and can still learn."""

import math
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.backend.tensors import Shape
from ffn_lab.layers import Residual, registry
from ffn_lab.models import alone, passes, uses

_EXAMPLES, _LONGEST = 2, 64


class _Pass(NamedTuple):
    is_zero: bool
    learning: set[int]  # The places of the weights that have a gradient.


def apply(branch: keras.Layer, shape: Shape, vocabulary: int) -> bool:
    """Whether it adds nothing now. If it cannot, its weights stay as they are.

    The graph proposes the weights, and a pass in training mode tries them. One may get no gradient
    at zero because it lies before a ReLU, behind another zero, or in an expert that is not chosen.
    """
    variables, last = branch.trainable_variables, uses.of(branch, shape).last
    zeroed = {at for at, variable in enumerate(variables) if id(variable) in last}
    tokens = shape[1:-1] if vocabulary == 0 else (min(shape[1], _LONGEST),)

    def tried(places: set[int]) -> _Pass:
        return _pass(branch, places, (_EXAMPLES, *tokens, shape[-1]), vocabulary)

    if not (now := tried(zeroed)).is_zero:
        return False
    stuck = zeroed - now.learning
    if stuck and tried(zeroed - stuck) != now:
        # The largest first: a batch norm's gains are to stay zero, and not the matrix before them.
        for at in sorted(stuck, key=lambda at: (-math.prod(variables[at].shape), at)):
            if at in now.learning:
                continue
            if not (without := tried(zeroed - {at})).is_zero:
                return False
            if without.learning > now.learning:
                zeroed, now = zeroed - {at}, without
    for at in zeroed:
        variables[at].assign(keras.ops.zeros_like(variables[at]))
    return True


def is_shut(piece: Residual, shape: Shape) -> bool:
    """Whether its rule or its second norm starts by passing nothing of the branch on."""
    random, shape = np.random.default_rng(0), (_EXAMPLES, *shape[1:])
    sizes = (*shape[:-1], *([piece.streams] if piece.streams else []), shape[-1])
    with tf.device("CPU"), keras.StatelessScope(), alone.running(piece, shape):
        x = tf.constant(random.normal(size=sizes), tf.float32)
        y = piece.branch_input(x) + tf.constant(random.normal(size=shape), tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(y)
            total = tf.reduce_sum(tf.sin(piece.join(x, piece.finish(y))))
    return not np.any(tape.gradient(total, y, None, "zero"))


def _pass(branch: keras.Layer, zeroed: set[int], shape: Shape, vocabulary: int) -> _Pass:
    """On the CPU, so that every device decides alike."""
    random = np.random.default_rng(0)
    with tf.device("CPU"), tf.GradientTape() as tape:
        x, direction = tf.unstack(tf.constant(random.normal(size=(2, *shape)), tf.float32))
        ids = tf.constant(random.integers(vocabulary or 1, size=shape[:-1]), tf.int32)
        weights = [
            tf.constant(variable.numpy() * (at not in zeroed))
            for at, variable in enumerate(branch.trainable_variables)
        ]
        tape.watch(weights)
        state = [variable.value for variable in branch.non_trainable_variables]
        given = registry.tokens_for(branch, ids)
        with alone.running(branch, shape):
            y = passes.run(branch, weights, state, x, training=True, **given).outputs
        loss = tf.reduce_sum(tf.cast(y, tf.float32) * direction)
    gradients = map(tf.convert_to_tensor, tape.gradient(loss, weights, None, "zero"))
    learning = {at for at, each in enumerate(gradients) if np.any(each) and np.isfinite(each).all()}
    return _Pass(not np.any(y), learning)
