"""What the lab needs to know of a PyTorch module, and PyTorch's public names do not tell."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.fx.experimental import _config
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_SIZES = (2, 3, 8, 31, 256, 2**14 + 1)


def without_special_sizes() -> contextlib.AbstractContextManager[None]:
    """Export would assume that no unknown size is 0 or 1, even that of a slice."""
    return _config.patch(backed_size_oblivious=True)


def holds_for_any(axes: list[list[Any]], limits: list[int | None]) -> bool:
    """Whether a graph serves all sizes of these axes, since export follows a branch on a size.

    An axis is given as its size in each of the inputs, and may have a largest size.
    """
    sizes = [size for axis in axes for size in axis]
    if not all(isinstance(size, torch.SymInt) and size.node.expr.is_Symbol for size in sizes):
        return False
    places = {size.node.expr: at for at, axis in enumerate(axes) for size in axis}
    known = sizes[0].node.shape_env
    guards = [known.replace(guard.expr) for guard in known.guards]
    # PyTorch's own code asks whether a size is at least 2 only to plan its memory.
    guards = [guard for guard in guards if not str(guard).endswith(" >= 2")]
    tried = [{min(size, limit or size) for size in _SIZES} for limit in limits]
    return len(set(places.values())) == len(axes) and all(
        guard.subs({symbol: values[at] for symbol, at in places.items()})
        for values in itertools.product(*tried)
        for guard in guards
    )


def plain_values(module: torch.nn.Module) -> Iterator[tuple[str, object]]:
    """Its own attributes that it has not registered."""
    return held({k: v for k, v in vars(module).items() if k not in ("_parameters", "_buffers")})


def held(names: dict[str, object]) -> Iterator[tuple[str, object]]:
    """The values, and what their lists and dicts hold."""
    for path, value in _pytree.tree_flatten_with_path(names)[0]:
        yield ".".join(str(key).strip("[]'.") for key in path), value


def with_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Lists, tuples and dicts with each of their tensors changed. A size stays a size."""
    return _pytree.tree_map_only(torch.Tensor, change, tree, lambda x: isinstance(x, torch.Size))


def written_out_attention(*args: Any, **options: Any) -> torch.Tensor:
    return torch._scaled_dot_product_attention_math(*args, **options)[0]


def backward_hooks(owner: torch.Tensor | torch.nn.Module) -> list[Callable[..., Any]]:
    """A module's include those of all modules."""
    kinds = [owner._backward_hooks]
    if isinstance(owner, torch.Tensor):
        kinds.append(owner._post_accumulate_grad_hooks)
    else:
        shared = torch.nn.modules.module
        kinds += [shared._global_backward_hooks, shared._global_backward_pre_hooks]
        kinds.append(owner._backward_pre_hooks)
    return [hook for hooks in kinds if hooks for hook in hooks.values()]


def writes(tensor: torch.Tensor) -> int:
    """How often it has been changed in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def applying_functions(apply: Callable[..., Any]) -> contextlib.AbstractContextManager[object]:
    """It gets PyTorch's own `apply`, the `autograd.Function` and its arguments.

    The base class is patched, since people bind `Function.apply` to a name as their file loads.
    """
    base = torch.autograd.function._SingleLevelFunction

    def patched(cls: type, *args: Any, **kwargs: Any) -> Any:
        return apply(super(base, cls).apply, cls, *args, **kwargs)

    return mock.patch.object(base, "apply", classmethod(patched))


class Repeatable(TorchDispatchMode):
    """Keeps the values of each random operation, and puts the first of equal values first.

    PyTorch leaves the order of ties open, and TensorFlow has that one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[np.ndarray] = []

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _IN_ORDER.get(function, function)(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in function.tags and torch.is_tensor(result):
            self.draws.append(np.array(result.tolist()))
        return result


def _top_k(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> Any:
    return tuple(
        y.narrow(dim, 0, k).clone() for y in x.sort(stable=True, dim=dim, descending=largest)
    )


def _kth_value(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    found = (y.select(dim, k - 1).clone() for y in _top_k(x, k, dim, False))
    return tuple(y.unsqueeze(dim) if keepdim else y for y in found)


_IN_ORDER: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.topk.default: _top_k,
    torch.ops.aten.kthvalue.default: _kth_value,
    torch.ops.aten.sort.default: lambda x, dim=-1, descending=False: _top_k(
        x, x.shape[dim], dim, descending
    ),
}
