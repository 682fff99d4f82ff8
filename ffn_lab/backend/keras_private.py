"""What the lab needs to know of a user's layers, and Keras does not tell."""

import contextlib
import functools
import inspect
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import keras
from keras.src import backend
from keras.src.backend.common import global_state
from keras.src.backend.common.autocast_scope import AutocastScope
from keras.src.random import seed_generator


class _Unsaid(int):
    """Its value 1 works as True does, and can be told from anything that a user passes."""


_UNSAID = _Unsaid(1)


def untrack(layer: keras.Layer, variable: keras.Variable) -> None:
    """`del` does this too, and then collects all garbage, which takes longer than a build."""
    layer._untrack_variable(variable)


def drawing_from(next_seed: Callable[[], Any]) -> contextlib.AbstractContextManager[object]:
    """In place of the global generator, whose state a stateless call would never advance."""
    generator = types.SimpleNamespace(next=lambda ordered: next_seed())
    return mock.patch.object(seed_generator, "global_seed_generator", lambda: generator)


def default_seeds(source: random.Random, count: int) -> list[int]:
    """Those that so many initializers without a seed would take from Python's generator."""
    with mock.patch.object(seed_generator, "python_random", source):
        return [seed_generator.make_default_seed() for _ in range(count)]


def calling_layers() -> list[keras.Layer]:
    """Those that are being called or built now, from the innermost outwards."""
    scopes = global_state.get_global_attribute("name_scope_stack", [])
    return [scope.caller for scope in reversed(scopes) if isinstance(scope.caller, keras.Layer)]


def attending_with(function: Callable[..., Any]) -> contextlib.AbstractContextManager[object]:
    """It gets Keras's own attention, which `MultiHeadAttention` calls too, and its arguments."""
    patched = functools.partial(function, backend.ops.nn.dot_product_attention)
    return mock.patch.object(backend.ops.nn, "dot_product_attention", patched)


def without_autocast() -> contextlib.AbstractContextManager[object]:
    """A weight that is read in the block keeps its own type."""
    return AutocastScope(None)


def keep_unrounded(variable: keras.Variable) -> None:
    """As `autocast=False` does, for a weight that has been made already."""
    variable._autocast = False


@contextlib.contextmanager
def noting_initializers() -> Iterator[None]:
    """`initializer_of` works for the weights that are made in the block."""
    add_weight = keras.Layer.add_weight

    def noting(layer: keras.Layer, *args: Any, **kwargs: Any) -> keras.Variable:
        kwargs |= dict(zip(("shape", "initializer", "dtype"), args, strict=False))
        if kwargs.get("initializer") is None and "float" in str(kwargs.get("dtype") or "float"):
            kwargs["initializer"] = "glorot_uniform"
        kwargs["initializer"] = keras.initializers.get(kwargs.get("initializer"))
        weight = add_weight(layer, **kwargs)
        weight.first_initializer = kwargs["initializer"]
        return weight

    with mock.patch.object(keras.Layer, "add_weight", noting):
        yield


def initializer_of(weight: keras.Variable) -> Any:
    return getattr(weight, "first_initializer", None)


@contextlib.contextmanager
def noting_default_biases(classes: Iterable[type[keras.Layer]]) -> Iterator[None]:
    """`has_default_bias` works for the layers of these classes that are made in the block."""
    with contextlib.ExitStack() as stack:
        for constructor in (cls.__init__ for cls in classes):
            parameters = inspect.signature(constructor).parameters.values()
            defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
            if "use_bias" in (constructor.__kwdefaults__ or ()):
                stack.enter_context(mock.patch.dict(constructor.__kwdefaults__, use_bias=_UNSAID))
            else:
                stack.callback(setattr, constructor, "__defaults__", constructor.__defaults__)
                marked = tuple((defaults | {"use_bias": _UNSAID}).values())
                constructor.__defaults__ = marked[: len(constructor.__defaults__)]
        yield


def has_default_bias(layer: keras.Layer) -> bool:
    """Whether it has a bias only because its maker did not say `use_bias`."""
    return getattr(layer, "use_bias", None) is _UNSAID and hasattr(layer, "bias")
