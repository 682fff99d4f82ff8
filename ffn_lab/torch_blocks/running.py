"""Runs an exported graph on Keras's tensors."""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import keras
import torch
from keras import ops
from torch.fx import Node, map_arg

from ffn_lab.backend.tensors import Tensor, on_rows
from ffn_lab.torch_blocks import operations
from ffn_lab.torch_blocks.graphs import Graph, Step
from ffn_lab.torch_blocks.tensors import dtype_of


def run(
    graph: Graph,
    given: Mapping[Node, Tensor],
    *,
    precision: str,
    dense_of: Callable[[Step], keras.Layer | None],
    draw: Callable[[Callable[..., Tensor]], Tensor],
) -> dict[Node, Tensor]:
    """The value of each node, from those of the inputs and the module's tensors.

    `dense_of` gives the layer that computes a step, if one does. `draw` gets a function of a
    `seed`, and gives its random values.
    """
    values = {node: _as_in_pytorch(value, node.meta["val"]) for node, value in given.items()}

    def compute(step: Step) -> Any:
        function, result = operations.TABLE[step.key], step.node.meta.get("val")
        args, options = map_arg((step.node.args, step.options), values.__getitem__)
        if dense := dense_of(step):
            return _as_in_pytorch(on_rows(dense, args[0]), result)
        if step.key in operations.DRAWS:
            shape = ops.shape(args[0]) if ops.is_tensor(args[0]) else args[0]
            drawn = draw(lambda seed: function(*args, **options, shape=shape, seed=seed))
            return _as_in_pytorch(drawn, result)
        if step.key in operations.ARITHMETIC:
            args = _cast(args, dtype_of(result))
        if step.key in operations.PRODUCTS and result.is_floating_point():
            args = _cast(args, precision)
        if "dtype" in inspect.signature(function).parameters:
            options = {**options, "dtype": dtype_of(result)}
        return _as_in_pytorch(function(*args, **options), result)

    for step in graph.steps:
        values[step.node] = _on_its_line(step)(compute, step)
    return values


def _cast(value: Any, dtype: str) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(each, dtype) for each in value]
    return ops.cast(value, dtype) if ops.is_tensor(value) else value


def _as_in_pytorch(value: Any, theirs: Any) -> Any:
    """With the type that PyTorch found, and with each size that it knows."""
    if not isinstance(theirs, torch.Tensor):
        return value
    value = ops.cast(value, dtype_of(theirs))
    sizes = list(zip(theirs.shape, value.shape, ops.shape(value), strict=True))
    if any(isinstance(known, int) and ours is None for known, ours, _ in sizes):
        return ops.reshape(value, [known if isinstance(known, int) else n for known, _, n in sizes])
    return value


def _on_its_line(step: Step) -> Callable[..., Any]:
    """A caller that stack traces show at the user's line, where the lab's checks look for it."""
    code = (lambda function, argument: function(argument)).__code__
    if step.line:
        code = code.replace(co_filename=step.line[0], co_firstlineno=step.line[1] or 1)
    return types.FunctionType(code, {})
