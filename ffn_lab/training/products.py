"""Rewrites the products in a traced function: their precision, and their form on a CPU.

It works on the graph, not in the layers, so that it reaches the gradients and a user's block too.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

_OPTIONS = {
    "MatMul": ("transpose_a", "transpose_b"),
    "BatchMatMulV2": ("adj_x", "adj_y"),
    "Einsum": ("equation",),
}
_WIDE = 1024  # From here on, transposing the narrow factor costs less than it saves.

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def rewritten(
    function: Callable[_Arguments, _Result], *, in_bfloat16: bool, on_cpu: bool
) -> Callable[_Arguments, _Result]:
    """For `tf.function`. Products inside a nested function, loop or branch stay as they are."""

    @functools.wraps(function)
    def traced(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        result = function(*args, **kwargs)
        for operation in tf.compat.v1.get_default_graph().get_operations():
            if on_cpu and _sums_products(operation):
                operation._update_input(0, _apart(operation.inputs[0]))
            if operation.type not in _OPTIONS or operation.outputs[0].dtype != tf.float32:
                continue
            product, readers = operation.outputs[0], operation.outputs[0].consumers()
            # Rounded scores would make ties among a router's experts.
            if in_bfloat16 and "router" not in operation.name:
                _replace(product, _in_bfloat16(operation), readers)
            elif on_cpu and _is_weight_gradient(operation):
                _replace(product, _summed_over_rows(*operation.inputs), readers)
            elif on_cpu and operation.type == "MatMul":
                _replace(product, _apart(product), readers)
        return result

    return traced


def _apart(value: tf.Tensor) -> tf.Tensor:
    """The same value, which XLA may not fuse with what reads it.

    On a CPU, XLA gives a sum and all that feeds it to one kernel. That kernel is slow on a norm's
    products, and computes a matmul again for each sum that depends on it.
    """
    return xla.optimization_barrier(value)[0]


def _sums_products(operation: tf.Operation) -> bool:
    return operation.type in ("Sum", "Mean") and operation.inputs[0].op.type in ("Mul", "Square")


def _in_bfloat16(product: tf.Operation) -> tf.Tensor:
    factors = [tf.cast(factor, tf.bfloat16) for factor in product.inputs]
    options = [product.get_attr(name) for name in _OPTIONS[product.type]]
    if product.type == "Einsum":
        return tf.cast(tf.raw_ops.Einsum(inputs=factors, equation=options[0]), tf.float32)
    return tf.cast(tf.matmul(*factors, *options), tf.float32)


def _is_weight_gradient(product: tf.Operation) -> bool:
    return (
        product.type == "MatMul"
        and [product.get_attr(name) for name in _OPTIONS["MatMul"]] == [True, False]
        and product.outputs[0].shape.is_fully_defined()
    )


def _summed_over_rows(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """leftᵀ·right. XLA's fastest CPU kernel takes no transposed left factor, and the kernel that
    does is best with the narrower factor there. XLA would undo transposes that are not apart.
    """
    if left.shape[1] > right.shape[1]:
        return tf.transpose(_apart(_summed_over_rows(right, left)))
    if right.shape[1] >= _WIDE:
        return _apart(tf.transpose(left)) @ right
    return tf.matmul(left, right, transpose_a=True)


def _replace(old: tf.Tensor, new: tf.Tensor, readers: list[tf.Operation]) -> None:
    for reader in readers:
        for place, tensor in enumerate(reader.inputs):
            if tensor is old:
                reader._update_input(place, new)
