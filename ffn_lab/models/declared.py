"""What a layer says of its weights: in the methods that declare them, or by its kind."""

import math
import numbers
import re
from collections.abc import Iterator
from typing import NamedTuple

import keras

from ffn_lab.errors import InputError, either, first_line
from ffn_lab.layers import parts
from ffn_lab.layers.parts import WeightRole
from ffn_lab.models.layouts import IN, OUT, STACK, Layout

_KINDS = ("matrix", "experts", "router", "embedding", "vector")
_NORMS = keras.layers.LayerNormalization | keras.layers.RMSNormalization
_CONVOLUTIONS = keras.layers.Conv1D | keras.layers.Conv2D | keras.layers.Conv3D
_DEPTHWISE = keras.layers.DepthwiseConv1D | keras.layers.DepthwiseConv2D


class Told(NamedTuple):
    kind: str
    layout: Layout


def roles(outer: keras.Layer, by_shape: bool) -> dict[int, Told]:
    """By the weights' ids. A declaration wins, and that of an outer layer over an inner one's.

    `by_shape` leaves all but Dense, attention and norm layers to `guess`.
    """
    layers = [*reversed([outer, *parts.descendants(outer)])]
    found: dict[int, Told] = {}
    for layer in () if by_shape else layers:
        found |= {id(weight): told for weight, told in _of_other_layers(layer)}
    for layer in layers:
        found |= {id(role.weight): _told(role) for role in _roles(layer) if role.weight is not None}
    return found


def guess(weight: keras.Variable) -> Told:
    """From its shape and its name."""
    if "embedding" in weight.name:
        return _told(WeightRole(weight, "embedding"))
    is_matrix = sum(size > 1 for size in weight.shape) >= 2 or weight.name == "kernel"
    if not is_matrix or any(word in weight.name for word in ("bias", "gamma", "beta")):
        return _told(WeightRole(weight, "vector"))
    into_heads = weight.path.endswith(("query/kernel", "key/kernel", "value/kernel"))
    return _told(WeightRole(weight, "matrix", 1 if into_heads else None))


def rate_factors(outer: keras.Layer) -> dict[int, float]:
    """By the weights' ids."""
    found = {}
    for layer in reversed([outer, *parts.descendants(outer)]):
        try:
            pairs = [(w, factor) for w, factor in getattr(layer, "rate_factors", list)()]
        except (TypeError, ValueError, AttributeError):
            pairs = [(None, None)]
        for weight, factor in pairs:
            is_number = isinstance(factor, numbers.Real) and 0 <= float(factor) < math.inf
            if not (isinstance(weight, keras.Variable) and is_number):
                raise InputError(
                    f"{type(layer).__name__}.rate_factors() should return a list of (weight, "
                    "factor), such as [(self.up.kernel, 0.5)]. A factor cannot be negative."
                )
            found[id(weight)] = float(factor)
    return found


def active_parameters(layer: keras.Layer) -> int | None:
    """Those that one token uses, if it says."""
    total = sum(math.prod(weight.shape) for weight in layer.trainable_weights)
    try:
        count = getattr(layer, "active_parameters", lambda: None)()
        if count is None or 0 < count <= total:
            return count and round(float(count))
        found = f"It returns {count}"
    except Exception as error:
        found = f"It fails with {type(error).__name__}: {first_line(error)}"
    raise InputError(
        f"{type(layer).__name__}.active_parameters() should return how many of its {total:,} "
        f"parameters one token uses. {found}."
    )


def _told(role: WeightRole) -> Told:
    stacks = 1 if role.kind == "experts" else 0
    return Told(role.kind, Layout.in_order(role.weight.shape, role.input_axes, stacks))


def _roles(layer: keras.Layer) -> Iterator[WeightRole]:
    if isinstance(layer, keras.layers.Dense) and layer.built:
        yield WeightRole(layer.kernel, "matrix")
        yield WeightRole(layer.bias, "vector")
    elif isinstance(layer, keras.layers.MultiHeadAttention) and layer.built:
        # Three kernels are (width, heads, head size), and the last (heads, head size, width).
        maps = (layer.query_dense, layer.key_dense, layer.value_dense, layer.output_dense)
        for dense, axes in zip(maps, (1, 1, 1, None), strict=True):
            yield WeightRole(dense.kernel, "matrix", axes)
            yield WeightRole(dense.bias, "vector")
    elif isinstance(layer, _NORMS):
        yield from (WeightRole(weight, "vector") for weight in layer.weights)
    if hasattr(layer, "weight_roles"):
        yield from _checked(layer)


def _of_other_layers(layer: keras.Layer) -> Iterator[tuple[keras.Variable, Told]]:
    if isinstance(layer, keras.layers.Embedding) and layer.built:
        yield layer.embeddings, _told(WeightRole(layer.embeddings, "embedding"))
    elif layer.built and (layout := _kernel_layout(layer)):
        yield layer.kernel, Told("matrix", layout)
        if getattr(layer, "bias", None) is not None:
            yield layer.bias, _told(WeightRole(layer.bias, "vector"))


def _kernel_layout(layer: keras.Layer) -> Layout | None:
    if isinstance(layer, keras.layers.EinsumDense):
        x, kernel, y = re.split(",|->", layer.equation.replace(" ", ""))
        axes = (IN if axis not in y else STACK if axis in x else OUT for axis in kernel)
        return Layout(tuple(layer.kernel.shape), "".join(axes))
    if isinstance(layer, _DEPTHWISE):
        return Layout(tuple(layer.kernel.shape), IN * layer.rank + STACK + OUT)
    if isinstance(layer, _CONVOLUTIONS):
        sizes = (*layer.kernel.shape[:-1], layer.groups, layer.filters // layer.groups)
        return Layout(sizes, IN * (layer.rank + 1) + STACK + OUT)
    return None


def _checked(layer: keras.Layer) -> list[WeightRole]:
    try:
        found = [WeightRole(*entry) for entry in layer.weight_roles()]
        is_sound = all(
            # A bias that `model.bias=false` has taken away is None.
            (isinstance(weight, keras.Variable) or (weight is None and kind == "vector"))
            and kind in _KINDS
            and (axes is None or 0 < axes < len(getattr(weight, "shape", ())))
            for weight, kind, axes in found
        )
    except (TypeError, AttributeError):
        is_sound = False
    if not is_sound:
        raise InputError(
            f"{type(layer).__name__}.weight_roles() should return a list of (weight, role) or "
            f"(weight, role, number of input axes), where the role is {either(_KINDS)}."
        )
    return found
