"""What layers and whoever runs them tell each other, beside inputs and outputs."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")


class Routing(NamedTuple):
    """What one call of a mixture of experts decided."""

    layer: Any
    counts: Any  # (experts,): how often each was chosen, padding aside.
    chosen: Any  # (rows, top_k)
    chances: Any  # (rows, experts): the router's scores, scaled to add up to 1.


@dataclass
class Notes:
    """Of one pass through a model, or through a part of it."""

    # From the trainer: 0 for each example that only pads the batch, and each routing's counts over
    # the whole step, if the batch is only a part of it.
    is_example: Any = None
    step_counts: list[Any] = field(default_factory=list)
    # Also from the trainer: (queries, keys, values, causal) → attention's output, or None.
    fused_attention: Callable[..., Any] | None = None
    loss_scale: Any = 1.0  # Also from the trainer, in float16.
    routings: list[Routing] = field(default_factory=list)
    values: list[tuple[str, Any]] = field(default_factory=list)  # From `log_value`.
    losses: list[Any] = field(default_factory=list)  # From `add_loss`, in a PyTorch module.


_CURRENT: contextvars.ContextVar[Notes | None] = contextvars.ContextVar("notes", default=None)
current = _CURRENT.get


def taking(notes: Notes) -> contextlib.AbstractContextManager[Notes]:
    return setting(_CURRENT, notes)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[_T | None], value: _T) -> Iterator[_T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def fused_attention() -> Callable[..., Any] | None:
    notes = current()
    return notes.fused_attention if notes else None


def log_value(name: str, value: Any) -> None:
    """Call this in a plug-in's `call` to see a number in TensorBoard and in the report.

    The probes record the mean of `value` for each block. In a training step it costs nothing.
    """
    if notes := current():
        notes.values.append((str(name), value))
