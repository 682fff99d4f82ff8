"""A user's layer as a TensorFlow graph, and the matmuls and convolutions in that."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import keras
import tensorflow as tf

from ffn_lab.backend import sharing
from ffn_lab.backend.tensors import Shape
from ffn_lab.layers import registry
from ffn_lab.models import alone

# Operations that may hide products, or do their work by other means.
_OPAQUE = ("While", "If", "Case", "PyFunc", "PartitionedCall", "FFT", "Matrix", "Svd", "Qr", "Conv")
_ONLY_SELECTING = ("MatrixBandPart", "MatrixDiag", "MatrixSetDiag")
OF_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_MATMULS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
_TRANSPOSED = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")


class Trace(NamedTuple):
    operations: list[tf.Operation]
    inputs: list[tf.Tensor]  # The stream, the tokens, and what earlier layers have shared.
    weights: list[tf.Tensor]  # One for each of the layer's `trainable_variables`.
    output: tf.Tensor


class Convolution(NamedTuple):
    inputs: tf.Tensor
    kernel: tf.Tensor
    is_depthwise: bool = False
    is_transposed: bool = False


def trace(layer: keras.Layer, shape: Shape) -> Trace:
    """One call in scoring mode. It needs no values, so it works on an outline too."""
    outlined = alone.shapes(layer, shape)

    def call(
        inputs: list[tf.Tensor], weights: list[tf.Tensor], state: list[tf.Tensor]
    ) -> tf.Tensor:
        x, ids, *earlier = inputs
        shared = outlined.with_each(sharing.is_a_shape, lambda _: earlier.pop(0))
        variables = layer.trainable_variables + layer.non_trainable_variables
        # `stateless_call` would not cast the layer's own weights to a mixed precision.
        with (
            keras.StatelessScope([*zip(variables, weights + state, strict=True)]),
            sharing.among(sharing.Passed(shared)),
        ):
            return layer(x, **registry.tokens_for(layer, ids))

    weights, state = (
        [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables]
        for variables in (layer.trainable_variables, layer.non_trainable_variables)
    )
    inputs = [tf.TensorSpec(shape, layer.compute_dtype), tf.TensorSpec(shape[:-1], tf.int32)]
    inputs += [tf.TensorSpec(x.shape, x.dtype) for x in outlined.each(sharing.is_a_shape)]
    graph = tf.function(call, autograph=False).get_concrete_function(inputs, weights, state).graph
    given = graph.inputs[: len(inputs)], graph.inputs[len(inputs) :][: len(weights)]
    return Trace(graph.get_operations(), *given, graph.outputs[0])


def multiply_adds(traced: Trace) -> int | None:
    """None when the graph holds something uncountable."""
    counts = [_count(operation) for operation in traced.operations]
    return None if None in counts else sum(filter(None, counts))


def equation(operation: tf.Operation) -> tuple[str, str, str] | None:
    """A matmul, or an einsum of two tensors, as a letter for each axis of those and its output."""
    if operation.type == "Einsum" and len(operation.inputs) == 2:
        text = operation.get_attr("equation").decode()
    elif operation.type in _MATMULS:
        flags = ("transpose_a", "transpose_b") if operation.type == "MatMul" else ("adj_x", "adj_y")
        left, right = map(operation.get_attr, flags)
        text = f"...{'ji' if left else 'ij'},...{'kj' if right else 'jk'}->...ik"
    else:
        return None
    first, second, output = _spelled_out(text, [*operation.inputs, *operation.outputs])
    return first, second, output


def convolution(operation: tf.Operation) -> Convolution | None:
    if operation.type in ("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative"):
        return Convolution(operation.inputs[0], operation.inputs[1], "Depthwise" in operation.type)
    if operation.type in _TRANSPOSED:
        return Convolution(operation.inputs[2], operation.inputs[1], is_transposed=True)
    # Keras runs a convolution with groups as a compiled function of its input and its kernel.
    if "PartitionedCall" in operation.type and "_conv_xla" in operation.get_attr("f").name:
        return Convolution(*operation.inputs[:2])
    return None


def _spelled_out(text: str, tensors: list[tf.Tensor]) -> Iterator[str]:
    """Digits stand for the axes of `...`, counted from its end."""
    for term, tensor in zip(text.replace("->", ",").split(","), tensors, strict=True):
        hidden = (tensor.shape.rank or 0) - len(term) + 3
        yield term.replace("...", "".join(map(str, reversed(range(hidden)))))


def _count(operation: tf.Operation) -> int | None:
    terms, found = equation(operation), convolution(operation)
    if not (terms or found):
        is_opaque = any(word in operation.type for word in (*_OPAQUE, "MatMul"))
        return None if is_opaque and not operation.type.startswith(_ONLY_SELECTING) else 0
    if not all(t.shape.is_fully_defined() for t in (*operation.inputs, *operation.outputs)):
        return None
    outputs = math.prod(operation.outputs[0].shape)
    if found:
        positions = math.prod(found.inputs.shape) if found.is_transposed else outputs
        return int(positions * math.prod(found.kernel.shape[: -2 if found.is_depthwise else -1]))
    assert terms
    summed = {
        axis: size
        for term, tensor in zip(terms[:2], operation.inputs, strict=True)
        for axis, size in zip(term, tensor.shape, strict=True)
        if axis not in terms[2]
    }
    return int(outputs * math.prod(summed.values())) if summed else 0
