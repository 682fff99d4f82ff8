"""Refuses what PyTorch's autograd would do in training, and an exported graph would not.

It watches what one call does, so the size of the effect on that call does not matter.
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.autograd.graph import saved_tensors_hooks

from ffn_lab.backend import torch_private
from ffn_lab.system import plugins
from ffn_lab.system.plugins import Line

Fault = tuple[str, Line | None]
IN_A_FUNCTION = "Put its work in the backward of an autograd.Function"
_OWN_GRADIENTS = "forward takes or reads gradients itself, which a graph does not keep"
_REFUSED = {
    torch.Tensor.register_hook: f"a graph does not keep a tensor's hook. {IN_A_FUNCTION}",
    torch.Tensor.grad_fn.__get__: f"a graph has no grad_fn to hook into. {IN_A_FUNCTION}",
    torch.Tensor.grad.__get__: _OWN_GRADIENTS,
    torch.Tensor.grad.__set__: _OWN_GRADIENTS,
    torch.Tensor.backward: _OWN_GRADIENTS,
    torch.autograd.backward: _OWN_GRADIENTS,
    torch.autograd.grad: _OWN_GRADIENTS,
}
_SWITCHES = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)
_UNSEEN = (
    "it changes a tensor where autograd does not see it, and then uses that tensor. Write a "
    "straight-through estimate as x + (f(x) - x).detach()"
)
_KEPT = (
    "forward hands on a tensor with its gradient, as it would an auxiliary loss, and nothing would "
    "add that to the loss. Give a loss to ffn_lab.layers.add_loss, put a tensor for later use in "
    "the argument `shared`, or detach it"
)


class Call(NamedTuple):
    faults: list[Fault]
    numbers: list[tuple[Line | None, str]]  # Each operation, with the plain numbers that it got.


class _Watching(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.call = Call([], [])
        self.made: list[tuple[weakref.ref[torch.Tensor], Line | None]] = []
        self._unseen: list[tuple[weakref.ref[torch.Tensor], Line | None]] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        line, (faults, numbers) = plugins.running(), self.call
        given = [value for _, value in torch_private.held({"": (args, kwargs)})]
        tensors = [value for value in given if isinstance(value, torch.Tensor)]
        if function in _REFUSED:
            faults.append((_REFUSED[function], line))
        if function in _SWITCHES and isinstance(args[0], torch.nn.Parameter):
            faults.append(("forward freezes or thaws a parameter. Detach it instead", line))
        numbers.append((line, repr([n for n in given if isinstance(n, int | float)])))
        before = [*map(torch_private.writes, tensors)]
        result = function(*args, **kwargs or {})
        results = [y for _, y in torch_private.held({"": result}) if isinstance(y, torch.Tensor)]
        if any(y.requires_grad for y in results):
            self.use(*tensors)
        if function == torch.Tensor.data.__set__ and args[0].requires_grad:
            self._unseen.append((weakref.ref(args[0]), line))
        for tensor, count in zip(tensors, before, strict=True):
            is_seen = torch.is_grad_enabled() and tensor.requires_grad
            if torch_private.writes(tensor) != count and not is_seen:
                self._unseen += [(ref, line) for ref, _ in self.made if _shares(ref(), tensor)]
        self.made += [(weakref.ref(y), line) for y in results]
        return result

    def use(self, *tensors: torch.Tensor) -> None:
        used = (line for ref, line in self._unseen if any(ref() is each for each in tensors))
        self.call.faults.extend((_UNSEEN, line) for line in used)


def watched(
    module: torch.nn.Module, forward: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor
) -> Call:
    watching, x = _Watching(), x.requires_grad_()
    enter = saved_tensors_hooks.__enter__

    def enter_hooks(hooks: saved_tensors_hooks) -> None:
        if not hooks.pack_hook.__module__.startswith("torch."):  # As a checkpoint's are.
            cause = f"a graph does not keep hooks on saved tensors. {IN_A_FUNCTION}"
            watching.call.faults.append((cause, plugins.running()))
        enter(hooks)

    # What autograd saves are copies, so only the user's code keeps a tensor itself alive.
    with (
        saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        mock.patch.object(saved_tensors_hooks, "__enter__", enter_hooks),
        watching,
    ):
        y = forward(x.clone())
    watching.use(y)
    for node in _behind(y):
        node.metadata["is_used"] = True
    node = y = None
    for part in module.modules():
        vars(part).update(_only_watched(part))
    if _kept(watching, x):
        gc.collect()  # It is slow, and needed only if something seems to be kept.
        watching.call.faults.extend((_KEPT, line) for line in _kept(watching, x)[-1:])
    return watching.call


def _only_watched(part: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Without their gradients, the steps towards the output that it keeps for a look."""
    return {
        name: value.detach()
        for name, value in vars(part).items()
        if torch.is_tensor(value) and value.grad_fn and value.grad_fn.metadata.get("is_used")
        if not plugins.is_read_by_a_method(part, name, besides="forward")
    }


def _kept(watching: _Watching, x: torch.Tensor) -> list[Line | None]:
    """A function of the weights that the output uses may be kept, as `weight_norm` keeps one."""
    return [
        line
        for ref, line in watching.made
        if (tensor := ref()) is not None and tensor.grad_fn
        if not tensor.grad_fn.metadata.get("is_used")
        or any(getattr(node, "variable", None) is x for node in _behind(tensor))
    ]


def _behind(tensor: torch.Tensor) -> Iterator[Any]:
    """The nodes of autograd's graph that it was computed through."""
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def _shares(tensor: torch.Tensor | None, written: torch.Tensor) -> bool:
    if tensor is None or not tensor.requires_grad:
        return False
    return tensor.untyped_storage().data_ptr() == written.untyped_storage().data_ptr()
