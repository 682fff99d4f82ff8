"""Subclasses of a plug-in's class, which the rest of the lab can call on one tensor."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from ffn_lab.backend import sharing
from ffn_lab.backend.tensors import Tensor

Class = type[keras.Layer]


def with_shared(cls: Class) -> Class:
    """If its `call` names `shared`, it gets that of the running pass."""
    return _subclass(cls, members) if (members := _sharing(cls, "call")) else cls


def as_rule(cls: Class) -> Class:
    """Called on the stream alone, as a check does, it puts a tanh in the branch's place."""

    def call(
        self: keras.Layer,
        stream: Tensor,
        output: Tensor = None,
        training: bool | None = None,
        only_reads: bool = False,
    ) -> Tensor:
        def run(method: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
            is_asked = "training" in inspect.signature(method).parameters
            return method(*tensors, **({"training": training} if is_asked else {}))

        if output is None:
            x = run(self.read, stream)
            if tuple(x.shape[2:]) != tuple(stream.shape[-1:]):
                raise ValueError(
                    f"{cls.__name__}.read must give (batch, tokens, width), but it turns "
                    f"{tuple(stream.shape)} into {tuple(x.shape)}."
                )
            if only_reads:
                return x
            output = ops.tanh(ops.cast(x, stream.dtype))
        return run(self.write, stream, output)

    return _subclass(cls, _sharing(cls, "read") | _sharing(cls, "write") | {"call": call})


def _sharing(cls: Class, name: str) -> dict[str, Any]:
    method = getattr(cls, name)
    signature = inspect.signature(method)
    if "shared" not in list(signature.parameters)[2:]:
        return {}

    kept = [parameter for parameter in signature.parameters.values() if parameter.name != "shared"]

    @functools.wraps(method)
    def offering(self: keras.Layer, *args: Tensor, **kwargs: Any) -> Tensor:
        kwargs |= {parameter.name: x for parameter, x in zip(kept[1:], args, strict=False)}
        with sharing.offered(self, name, x := kwargs.pop(kept[1].name)) as shared:
            return method(self, x, **kwargs, shared=shared)

    offering.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
    return {name: offering, "wants_shared": True}


def _subclass(cls: Class, members: dict[str, Any]) -> Class:
    return type(cls.__name__, (cls,), members | {"__module__": cls.__module__})
