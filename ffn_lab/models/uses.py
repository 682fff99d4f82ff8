"""What a user's layer does with each of its weights, read off its graph."""

import math
import weakref
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ffn_lab.backend.tensors import Shape
from ffn_lab.models import last_weights, pieces, tracing, views
from ffn_lab.models.layouts import IN, OUT, STACK, Layout
from ffn_lab.models.pieces import WHOLE, Cut
from ffn_lab.models.tracing import OF_SHAPES
from ffn_lab.models.views import View

_LOOK_UPS = ("GatherV2", "GatherNd")
_CHOICES = ("TopKV2", "ArgMax")
_INNER = "?"  # An axis that is summed in a product of weights, as the rank of A·B is.


class Use(NamedTuple):
    kind: str  # matrix, embedding or vector
    layout: Layout | None = None  # A matrix's.
    cut: Cut = WHOLE  # Into which a matrix's output is divided, as a fused one's is.
    is_shift: bool = False  # Whether a vector is added to the units, as a bias is.
    is_factor: bool = False  # Whether a matrix's output only multiplies something else.
    number: int = 0  # Of the operation, for a matrix that meets the input whole.


class Reading(NamedTuple):
    """The weights go by their ids."""

    first: dict[int, Use]  # Of those whose use tells anything.
    looked_up: dict[int, int]  # The values that one example reads of a weight that is only indexed.
    multiply_adds: int | None
    last: set[int]  # At zero, these should make the output zero. It is empty if none would.
    attention: list[int]  # The matrices of the queries, the keys and the values, if it has those.
    chooses: bool  # Whether it picks the highest of some scores, as a router does.


_KNOWN: weakref.WeakKeyDictionary[keras.Layer, dict[Shape, Reading]] = weakref.WeakKeyDictionary()


def of(layer: keras.Layer, shape: Shape) -> Reading:
    """For an input of this shape, with one example."""
    known = _KNOWN.setdefault(layer, {})
    if shape not in known:
        traced = tracing.trace(layer, shape)
        first, looked_up = dict[int, Use](), dict[int, int]()
        varying = _downstream(traced)
        for variable, tensor in zip(layer.trainable_variables, traced.weights, strict=True):
            uses, values = _follow(traced, varying, tensor)
            # A matrix may also be scaled or looked up, and a table may also be added.
            for kind in ("matrix", "embedding", "vector"):
                if use := next((use for use in uses if use.kind == kind), None):
                    first.setdefault(id(variable), use)
            if values is not None:
                looked_up[id(variable)] = values
        last = {id(layer.trainable_variables[at]) for at in last_weights.of(traced) or ()}
        attention = [id(layer.trainable_variables[at]) for at in _attention(traced, varying)]
        for key in first.keys() & {key for key in attention if attention.count(key) == 1}:
            first[key] = first[key]._replace(cut=WHOLE)  # It may be cut into heads, or be rotated.
        chooses = any(operation.type in _CHOICES for operation in traced.operations)
        products = tracing.multiply_adds(traced)
        known[shape] = Reading(first, looked_up, products, last, attention, chooses)
    return known[shape]


def _downstream(traced: tracing.Trace) -> set[Any]:
    """The tensors whose values depend on the layer's input."""
    varying = {tensor.ref() for tensor in traced.inputs}
    for operation in traced.operations:
        if operation.type not in OF_SHAPES and any(t.ref() in varying for t in operation.inputs):
            varying.update(tensor.ref() for tensor in operation.outputs)
    return varying


def _attention(traced: tracing.Trace, varying: set[Any]) -> list[int]:
    """The first product of two activations gives the scores, and the next weighs the values."""
    nothing, scores = frozenset[int](), frozenset([-1])
    latest = {w.ref(): frozenset([at]) for at, w in enumerate(traced.weights) if w.shape.rank > 1}
    factors: list[frozenset[int]] = []
    for operation in (each for each in traced.operations if each.type not in OF_SHAPES):
        inputs = [(latest.get(x.ref(), nothing), x.ref() in varying) for x in operation.inputs]
        moving, fixed = (
            nothing.union(*(x for x, v in inputs if v is kind)) for kind in (True, False)
        )
        found = moving if any(varies for _, varies in inputs) else fixed
        if tracing.equation(operation) and all(varies for _, varies in inputs):
            factors += [own for own, _ in inputs if not own >= scores]
            found = scores
        elif tracing.equation(operation):
            found = fixed or moving
        latest |= {y.ref(): found for y in operation.outputs if operation.inputs}
    is_clear = [len(own) for own in factors[:3]] == [1, 1, 1]
    return [min(own) for own in factors[:3]] if is_clear else []


def _follow(
    traced: tracing.Trace, varying: set[Any], weight: tf.Tensor
) -> tuple[list[Use], int | None]:
    """A weight's uses in order, and the values that are read of it if all uses are look-ups."""
    seen: dict[Any, View | None] = {weight.ref(): views.whole(tuple(weight.shape))}
    uses, values, is_read_whole = [], 0, False
    for number, operation in enumerate(traced.operations):
        places = [at for at, tensor in enumerate(operation.inputs) if tensor.ref() in seen]
        if not places or not operation.outputs or operation.type in OF_SHAPES:
            continue
        place = next((at for at in places if seen[operation.inputs[at].ref()]), places[0])
        tensor, output = operation.inputs[place], operation.outputs[0]
        view = seen[tensor.ref()]
        if output.ref() not in varying:
            view = view and _among_weights(operation, place, view)
            seen |= {each.ref(): view for each in operation.outputs}
        elif operation.type in _LOOK_UPS and tensor.ref() not in varying:
            uses.append(Use("embedding"))
            values += output.shape.num_elements() or math.prod(weight.shape)
            if view:
                seen[output.ref()] = _looked_up(operation, view)  # They may be chosen experts.
        elif tensor.ref() in varying and view and view.rank <= 1:
            if use := _rows_as_units(operation, place, view, varying):
                uses.insert(0, use)  # It tells more than the look-up did.
        elif tensor.ref() not in varying or tracing.equation(operation):
            is_read_whole |= tensor.ref() not in varying
            if view and (use := _use(operation, place, view)):
                uses.append(use._replace(number=number))
    return uses, values if values and not is_read_whole else None


def _looked_up(operation: tf.Operation, view: View) -> View:
    if operation.type == "GatherNd":
        start, stop = 0, operation.inputs[1].shape[-1]
    else:
        start = int(tf.get_static_value(operation.inputs[2])) % len(view.axes)
        stop = start + 1
    indices = operation.outputs[0].shape.rank - len(view.axes) + stop - start
    axes = [*view.axes[:start], *[()] * indices, *view.axes[stop:]]
    return view.without(dict.fromkeys(range(start, stop), STACK), axes)


def _rows_as_units(
    operation: tf.Operation, place: int, rows: View, varying: set[Any]
) -> Use | None:
    """A table whose rows are multiplied with the input is a matrix, of which some units run."""
    if not tracing.equation(operation) or operation.inputs[1 - place].ref() not in varying:
        return None
    use = _use(operation, place, rows)
    if not (use and use.layout and IN in use.layout.axes):
        return None
    return Use("embedding", Layout(use.layout.sizes, use.layout.axes.replace(STACK, OUT)))


def _among_weights(operation: tf.Operation, place: int, view: View) -> View | None:
    if not (terms := tracing.equation(operation)):
        return views.after(operation, operation.inputs[place], view)
    term, result = terms[place], terms[2]
    axes = [view.axes[term.index(axis)] if axis in term else () for axis in result]
    return view.without({at: _INNER for at, axis in enumerate(term) if axis not in result}, axes)


def _use(operation: tf.Operation, place: int, view: View) -> Use | None:
    """Where the weight meets the input."""
    if terms := tracing.equation(operation):
        other = dict(zip(terms[1 - place], operation.inputs[1 - place].shape, strict=True))
        kinds = [
            IN if axis not in terms[2] else OUT if other.get(axis, 1) == 1 else STACK
            for axis in terms[place]
        ]
        return _matrix(view.layout(kinds), operation.outputs[0])
    if (found := tracing.convolution(operation)) and found.kernel is operation.inputs[place]:
        return _convolution(found, view, operation.outputs[0])
    if operation.type == "Mul" and view.rank > 1 and (use := _summed(operation, place, view)):
        return use
    if operation.type in pieces.SHIFTS:
        return Use("vector", is_shift=view.rank > 0)
    return Use("vector") if view.rank <= 1 else None


def _convolution(found: tracing.Convolution, view: View, output: tf.Tensor) -> Use | None:
    *window, inputs, outputs = found.kernel.shape
    kinds = [IN] * len(window)
    if found.is_depthwise:
        return _matrix(view.layout([*kinds, STACK, OUT]), output)
    if found.is_transposed:
        return _matrix(view.layout([*kinds, OUT, IN]), output)
    groups = (found.inputs.shape[-1] or inputs) // inputs
    if groups <= 1:
        return _matrix(view.layout([*kinds, IN, OUT]), output)
    grouped = views.reshaped(
        view, [*window, inputs, outputs], [*window, inputs, groups, outputs // groups]
    )
    return grouped and _matrix(grouped.layout([*kinds, IN, STACK, OUT]), output)


def _summed(operation: tf.Operation, place: int, view: View) -> Use | None:
    """A matmul that is written as a broadcast product and a sum."""
    product, other = operation.outputs[0], operation.inputs[1 - place]
    total = next((each for each in product.consumers() if each.type == "Sum"), None)
    if total is None or (summed := tf.get_static_value(total.inputs[1])) is None:
        return None
    from_end = {int(axis) % product.shape.rank - product.shape.rank for axis in summed.ravel()}
    sizes = [1] * len(view.axes) + list(other.shape)
    kinds = [
        IN if at in from_end else OUT if sizes[at] == 1 else STACK
        for at in range(-len(view.axes), 0)
    ]
    layout = view.layout(kinds)
    return _matrix(layout, total.outputs[0]) if IN in layout.axes else None


def _matrix(layout: Layout, output: tf.Tensor) -> Use:
    axes = layout.axes.replace(_INNER, OUT if IN in layout.axes else IN)
    is_factor = [each.type for each in pieces.readers(pieces.way_from(output)[-1])] == ["Mul"]
    return Use("matrix", Layout(layout.sizes, axes), pieces.of(output), is_factor=is_factor)
