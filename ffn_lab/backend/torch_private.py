"""What the lab needs to know of a PyTorch module, and PyTorch's public names do not tell."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.fx.experimental import _config
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_SIZES = (2, 3, 8, 31, 256, 2**14 + 1)


def without_special_sizes() -> contextlib.AbstractContextManager[None]:
    """Export would assume that no unknown size is 0 or 1, even that of a slice."""
    return _config.patch(backed_size_oblivious=True)


def holds_for_any(axes: list[list[Any]]) -> bool:
    """Whether a graph serves all sizes of these axes, since export follows a branch on a size.

    An axis is given as its size in each of the inputs.
    """
    sizes = [size for axis in axes for size in axis]
    if not all(isinstance(size, torch.SymInt) and size.node.expr.is_Symbol for size in sizes):
        return False
    places = {size.node.expr: at for at, axis in enumerate(axes) for size in axis}
    known = sizes[0].node.shape_env
    guards = [known.replace(guard.expr) for guard in known.guards]
    # PyTorch's own code asks whether a size is at least 2 only to plan its memory.
    guards = [guard for guard in guards if not str(guard).endswith(" >= 2")]
    return len(set(places.values())) == len(axes) and all(
        guard.subs({symbol: values[at] for symbol, at in places.items()})
        for values in itertools.product(_SIZES, repeat=len(axes))
        for guard in guards
    )


def plain_values(module: torch.nn.Module) -> Iterator[tuple[str, object]]:
    """Its own attributes that it has not registered, and what their lists and dicts hold."""
    attributes = {k: v for k, v in vars(module).items() if k not in ("_parameters", "_buffers")}
    for path, value in _pytree.tree_flatten_with_path(attributes)[0]:
        yield ".".join(str(key).strip("[]'.") for key in path), value


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


class NotingDraws(TorchDispatchMode):
    """Keeps the values of each random operation that runs under it."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[np.ndarray] = []

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in function.tags and torch.is_tensor(result):
            self.draws.append(np.array(result.tolist()))
        return result
