"""Which weights to start at zero so that a user's branch adds nothing, read off its graph.

It only proposes them. `zero_start` tries whether they can still learn.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ffn_lab.models import tracing

# Of their first input, these keep a zero and have a slope there.
_KEEPING = frozenset().union(
    ("Identity", "Cast", "Reshape", "Transpose", "Squeeze", "ExpandDims", "EnsureShape", "Einsum"),
    ("StridedSlice", "Slice", "SplitV", "Unpack", "Tile", "BroadcastTo", "Pad", "PadV2", "Roll"),
    ("ReverseV2", "GatherV2", "GatherNd", "SpaceToBatchND", "BatchToSpaceND", "AvgPool", "Neg"),
    ("Sum", "Mean", "Cumsum", "UnsortedSegmentSum", "ClipByValue"),
    ("Tanh", "Sin", "Erf", "Atan", "Asinh", "Expm1", "Softsign", "Elu", "Selu", "LeakyRelu"),
)
# These are zero if all of the inputs at these places are.
_JOINING = dict.fromkeys(("Add", "AddV2", "AddN", "Sub", "BiasAdd", "Pack"), slice(None))
_JOINING |= dict.fromkeys(("Select", "SelectV2", "Split"), slice(1, 3))
_JOINING |= dict.fromkeys(("TensorScatterAdd", "TensorScatterUpdate"), slice(0, 3, 2))
_JOINING |= {"ConcatV2": slice(-1), "ScatterNd": slice(1, 2)}
_INVERTING = ("Rsqrt", "Reciprocal", "Pow")
_DIVIDING = ("RealDiv", "DivNoNan")

Places = frozenset[int]  # In the layer's `trainable_variables`.
_NONE: Places = frozenset()


class _Tensor(NamedTuple):
    reads: Places = _NONE
    divides_by: Places = _NONE  # Near their zeros it is huge, as a norm's factor is.
    zeroed_by: Places | None = None
    since: float = 0  # The number of the operation in which the last of those met the input.
    varies: bool = False  # With the input.


def of(traced: tracing.Trace) -> Places | None:
    """The last matrix or table of each of the output's terms, or else a scale such as a norm's."""
    known = {tensor.ref(): _Tensor(varies=True) for tensor in traced.inputs}
    for place, weight in enumerate(traced.weights):
        known[weight.ref()] = _Tensor(own := frozenset([place]), _NONE, own, math.inf)
    matrices = {at for at, w in enumerate(traced.weights) if sum(n > 1 for n in w.shape) > 1}
    for number, operation in enumerate(traced.operations):
        if not operation.inputs or operation.type in tracing.OF_SHAPES:
            continue
        inputs = [known.get(tensor.ref(), _Tensor()) for tensor in operation.inputs]
        if operation.type == "IdentityN":  # Around a custom gradient.
            known |= {y.ref(): x for x, y in zip(inputs, operation.outputs, strict=True)}
            continue
        reads, varies = _union(x.reads for x in inputs), any(x.varies for x in inputs)
        if operation.type in _DIVIDING:  # It is a product with the inverse.
            inputs[1] = _Tensor(inputs[1].reads, inputs[1].reads, varies=inputs[1].varies)
        divisors = reads if operation.type in _INVERTING else _union(x.divides_by for x in inputs)
        found = _Tensor(reads, divisors, varies=varies)
        if sources := _sources(operation, inputs, matrices):
            since = max(source.since for source in sources)
            found = found._replace(
                zeroed_by=_union(source.zeroed_by or _NONE for source in sources),
                since=min(since, number) if varies else since,
            )
        known |= {tensor.ref(): found for tensor in operation.outputs}
    return known.get(traced.output.ref(), _Tensor()).zeroed_by


def _sources(operation: tf.Operation, inputs: list[_Tensor], matrices: set[int]) -> list[_Tensor]:
    """The inputs whose zeros make the output zero. There are none if no weights can do that."""
    is_matmul = bool(tracing.equation(operation) or tracing.convolution(operation))
    if is_matmul or operation.type in ("Mul", *_DIVIDING):
        factors = inputs[-2:]
        if is_matmul:  # If its own weights cannot be zero, those before it are not the last.
            factors = [x for x in factors if x.reads and not x.varies] or factors
        options = [
            x
            for x in factors
            if x.zeroed_by and not any(x.zeroed_by & y.divides_by for y in inputs if y is not x)
        ]
        options.sort(key=lambda x: (not matrices.isdisjoint(x.zeroed_by or ()), x.since))
        return options[-1:]
    if operation.type in _JOINING:
        terms = [*zip(operation.inputs, inputs, strict=True)][_JOINING[operation.type]]
        found = [term for tensor, term in terms if not _needs_no_weight(tensor, term)]
    else:
        found = inputs[:1] if operation.type in _KEEPING or _is_clipping(operation) else []
    return found if all(term.zeroed_by for term in found) else []


def _needs_no_weight(tensor: tf.Tensor, term: _Tensor) -> bool:
    """A term that is zero, or that corrects another, as in a straight-through estimate."""
    if tensor.op.type in ("ZerosLike", "StopGradient"):
        return True
    value = None if term.reads else tf.get_static_value(tensor)
    return value is not None and not np.any(value)


def _is_clipping(operation: tf.Operation) -> bool:
    side = {"Minimum": 1, "Maximum": -1}.get(operation.type)
    limit: Any = side and tf.get_static_value(operation.inputs[1])
    return limit is not None and bool(np.all(side * limit > 0))


def _union(sets: Iterable[Places]) -> Places:
    return _NONE.union(*sets)
