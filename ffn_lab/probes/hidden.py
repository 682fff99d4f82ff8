"""A branch's hidden units, before and after their activation."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ffn_lab.layers import FeedForward, GatedFeedForward, TokenMixing, parts, registry
from ffn_lab.layers.attention import GroupedAttention
from ffn_lab.layers.feedforward import HiddenLayer
from ffn_lab.models import builder, passes

# A user's subclass of these may compute anything, so the types have to be exact.
_KNOWN = (FeedForward, GatedFeedForward, TokenMixing, HiddenLayer)


class Hidden(NamedTuple):
    """The tensors are (examples × rows, units)."""

    pre: tf.Tensor
    post: tf.Tensor
    activate: Callable[[Any], Any] | None  # None if a user's block does not say.


def of(branch: keras.Layer, x: tf.Tensor, tokens: Any = None) -> Hidden | None:
    """For the branch's own input. None for a branch without hidden units."""
    # Attention's Dense layers have no activation between them, and an expert sees only some rows.
    if type(branch) is GroupedAttention or builder.mixtures(branch):
        return None
    units = _of_known(branch, x) if type(branch) in _KNOWN else _of_plugin(branch, x, tokens)
    # An activation that shares tensors cannot be called on other values than the model's.
    return units._replace(activate=None) if units and parts.shares(branch) else units


def _of_known(branch: keras.Layer, x: tf.Tensor) -> Hidden:
    rows = _rows(tf.linalg.matrix_transpose(x) if type(branch) is TokenMixing else x)
    if type(branch) is GatedFeedForward:
        return Hidden(branch.gate(rows), branch.hidden_units(rows), branch.activate)
    pre = branch.up(rows)
    return Hidden(pre, branch.activate(pre), branch.activate)


def gradient(
    branch: keras.Layer, x: tf.Tensor, of_output: tf.Tensor, tokens: Any = None
) -> tf.Tensor:
    """The gradient with respect to `post`, from that with respect to the branch's output."""
    if type(branch) is HiddenLayer:
        return of_output
    if type(branch) not in _KNOWN:
        return _rows(_traced(branch, x, tokens, of_output)[1][-1])
    rows = _rows(
        tf.linalg.matrix_transpose(of_output) if type(branch) is TokenMixing else of_output
    )
    return tf.matmul(rows, branch.down.kernel, transpose_b=True)


def _of_plugin(branch: keras.Layer, x: tf.Tensor, tokens: Any) -> Hidden | None:
    """What the first Dense layer gives and the last one takes."""
    called, inputs = _traced(branch, x, tokens)
    if len(called) < 2:
        return None
    first = called[0]
    pre = _rows(inputs[0]) @ first.kernel + (first.bias if first.use_bias else 0)
    is_linear = first.activation is keras.activations.linear
    activate = getattr(branch, "activate", None) if is_linear else first.activation
    return Hidden(pre, _rows(inputs[-1]), activate)


def _traced(
    branch: keras.Layer, x: tf.Tensor, tokens: Any, of_output: tf.Tensor | None = None
) -> tuple[list[keras.layers.Dense], list[tf.Tensor]]:
    """The Dense layers as they are called, and their inputs or those inputs' gradients.

    They are read off the branch's graph, so a user's block is probed with no help from it, and is
    never changed.
    """
    dense_of = {
        id(layer.kernel): layer
        for layer in parts.descendants(branch)
        if isinstance(layer, keras.layers.Dense) and layer.built
    }
    if len(dense_of) < 2:
        return [], []
    variables = branch.trainable_variables, branch.non_trainable_variables
    called: list[keras.layers.Dense] = []

    def dense_inputs(x: tf.Tensor, weights: list[tf.Tensor], state: list[tf.Tensor]) -> list[Any]:
        y = passes.run(branch, weights, state, x, **registry.tokens_for(branch, tokens)).outputs
        operations = x.graph.get_operations()
        if branch.name == "mixing" and any(each.type == "Softmax" for each in operations):
            return []  # It attends, so its Dense layers have no activation between them.
        kernels = {
            tensor.ref(): dense_of[id(variable)]
            for variable, tensor in zip(itertools.chain(*variables), weights + state, strict=True)
            if id(variable) in dense_of
        }
        matmuls = [
            operation
            for operation in operations
            if "MatMul" in operation.type and operation.inputs[1].ref() in kernels
        ]
        called.extend(kernels[operation.inputs[1].ref()] for operation in matmuls)
        inputs = [operation.inputs[0] for operation in matmuls]
        if of_output is None:
            return inputs
        return list(tf.gradients(y, inputs, of_output, unconnected_gradients="zero"))

    values = ([tf.convert_to_tensor(variable) for variable in group] for group in variables)
    return called, tf.function(dense_inputs, autograph=False)(x, *values)


def _rows(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, (-1, x.shape[-1]))
