"""The tensors that a module holds, and the methods that the lab calls."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from ffn_lab.backend import torch_private
from ffn_lab.backend.tensors import Shape
from ffn_lab.system import plugins

METHODS = ("forward", "write", "read")


def method_of(module: torch.nn.Module, name: str) -> Any:
    """`forward` runs with the module's hooks."""
    return module if name == "forward" else getattr(module, name)


def start_of(cls: type) -> plugins.Line | None:
    """Where a plug-in's class begins to compute."""
    methods = (getattr(cls, name) for name in METHODS if hasattr(cls, name))
    return next(filter(None, map(plugins.start_of, methods)), None)


def zeros(shape: Shape, dtype: str) -> torch.Tensor:
    """In the type that a module computes in. Its code may ask whether it has a gradient."""
    if "float" in dtype:
        return torch.zeros(shape, requires_grad=True)
    return torch.zeros(shape, dtype=torch.bool if dtype == "bool" else torch.int64)


def of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and plain attributes. Any of them may have been drawn from the seed."""
    found = dict(module.named_parameters(remove_duplicate=False))
    found |= module.named_buffers(remove_duplicate=False)
    return found | {
        name: t for name, t in attributes(module) if isinstance(t, torch.Tensor) and t.is_leaf
    }


def attributes(module: torch.nn.Module) -> Iterator[tuple[str, object]]:
    """All that it and its parts hold without registering it."""
    for prefix, part in module.named_modules():
        for name, value in torch_private.plain_values(part):
            yield f"{prefix}.{name}".lstrip("."), value


def copied(module: torch.nn.Module) -> torch.nn.Module:
    """`deepcopy` alone refuses a computed tensor, such as the one that `weight_norm` keeps."""
    computed = (t for _, t in attributes(module) if isinstance(t, torch.Tensor) and not t.is_leaf)
    return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in computed})


def moved(module: torch.nn.Module, seed: int, share: float = 0.5) -> torch.nn.Module:
    """A copy with other weights, since one that starts at zero would hide what lies behind it."""
    module, generator = copied(module), torch.Generator().manual_seed(seed)
    for tensor in filter(is_trained, module.parameters()):
        size = tensor.detach().square().mean().sqrt().item() or 0.1
        tensor.data += size * share * torch.randn(tensor.shape, generator=generator)
    return module


@contextlib.contextmanager
def noting_defaults() -> Iterator[list[torch.Tensor]]:
    """A list that gets the values that PyTorch draws for each linear map made in the block."""
    drawn: list[torch.Tensor] = []

    def noting(reset: Callable[[Any], None]) -> Callable[[Any], None]:
        def reset_and_note(module: torch.nn.Module) -> None:
            reset(module)
            drawn.extend(t.detach().float().cpu().clone() for t in module.parameters(recurse=False))

        return reset_and_note

    with contextlib.ExitStack() as stack:
        for cls in (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d):
            patch = mock.patch.object(cls, "reset_parameters", noting(cls.reset_parameters))
            stack.enter_context(patch)
        yield drawn


def left_as_drawn(module: torch.nn.Module, drawn: list[torch.Tensor]) -> set[int]:
    """The ids of such parameters. Copies of one are left out, since they are meant to be equal."""
    held = {id(t): t for t in of(module).values() if not torch.nn.parameter.is_lazy(t)}
    equals = ([key for key, tensor in held.items() if torch.equal(tensor, own)] for own in drawn)
    return {keys[0] for keys in equals if len(keys) == 1 and is_trained(held[keys[0]])}


def is_trained(tensor: object) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and bool(tensor.requires_grad)


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
