"""How layers pass tensors to later layers, in one forward pass."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
from keras import ops

from ffn_lab.backend.notes import setting
from ffn_lab.backend.tensors import Tensor


class Shared(dict[Any, Any]):
    """A part's argument `shared`. Keras would copy a plain dict that is handed to another layer."""

    def with_each(self, is_wanted: Callable[[Any], bool], change: Callable[[Any], Any]) -> "Shared":
        """A copy, also of its lists and dicts, with some of the values in them changed."""

        def changed(value: Any) -> Any:
            return change(value) if is_wanted(value) else value

        return Shared({key: keras.tree.map_structure(changed, self[key]) for key in self})

    def each(self, is_wanted: Callable[[Any], bool]) -> list[Any]:
        """In the order in which `with_each` meets them."""
        return [*filter(is_wanted, keras.tree.flatten([*self.values()]))]

    def outlined(self) -> "Shared":
        """With only the shape and the type of each tensor."""
        return self.with_each(ops.is_tensor, lambda x: keras.KerasTensor(tuple(x.shape), x.dtype))


@dataclass
class Passed:
    """What the layers of one forward pass have left so far."""

    of_parts: Shared = field(default_factory=Shared)
    of_backbone: dict[str, Tensor] = field(default_factory=dict)

    def copy(self) -> "Passed":
        return Passed(self.of_parts.with_each(ops.is_tensor, lambda x: x), dict(self.of_backbone))


@dataclass
class Outline:
    """The shapes that each part finds in `shared`. Keras builds each in a graph of its own."""

    found: dict[tuple[keras.Layer, str], Shared] = field(default_factory=dict)  # By its method.
    latest: Shared = field(default_factory=Shared)


_PASSED: contextvars.ContextVar[Passed | None] = contextvars.ContextVar("passed", default=None)
_OUTLINE: contextvars.ContextVar[Outline | None] = contextvars.ContextVar("outline", default=None)


def among(passed: Passed) -> contextlib.AbstractContextManager[Passed]:
    """Goes around a forward pass, or around each of its layers in turn."""
    return setting(_PASSED, passed)


def outlining() -> contextlib.AbstractContextManager[Outline]:
    """Goes around building or tracing a model's layers, in their order."""
    return setting(_OUTLINE, Outline())


def is_a_shape(value: object) -> bool:
    return isinstance(value, keras.KerasTensor)


def of_first_block(name: str, own: Tensor, is_first: bool) -> Tensor:
    """The first block's tensor of this name. Each block gives its `own`."""
    if is_first:
        _passed().of_backbone[name] = own
    return _passed().of_backbone[name]


@contextlib.contextmanager
def offered(part: keras.Layer, method: str, x: Tensor = None) -> Iterator[Shared]:
    """For one call on `x`. An outline gives zeros, or without `x` only their shapes."""
    if not (outline := _OUTLINE.get()):
        yield _passed().of_parts
        return

    def zeros(like: keras.KerasTensor) -> Tensor:
        sizes = [size or ops.shape(x)[min(axis, 1)] for axis, size in enumerate(like.shape)]
        return ops.zeros(sizes, like.dtype)

    is_new = (part, method) not in outline.found  # Keras may trace a layer more than once.
    found = outline.found.setdefault((part, method), outline.latest)
    yield (shared := found.with_each(lambda like: x is not None and is_a_shape(like), zeros))
    if is_new:
        outline.latest = shared.outlined()


def _passed() -> Passed:
    if (passed := _PASSED.get()) is None:
        raise ValueError(
            "This layer shares tensors with other layers of its model, so it cannot run without "
            "them. Call the whole model."
        )
    return passed
