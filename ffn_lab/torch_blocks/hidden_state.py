"""Refuses a module that is more than its graph and its tensors, since the rest would be frozen."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ffn_lab.backend import torch_private
from ffn_lab.torch_blocks import graphs, tensors

Call = Callable[[torch.nn.Module, int], torch.Tensor]  # On the made-up batch of this seed.
_AS_BUFFER = "Keep it in a tensor, with register_buffer"


def check(first: torch.nn.Module, second: torch.nn.Module, call: Call) -> None:
    """The two were made with the same arguments, and with different random numbers."""
    for cause in _faults(first, second, call):
        raise graphs.refusal(first, cause)


def _faults(first: torch.nn.Module, second: torch.nn.Module, call: Call) -> Iterator[str]:
    others = set(map(id, second.parameters()))
    for name, parameter in first.named_parameters():
        if id(parameter) in others:
            yield f"all its instances share {name}. To share a block, set model.share_blocks=true"
        if torch_private.has_hooks(parameter):
            yield f"{name} has a hook, which a graph does not keep. Put its work in forward"
    module = tensors.moved(first, seed=0)
    yield from _in_switching(tensors.copied(module))
    yield from _in_calling(tensors.copied(module), call)
    twin = tensors.copied(second)
    if not _fill(twin, tensors.of(module)) or not _agree(twin, module, call):
        yield f"its constructor draws something at random that is no tensor. {_AS_BUFFER}"


def _in_switching(module: torch.nn.Module) -> Iterator[str]:
    before = {name: tensor.detach().clone() for name, tensor in tensors.of(module).items()}
    for training in (True, False):
        module.train(training)
        for name, tensor in tensors.of(module).items():
            if name in before and not _is_same(tensor, before[name]):
                yield f"train() or eval() changes {name}. Branch on self.training in forward"


def _in_calling(module: torch.nn.Module, call: Call) -> Iterator[str]:
    unused, draws = tensors.copied(module), _python_draws()
    call(module.train(), 0)  # It fills its caches.
    if _python_draws() != draws:
        yield "forward draws from random or NumPy, and a graph keeps one draw. Use torch.rand"
    before = dict(tensors.attributes(module))
    call(module, 1)
    for name, value in tensors.attributes(module):
        if isinstance(value, int | float) and value != before.get(name):
            yield f"forward changes self.{name}, which a graph would freeze. {_AS_BUFFER}"
        if isinstance(value, torch.Tensor) and value.grad_fn and value.numel() == 1:
            yield (
                f"forward keeps self.{name}, which looks like a loss that nothing would add. "
                "Detach it, or use add_loss in a Keras block"
            )
    _fill(unused, dict(module.named_buffers()))
    if not _agree(unused, module, call):
        yield f"forward remembers something outside its buffers. {_AS_BUFFER}"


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
