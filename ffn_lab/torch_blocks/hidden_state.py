"""Refuses a module that is more than its graph and its tensors, since the rest would be frozen."""

import functools
import inspect
import itertools
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ffn_lab.backend import torch_private
from ffn_lab.system import plugins
from ffn_lab.torch_blocks import autograd, graphs, tensors
from ffn_lab.torch_blocks.autograd import Fault

# On the made-up batch of this seed. A function that it is given gets the forward pass to run.
Call = Callable[..., Any]
_CODE = type | types.ModuleType | types.FunctionType | torch.nn.Module
_DEEPEST = 4  # Attributes of attributes. Beyond that lie the insides of libraries.
_AS_BUFFER = "Keep it in a tensor, with register_buffer"


def check(first: torch.nn.Module, second: torch.nn.Module, call: Call) -> None:
    """The two were made with the same arguments, and with different random numbers."""
    for cause, line in _faults(first, second, call):
        raise graphs.refusal(first, cause, line)


def _faults(first: torch.nn.Module, second: torch.nn.Module, call: Call) -> Iterator[Fault]:
    others, made = set(map(id, second.parameters())), plugins.start_of(type(first).__init__)
    for name, parameter in first.named_parameters():
        if id(parameter) in others:
            yield f"its instances share {name}. To share a block, set model.share_blocks=true", made
    for name, owner in (*first.named_parameters(), *first.named_modules()):
        for hook in torch_private.backward_hooks(owner):
            cause = f"{name or 'it'} has a hook on its gradient, which a graph does not keep"
            yield f"{cause}. {autograd.IN_A_FUNCTION}", plugins.start_of(hook) or made
    module = tensors.moved(first, seed=0)
    yield from _in_switching(tensors.copied(module))
    yield from _in_calling(tensors.copied(module), call)
    twin = tensors.copied(second)
    if not _fill(twin, tensors.of(module)) or not _agree(twin, module, call):
        yield f"its constructor draws something at random that is no tensor. {_AS_BUFFER}", made


def _in_switching(module: torch.nn.Module) -> Iterator[Fault]:
    before = {name: tensor.detach().clone() for name, tensor in tensors.of(module).items()}
    for training in (True, False):
        module.train(training)
        for name, tensor in tensors.of(module).items():
            if name in before and not torch.equal(tensor.nan_to_num(), before[name].nan_to_num()):
                cause = f"train() or eval() changes {name}. Branch on self.training in forward"
                yield cause, plugins.start_of(module.train)


def _in_calling(module: torch.nn.Module, call: Call) -> Iterator[Fault]:
    unused, draws = tensors.copied(module), _python_draws()
    watched = functools.partial(autograd.watched, module)
    yield from call(module.train(), 0, watched).faults  # It fills its caches.
    if _python_draws() != draws:
        cause = "forward draws from random or NumPy, and a graph keeps one draw. Use torch.rand"
        yield cause, None
    before = dict(_state(module))
    one, two = (call(module, 1, watched) for _ in range(2))
    for name, value in _state(module):
        if isinstance(value, str) and value != before.get(name, value):
            yield f"forward changes {name}, which a graph would freeze. {_AS_BUFFER}", None
    yield from call(module, 1, functools.partial(_in_backward, module))
    remembers = f"forward remembers something outside its buffers. {_AS_BUFFER}"
    pairs = zip(one.numbers, two.numbers, strict=False)
    yield from ((remembers, first[0]) for first, second in pairs if first != second)
    _fill(unused, dict(module.named_buffers()))
    if not _agree(unused, module, call):
        yield remembers, None


def _in_backward(module: torch.nn.Module, forward: Any, x: torch.Tensor) -> list[Fault]:
    y = forward(x.requires_grad_().clone())
    before = dict(_state(module))
    if y.requires_grad:
        y.sum().backward()
    changed = (name for name, value in _state(module) if value != before.get(name, value))
    return [(f"a backward changes {name}. Do that in forward", None) for name in changed]


def _state(module: torch.nn.Module) -> Iterator[tuple[str, object]]:
    """The numbers, as text, and the tensors in its attributes, its classes and their files."""
    waiting = [(f"self.{name}", value) for name, value in tensors.attributes(module)]
    for cls in {type(part) for part in module.modules()}:
        if tensors.start_of(cls):
            names = vars(inspect.getmodule(cls)) | {cls.__name__: dict(vars(cls))}
            waiting += torch_private.held({k: v for k, v in names.items() if k[:2] != "__"})
    seen: set[int] = set()
    for name, value in waiting:
        if isinstance(value, int | float | itertools.count):
            yield name, repr(value)
        elif isinstance(value, torch.Tensor):
            yield name, (id(value), torch_private.writes(value))
        elif id(value) not in seen and name.count(".") < _DEEPEST:
            seen.add(id(value))
            if not isinstance(value, _CODE):  # Such as a scheduler.
                waiting += torch_private.held({name: getattr(value, "__dict__", {})})


def _python_draws() -> Any:
    return random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]  # type: ignore[index]


def _fill(module: torch.nn.Module, values: dict[str, torch.Tensor]) -> bool:
    """Whether all of them fit."""
    held = tensors.of(module)
    fitting = [name for name in values if name in held and held[name].shape == values[name].shape]
    for name in fitting:
        held[name].data = values[name].detach().clone()
    return len(fitting) == len(values)


def _agree(first: torch.nn.Module, second: torch.nn.Module, call: Call) -> bool:
    return all(
        _is_same(*(call(tensors.copied(module).train(training), 2) for module in (first, second)))
        for training in (False, True)
    )


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and bool(first.allclose(second, 1e-5, 1e-6, equal_nan=True))
