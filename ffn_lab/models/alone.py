"""Runs one part without its model, on stand-ins for what the earlier layers would have shared."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ffn_lab.backend import sharing
from ffn_lab.backend.sharing import Shared
from ffn_lab.backend.tensors import Shape
from ffn_lab.layers import parts

# For each layer that takes `shared`: its model, and what that model's parts find there, by the
# shape of the model's input. A layer goes by its id, so that nothing here keeps it alive.
_Found = dict[Shape, dict[int, Shared]]
_MODELS: weakref.WeakKeyDictionary[keras.Layer, tuple[weakref.ref[keras.Model], _Found]] = (
    weakref.WeakKeyDictionary()
)


def note(core: keras.Model) -> None:
    """For a model that has just been built."""
    found: _Found = {}
    for layer in (each for outer in core.layers for each in (outer, *parts.descendants(outer))):
        if getattr(layer, "wants_shared", False):
            _MODELS[layer] = weakref.ref(core), found


def shapes(part: keras.Layer, shape: Shape) -> Shared:
    """Those that it finds in `shared`, if its own input has this shape."""
    inside = [layer for layer in (part, *parts.descendants(part)) if layer in _MODELS]
    if not inside or not (core := _MODELS[inside[0]][0]()):
        return Shared()
    found = _MODELS[inside[0]][1]
    sizes = (shape[0], *(size or shape[1] for size in core.input_shape[1:]))
    if sizes not in found:
        found[sizes] = _outline(core, sizes)
    firsts = (shared for key, shared in found[sizes].items() if key in map(id, inside))
    return next(firsts, Shared())


def made_up(outlined: Shared, as_tensor: Callable[[np.ndarray], Any]) -> Shared:
    """Positive values, which suit a root or a logarithm, and zeros for indices."""
    random = np.random.default_rng(0)

    def values(like: keras.KerasTensor) -> Any:
        dtype = "float32" if "float" in like.dtype else like.dtype
        x = as_tensor(random.uniform(0.1, 1, like.shape).astype(dtype))
        return tf.cast(x, like.dtype) if tf.is_tensor(x) else x

    return outlined.with_each(sharing.is_a_shape, values)


def running(part: keras.Layer, shape: Shape) -> contextlib.AbstractContextManager[object]:
    """Goes around a call of the part on an input of this shape."""
    return sharing.among(sharing.Passed(made_up(shapes(part, tuple(shape)), tf.constant)))


def _outline(core: keras.Model, shape: Shape) -> dict[int, Shared]:
    """It needs no values, so it works on a model without weights too."""

    def call(x: tf.Tensor, values: list[tf.Tensor]) -> None:
        with keras.StatelessScope([*zip(core.variables, values, strict=True)]):
            core(x, training=False)

    specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in core.variables]
    with sharing.outlining() as outline:
        function = tf.function(call, autograph=False)
        function.get_concrete_function(tf.TensorSpec(shape, core.inputs[0].dtype), specs)
    found: dict[int, Shared] = {}
    for (layer, _), shared in outline.found.items():
        found.setdefault(id(layer), shared)
    return found
