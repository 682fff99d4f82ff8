"""What layers tell whoever runs them, beside their outputs."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Notes:
    """Of one pass through a model, or through a part of it."""

    values: list[tuple[str, Any]] = field(default_factory=list)  # From `log_value`.


_CURRENT: contextvars.ContextVar[Notes | None] = contextvars.ContextVar("notes", default=None)
current = _CURRENT.get


@contextlib.contextmanager
def taking(notes: Notes) -> Iterator[Notes]:
    token = _CURRENT.set(notes)
    try:
        yield notes
    finally:
        _CURRENT.reset(token)


def log_value(name: str, value: Any) -> None:
    """Call this in a plug-in's `call` to see a number in TensorBoard and in the report.

    The probes record the mean of `value` for each block. In a training step it costs nothing.
    """
    if notes := current():
        notes.values.append((str(name), value))
