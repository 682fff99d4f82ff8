"""Sizes arms to one number of parameters, active ones or FLOPs, by their width or hidden width."""

import bisect
import contextlib
import functools
import math
from collections.abc import Iterable, Mapping

from ffn_lab.config import ModelConfig
from ffn_lab.config.model import MAX_EXPANSION
from ffn_lab.errors import InputError
from ffn_lab.models import cost
from ffn_lab.store.spec import DataSpec
from ffn_lab.store.study import UNITS
from ffn_lab.system.names import GATED

TOLERANCE = 0.02
NOMINAL_TOLERANCE = 0.2  # Between a ladder's size as it was asked for, and as its arms have it.
_NEGLIGIBLE = 0.001
_MAX_WIDTH = 2**17
_AMOUNTS_TRIED = 20


class _Sizer:
    """One arm's size as a function of its width. The classic MLP's is its first layer's."""

    def __init__(self, name: str, model: ModelConfig, spec: DataSpec, kind: str) -> None:
        self.name, self._model, self._spec, self._kind = name, model, spec, kind
        self.shared = 0  # The part of a size that the tolerance leaves out.
        self.width = model.widths[0]
        self.most = _MAX_WIDTH
        self._step = 1  # Between the widths that are known to build.
        self.size = functools.cache(self._size)

    def at(self, width: int) -> ModelConfig:
        return self._model.at_width(width)

    def nearest(self, amount: int) -> int:
        """A width that suits the tensor cores, if one is near enough."""
        width = self._nearest_that_builds(amount)
        if width % (multiple := self.at(width).size_multiple):
            round_width = self._nearest(amount, multiple)
            if self.meets(round_width, amount):
                return round_width
        return width

    def meets(self, width: int, amount: int) -> bool:
        return abs(self.size(width) - amount) <= TOLERANCE * (amount - self.shared)

    def _nearest_that_builds(self, amount: int) -> int:
        """A user's block may split or group its units, and so build only at round numbers."""
        while self._model.plugin_parts and self._step < 8:
            with contextlib.suppress(InputError):
                return self._nearest(amount, self._step)
            self._step *= 2
        return self._nearest(amount, self._step)

    def _nearest(self, amount: int, step: int) -> int:
        if self.size(self.width) == amount:
            return self.width
        high = self.width
        while self.size(high) < amount and high < self.most:
            high *= 2
        above = step * (1 + bisect.bisect_left(range(step, high, step), amount, key=self.size))
        return self._best((self.width, max(step, above - step), above), amount)

    def _best(self, widths: Iterable[int], amount: int) -> int:
        return min(widths, key=lambda width: abs(self.size(width) - amount))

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


class _HiddenSizer(_Sizer):
    """The same as a function of the block's hidden width. A list keeps its proportions."""

    def __init__(self, name: str, model: ModelConfig, spec: DataSpec, kind: str) -> None:
        super().__init__(name, model, spec, kind)
        self._hidden_at_1 = model.width * (2 / 3 if model.blocks[0] in GATED else 1)
        self.width = max(1, round(model.expansions[0] * self._hidden_at_1))
        self._ratios = [expansion / model.expansions[0] for expansion in model.expansions]
        self.most = int(MAX_EXPANSION * self._hidden_at_1 / 2 / max(self._ratios))

    def at(self, width: int) -> ModelConfig:
        first = self._model.expansions[0] if width == self.width else width / self._hidden_at_1
        each = tuple(float(f"{first * ratio:.7g}") for ratio in self._ratios)
        changes: dict[str, object] = {"expansion": each if each[1:] else each[0]}
        if self._model.size_multiple % self._step:  # µP and the checks build it at other widths.
            changes["multiple_of"] = math.lcm(self._model.size_multiple, self._step)
        return self._model.model_copy(update=changes)

    def nearest(self, amount: int) -> int:
        """A whole search builds a dozen models, and most blocks' sizes lie on a line."""
        size, step = self.size(self.width), self._model.size_multiple
        if abs(size - amount) <= _NEGLIGIBLE * (amount - self.shared):
            return self.width
        with contextlib.suppress(InputError):
            if (slope := self.size(2 * self.width) - size) > 0:
                below = step * int(self.width * (1 + (amount - size) / slope) // step)
                if 0 < below < self.most and self.size(below) <= amount <= self.size(below + step):
                    return self._best((self.width, below, below + step), amount)
        return super().nearest(amount)


class _RigidError(Exception):
    """A block that no hidden width brings to the size of its baseline."""

    def __init__(self, sizer: _HiddenSizer, hidden: int, amount: int) -> None:
        self.sizer, self.hidden, self.share = sizer, hidden, sizer.size(hidden) / amount


def match(
    arms: Mapping[str, tuple[ModelConfig, DataSpec]],
    kind: str,
    amount: int | str | None,
    baselines: Mapping[str, str] | None = None,
) -> tuple[dict[str, ModelConfig], int]:
    """The resized arms, and the amount.

    An arm that differs from its baseline only in its block takes the baseline's width, and is
    matched by its hidden width. The others are matched by their widths. With no number, the amount
    is the size of the "first" of those or else of the smallest, or the nearest size above it that
    all can meet, and the others then grow to a plug-in's block that cannot shrink to them.
    """
    try:
        return _match(arms, kind, amount, baselines, may_lead=amount is None)
    except _RigidError as rigid:
        if rigid.share < 1:
            return _match(arms, kind, amount, baselines)
        return _led_by(rigid.sizer.name, rigid.sizer.at(rigid.sizer.width), arms, kind)


def _led_by(
    name: str,
    model: ModelConfig,
    arms: Mapping[str, tuple[ModelConfig, DataSpec]],
    kind: str,
    by_own: bool = False,
) -> tuple[dict[str, ModelConfig], int]:
    """The other arms take the size of this one."""
    moved = _moved(arms, arms[name][0].widths, model.width)
    others = {other: arm for other, arm in moved.items() if other != name}
    ordered = {name: (model, arms[name][1])} | others
    models, amount = _match(ordered, kind, "first", dict.fromkeys(others, name), by_own=by_own)
    return {name: models[name] for name in arms}, amount


def _match(
    arms: Mapping[str, tuple[ModelConfig, DataSpec]],
    kind: str,
    amount: int | str | None,
    baselines: Mapping[str, str] | None,
    may_lead: bool = False,
    by_own: bool = False,
) -> tuple[dict[str, ModelConfig], int]:
    followers = {
        name: baseline
        for name, baseline in (baselines or {}).items()
        if name in arms and baseline in arms and _differ_in_block(arms[name][0], arms[baseline][0])
    }
    sizers = [_Sizer(name, *arm, kind) for name, arm in arms.items() if name not in followers]
    models, target = _by_width(sizers, kind, amount)
    measure = functools.cache(lambda name: cost.measure(models[name], arms[name][1]))
    for name, baseline in followers.items():
        model, spec = arms[name]
        sizer = _HiddenSizer(
            name, model.model_copy(update={"width": models[baseline].width}), spec, kind
        )
        measured = measure(baseline)
        size = getattr(measured, kind)
        sizer.shared = size - measured.own(kind) if by_own else 0
        hidden = sizer.nearest(size)
        if by_own and may_lead and not sizer.meets(hidden, size):
            raise _RigidError(sizer, hidden, target)
        if abs(sizer.size(hidden) / target - 1) > TOLERANCE:  # Its size may not follow `hidden`.
            if may_lead and ("block", model.blocks[0]) in model.plugin_parts:
                raise _RigidError(sizer, hidden, target)
            rest = {follower: other for follower, other in followers.items() if follower != name}
            return _match(arms, kind, amount, rest, may_lead, by_own)
        models[name] = sizer.at(hidden)
    return {name: models[name] for name in arms}, target


def match_near(
    arms: Mapping[str, tuple[ModelConfig, DataSpec]],
    kind: str,
    amount: int,
    baselines: Mapping[str, str],
    by_own: bool = False,
) -> tuple[dict[str, ModelConfig], int]:
    """Like `match`, at a size near `amount` that all can meet. Narrow models grow in big steps.

    If a plug-in's block has a size of its own, the other arms' hidden widths are fitted to that.
    Where it cannot shrink to `amount`, they all stay above it. With `by_own`, the tolerance is a
    share of the blocks' own size.
    """
    name, (model, spec) = next(iter(arms.items()))
    width = _round_width(_Sizer(name, model, spec, kind), amount)
    moved = _moved(arms, model.widths, width)
    refusal = f"The size {kind}:{amount} cannot be met"
    try:
        try:
            models, met = _match(moved, kind, "first", baselines, may_lead=True, by_own=by_own)
        except _RigidError as rigid:
            name, model = rigid.sizer.name, rigid.sizer.at(rigid.sizer.width)
            if abs(rigid.share - 1) < NOMINAL_TOLERANCE / 2:  # It grows in coarse steps.
                model = rigid.sizer.at(rigid.hidden)
            elif rigid.share > 1:
                return _led_by(name, model, moved, kind, by_own)
            else:
                model = model.at_width(_round_width(_Sizer(name, model, spec, kind), amount))
            models, met = _led_by(name, model, moved, kind, by_own)
    except InputError as error:
        raise InputError(f"{refusal}. {str(error).partition(' Try --budget')[0]}") from None
    if abs(met / amount - 1) > NOMINAL_TOLERANCE:
        raise InputError(
            f"{refusal}: the nearest that all arms can have is {met:,} {UNITS[kind]}. "
            "Give other --sizes."
        )
    return models, met


def match_blocks(
    arms: Mapping[str, tuple[ModelConfig, DataSpec]], kind: str, may_lead: bool
) -> tuple[dict[str, ModelConfig], int]:
    """At the width that they have, to the first one's block, or to one that `may_lead` them."""
    first, *others = arms
    try:
        return _match(arms, kind, "first", dict.fromkeys(others, first), True, by_own=True)
    except _RigidError as rigid:
        if not may_lead:
            raise InputError(
                f"No value of `hidden` brings {rigid.sizer.name} within {TOLERANCE:.0%} of the "
                f"size of the other blocks, at a width of {arms[first][0].width}. Challenge it "
                "alone, which fits the rivals to it."
            ) from None
        return _led_by(rigid.sizer.name, rigid.sizer.at(rigid.hidden), arms, kind, by_own=True)


def at_size(model: ModelConfig, spec: DataSpec, kind: str, amount: int) -> ModelConfig:
    """At a round width near that size."""
    return model.at_width(_round_width(_Sizer("", model, spec, kind), amount))


def _moved(
    arms: Mapping[str, tuple[ModelConfig, DataSpec]], widths: tuple[int, ...], width: int
) -> dict[str, tuple[ModelConfig, DataSpec]]:
    """Arms of the same widths move together, so that they still differ only in their blocks."""
    return {
        name: (arm.at_width(width) if arm.widths == widths else arm, data)
        for name, (arm, data) in arms.items()
    }


def _round_width(sizer: _Sizer, amount: int) -> int:
    """Heads, and a block that splits its input, suit round widths."""
    width = sizer.nearest(amount)
    round_widths = (step * max(1, round(width / step)) for step in (8, 4, 2))
    near = (w for w in round_widths if abs(sizer.size(w) / amount - 1) < NOMINAL_TOLERANCE / 2)
    return next(near, width)


def _differ_in_block(arm: ModelConfig, baseline: ModelConfig) -> bool:
    differing = {key for key, value in arm if value != getattr(baseline, key)}
    differing -= {"name"} | arm.unused | baseline.unused
    has_hidden = not {arm.block, baseline.block} & {"none", "dense"}
    return has_hidden and bool(differing) and differing <= {"block", "block_args", "share_blocks"}


def _by_width(
    sizers: list[_Sizer], kind: str, amount: int | str | None
) -> tuple[dict[str, ModelConfig], int]:
    sizes = [sizer.size(sizer.width) for sizer in sizers]
    target = amount if isinstance(amount, int) else sizes[0] if amount else min(sizes)
    for attempt in range(1, _AMOUNTS_TRIED + 1):
        worst = max(sizers, key=lambda sizer: sizer.miss(target))
        if worst.miss(target) <= TOLERANCE:
            return {sizer.name: sizer.at(sizer.nearest(target)) for sizer in sizers}, target
        width = worst.nearest(target)
        if isinstance(amount, int) or attempt == _AMOUNTS_TRIED:
            break
        target = worst.size(width + 1 if worst.size(width) < target else width)
    raise InputError(
        f"No width brings the arm {worst.name} within {TOLERANCE:.0%} of {target:,} "
        f"{UNITS[kind]}: the nearest, {width}, gives {worst.size(width):,}. "
        f"Try --budget={kind}:{worst.size(width)}, a larger budget, or --budget=none."
    )
