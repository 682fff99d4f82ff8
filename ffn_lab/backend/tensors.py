"""What the layers and PyTorch's translation both compute with."""

import math
from collections.abc import Callable
from typing import Any

from keras import ops

Tensor = Any
Shape = tuple[Any, ...]


def gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + ops.erf(x * math.sqrt(0.5)))


def on_rows(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `function` along the last axis, with the other axes folded into one.

    A matmul of two matrices, and its gradient, is much faster than a broadcast batched one.
    """
    y = function(ops.reshape(x, (-1, ops.shape(x)[-1])))
    return ops.reshape(y, (*ops.shape(x)[:-1], ops.shape(y)[-1]))
