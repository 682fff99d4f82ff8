"""Sizes arms to one number of parameters or FLOPs, by width at a fixed depth."""

import bisect
import functools
from collections.abc import Mapping

from ffn_lab.config import ModelConfig
from ffn_lab.errors import InputError
from ffn_lab.models import cost
from ffn_lab.records.spec import DataSpec

TOLERANCE = 0.02
_MAX_WIDTH = 2**17
_AMOUNTS_TRIED = 20
_UNITS = {"params": "parameters", "flops": "FLOPs"}


class _Sizer:
    """One arm's size as a function of its width. The classic MLP's is its first layer's."""

    def __init__(self, name: str, model: ModelConfig, spec: DataSpec, kind: str) -> None:
        self.name, self._model, self._spec, self._kind = name, model, spec, kind
        self.width = model.hidden[0] if model.block == "dense" else model.width
        self.size = functools.cache(self._size)

    def at(self, width: int) -> ModelConfig:
        if self._model.block != "dense":
            return self._model.model_copy(update={"width": width})
        hidden = tuple(max(1, round(units * width / self.width)) for units in self._model.hidden)
        return self._model.model_copy(update={"hidden": hidden})

    def nearest(self, amount: int) -> int:
        high = self.width
        while self.size(high) < amount and high < _MAX_WIDTH:
            high *= 2
        above = bisect.bisect_left(range(high), amount, lo=1, key=self.size)
        return min({max(1, above - 1), above}, key=lambda width: abs(self.size(width) - amount))

    def miss(self, amount: int) -> float:
        return abs(self.size(self.nearest(amount)) / amount - 1)

    def _size(self, width: int) -> int:
        size: int | None = getattr(cost.measure(self.at(width), self._spec), self._kind)
        if size is None:
            raise InputError(
                f"The FLOPs of the arm {self.name} are unknown. Match parameters, or give its "
                "block a multiply_adds(input_shape) method."
            )
        return size


def match(
    arms: Mapping[str, tuple[ModelConfig, DataSpec]], kind: str, amount: int | str | None
) -> tuple[dict[str, ModelConfig], int]:
    """The resized arms, and the amount.

    With no number it is the size of the "first" arm or else of the smallest, or the nearest size
    above it that all arms can meet.
    """
    sizers = [_Sizer(name, *arm, kind) for name, arm in arms.items()]
    sizes = [sizer.size(sizer.width) for sizer in sizers]
    target = amount if isinstance(amount, int) else sizes[0] if amount else min(sizes)
    for attempt in range(1, _AMOUNTS_TRIED + 1):
        worst = max(sizers, key=lambda sizer: sizer.miss(target))
        if worst.miss(target) <= TOLERANCE:
            return {sizer.name: sizer.at(sizer.nearest(target)) for sizer in sizers}, target
        width = worst.nearest(target)
        if isinstance(amount, int) or attempt == _AMOUNTS_TRIED:
            break
        target = worst.size(width + (worst.size(width) < target))
    raise InputError(
        f"No width brings the arm {worst.name} within {TOLERANCE:.0%} of {target:,} "
        f"{_UNITS[kind]}: the nearest, {width}, gives {worst.size(width):,}. "
        f"Try --budget={kind}:{worst.size(width)}, a larger budget, or --budget=none."
    )
