"""Rewrites the matrix products of a traced function: their precision, and their form on a CPU.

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
        for product in tf.compat.v1.get_default_graph().get_operations():
            if product.type not in _OPTIONS or product.outputs[0].dtype != tf.float32:
                continue
            # Rounded scores would make ties among a router's experts.
            if in_bfloat16 and "router" not in product.name:
                _replace(product.outputs[0], _in_bfloat16(product))
            elif on_cpu and _is_weight_gradient(product):
                _replace(product.outputs[0], _summed_over_rows(*product.inputs))
        return result

    return traced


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
    does is best with the narrower factor there. The barriers keep XLA from undoing this.
    """
    if left.shape[1] > right.shape[1]:
        return tf.transpose(xla.optimization_barrier(_summed_over_rows(right, left))[0])
    if right.shape[1] >= _WIDE:
        return xla.optimization_barrier(tf.transpose(left))[0] @ right
    return tf.matmul(left, right, transpose_a=True)


def _replace(old: tf.Tensor, new: tf.Tensor) -> None:
    for reader in old.consumers():
        for place, tensor in enumerate(reader.inputs):
            if tensor is old:
                reader._update_input(place, new)
