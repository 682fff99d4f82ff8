"""Counts the matrix products of a layer that does not declare them, from its TensorFlow graph."""

import math

import keras
import tensorflow as tf

from ffn_lab.layers.parts import Shape

# Operations that may hide products, or do their work by other means.
_OPAQUE = ("While", "If", "Case", "PyFunc", "PartitionedCall", "FFT", "Matrix", "Svd", "Qr", "Conv")
_ONLY_SELECTING = ("MatrixBandPart", "MatrixDiag", "MatrixSetDiag")


def multiply_adds(layer: keras.Layer, shape: Shape) -> int | None:
    """The multiply-adds of one call, or None when the graph holds something uncountable."""

    def call(x: tf.Tensor, weights: list[tf.Tensor], state: list[tf.Tensor]) -> tf.Tensor:
        return layer.stateless_call(weights, state, x)[0]

    weights, state = (
        [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables]
        for variables in (layer.trainable_variables, layer.non_trainable_variables)
    )
    graph = tf.function(call).get_concrete_function(tf.TensorSpec(shape), weights, state).graph
    counts = [_count(operation) for operation in graph.get_operations()]
    return None if None in counts else sum(filter(None, counts))


def _count(operation: tf.Operation) -> int | None:
    kind = operation.type
    if kind.startswith(_ONLY_SELECTING):
        return 0
    if "MatMul" not in kind and kind not in ("Einsum", "Conv2D", "DepthwiseConv2dNative"):
        return None if any(word in kind for word in _OPAQUE) else 0
    if not all(t.shape.is_fully_defined() for t in (*operation.inputs, *operation.outputs)):
        return None
    shapes = [tensor.shape.as_list() for tensor in operation.inputs]
    outputs = math.prod(operation.outputs[0].shape)
    if kind == "Einsum":
        terms, result = operation.get_attr("equation").decode().split("->")
        summed: dict[str, int] = {}
        for term, shape in zip(terms.split(","), shapes, strict=True):
            letters = term.replace("...", "." * (len(shape) - len(term) + 3))
            summed |= {a: n for a, n in zip(letters, shape, strict=True) if a not in result + "."}
        return outputs * math.prod(summed.values()) if summed and len(shapes) == 2 else 0
    if "Conv" in kind:
        return outputs * math.prod(shapes[1][: 3 if kind == "Conv2D" else 2])
    transposed = operation.get_attr("transpose_a" if kind == "MatMul" else "adj_x")
    return outputs * shapes[0][-2 if transposed else -1]
