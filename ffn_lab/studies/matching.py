"""Sizes arms to one number of parameters, active ones or FLOPs, by their width or hidden width."""

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from ffn_lab.config import ModelConfig
from ffn_lab.config.model import MAX_EXPANSION
from ffn_lab.errors import InputError
from ffn_lab.store.study import UNITS
from ffn_lab.system.names import GATED

if TYPE_CHECKING:
    from ffn_lab.models.cost import Cost

Measure = Callable[[ModelConfig], "Cost"]  # It measures each model only once.
Models = Mapping[str, tuple[ModelConfig, Measure]]  # By the arms' names.
Matched = tuple[dict[str, ModelConfig], int]  # With the amount that they have.
TOLERANCE = 0.02
NOMINAL_TOLERANCE = 0.2  # Between a ladder's size as it was asked for, and as its arms have it.
_MAX_WIDTH = 2**17
_AMOUNTS_TRIED = 20
_OF_THE_BLOCK = {"block", "block_args", "share_blocks"}
_OF_THE_SHAPE = {"stem", "width", "depth", "expansion", "edits"}
_OF_A_LAYER = {"params": "params", "flops": "flops"} | dict.fromkeys(
    ("active", "blocks"), "active_params"
)


class _Sizer:
    """One arm's size as a function of its width. The classic MLP's is its first layer's."""

    def __init__(self, name: str, model: ModelConfig, measure: Measure, kind: str) -> None:
        self.name, self._model, self._measure, self._kind = name, model, measure, kind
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
            rounded = self._nearest(amount, multiple)
            if self.meets(rounded, amount):
                return rounded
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
        size: int | None = getattr(self._measure(self.at(width)), self._kind)
        if size is None:
            raise InputError(
                f"The FLOPs of the arm {self.name} are unknown. Match parameters, or give its "
                "block a multiply_adds(input_shape) method."
            )
        return size


class _HiddenSizer(_Sizer):
    """The same as a function of the block's hidden width. A list keeps its proportions."""

    def __init__(self, name: str, model: ModelConfig, measure: Measure, kind: str) -> None:
        super().__init__(name, model, measure, kind)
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
        """A whole search builds a dozen models, and most blocks grow in proportion to it."""
        hidden, step = self.width, self._model.size_multiple
        with contextlib.suppress(InputError):
            for _ in range(2):
                miss = self.size(hidden) - amount
                unit = self._measure(self.at(hidden)).own(self._kind) / hidden
                if abs(miss) <= step * unit / 2 and self.meets(hidden, amount):
                    return self._if_any_builds(hidden)
                hidden = step * round((hidden - miss / (unit or 1)) / step)
                if not 0 < hidden < self.most:
                    break
        return super().nearest(amount)

    def _if_any_builds(self, hidden: int) -> int:
        """A block that halves its units may have got an even number by luck."""
        if hidden != self.width and self._model.plugin_parts:
            base = self._model.at_width(self._model.base_width)
            _HiddenSizer(self.name, base, self._measure, self._kind).size(4 * base.width + 1)
        return hidden


class _RigidError(Exception):
    """A block that no hidden width brings to the size of its baseline."""

    def __init__(self, sizer: _HiddenSizer, hidden: int, amount: int) -> None:
        self.sizer, self.hidden, self.share = sizer, hidden, sizer.size(hidden) / amount


def match(
    arms: Models, kind: str, amount: int | str | None, baselines: Mapping[str, str] | None = None
) -> Matched:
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
    name: str, model: ModelConfig, arms: Models, kind: str, by_own: bool = False
) -> Matched:
    """The other arms take the size of this one."""
    moved = _moved(arms, arms[name][0].widths, model.width)
    others = {other: arm for other, arm in moved.items() if other != name}
    ordered = {name: (model, arms[name][1])} | others
    models, amount = _match(ordered, kind, "first", dict.fromkeys(others, name), by_own=by_own)
    return {name: models[name] for name in arms}, amount


def _match(
    arms: Models,
    kind: str,
    amount: int | str | None,
    baselines: Mapping[str, str] | None,
    may_lead: bool = False,
    by_own: bool = False,
) -> Matched:
    followers = {
        name: baseline
        for name, baseline in (baselines or {}).items()
        if name in arms and baseline in arms and _follows(arms[name][0], arms[baseline][0], by_own)
    }
    sizers = [_Sizer(name, *arm, kind) for name, arm in arms.items() if name not in followers]
    models, target = _by_width(sizers, kind, amount)
    for name, baseline in followers.items():
        model, measure = arms[name]
        sizer = _HiddenSizer(
            name, model.model_copy(update={"width": models[baseline].width}), measure, kind
        )
        measured = arms[baseline][1](models[baseline])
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


def match_near(arms: Models, kind: str, amount: int, baselines: Mapping[str, str]) -> Matched:
    """Like `match`, at a size near `amount` that all can meet. Narrow models grow in big steps.

    If a plug-in's block has a size of its own, the other arms' hidden widths are fitted to that.
    Where it cannot shrink to `amount`, they all stay above it.
    """
    model, measure = next(iter(arms.values()))
    moved = _moved(arms, model.widths, round_width(model, measure, kind, amount))
    try:
        try:
            models, met = _match(moved, kind, "first", baselines, may_lead=True)
        except _RigidError as rigid:
            name, model = rigid.sizer.name, rigid.sizer.at(rigid.sizer.width)
            if abs(rigid.share - 1) < NOMINAL_TOLERANCE / 2:  # It grows in coarse steps.
                model = rigid.sizer.at(rigid.hidden)
            elif rigid.share > 1:
                return _led_by(name, model, moved, kind)
            else:
                model = model.at_width(round_width(model, measure, kind, amount))
            models, met = _led_by(name, model, moved, kind)
    except InputError as error:
        cause = str(error).partition(" Try --budget")[0]
        raise InputError(f"The size {kind}:{amount} cannot be met. {cause}") from None
    check_near(met, kind, amount)
    return models, met


def check_near(met: int, kind: str, amount: int) -> None:
    if abs(met / amount - 1) > NOMINAL_TOLERANCE:
        raise InputError(
            f"The size {kind}:{amount} cannot be met: the nearest that all arms can have is "
            f"{met:,} {UNITS[kind]}. Give other --sizes."
        )


def match_blocks(arms: Models, kind: str, may_lead: bool) -> Matched:
    """At the width that they have, to the first one's size, or to one that `may_lead` them."""
    first, *others = arms
    try:
        return _match(arms, kind, "first", dict.fromkeys(others, first), True, by_own=True)
    except _RigidError as rigid:
        if not may_lead:
            raise InputError(
                f"No value of `hidden` brings {rigid.sizer.name} within {TOLERANCE:.0%} of the "
                f"size of the others, at a width of {arms[first][0].width}. Challenge it "
                "alone, which fits the rivals to it."
            ) from None
        # If another part is so large that no hidden units would be left, the rivals grow instead.
        hidden = rigid.hidden if rigid.hidden > 1 else rigid.sizer.width
        return _led_by(rigid.sizer.name, rigid.sizer.at(hidden), arms, kind, by_own=True)


def round_width(model: ModelConfig, measure: Measure, kind: str, amount: int) -> int:
    """Near that size. Heads, and a block that splits its input, suit round widths."""
    sizer = _Sizer("", model, measure, kind)
    return _rounded(width := sizer.nearest(amount), sizer.size, amount) or width


def estimated_width(model: ModelConfig, measure: Measure, kind: str, amount: int) -> int:
    """The same without a search, if the blocks grow as the square of the width."""
    sizer, base = _Sizer("", model, measure, kind), model.base_width
    blocks = (row for row in measure(model.at_width(base)).layers if row.part == "blocks")
    square = sum(getattr(row, _OF_A_LAYER[kind]) or 0 for row in blocks) / base**2
    line = sizer.size(base) / base - square * base
    root = 2 * amount / (line + math.sqrt(line**2 + 4 * square * amount))
    width = _rounded(round(root), lambda width: square * width**2 + line * width, amount)
    if not (width and _is_near(sizer.size(width), amount)):
        width = round_width(model, measure, kind, amount)
    check_near(sizer.size(width), kind, amount)
    return width


def _rounded(width: int, size: Callable[[int], float], amount: int) -> int | None:
    widths = (step * max(1, round(width / step)) for step in (8, 4, 2))
    return next((each for each in widths if _is_near(size(each), amount)), None)


def _is_near(size: float, amount: int) -> bool:
    return abs(size / amount - 1) < NOMINAL_TOLERANCE / 2


def _moved(arms: Models, widths: tuple[int, ...], width: int) -> Models:
    """Arms of the same widths move together, so that they still differ only in their blocks."""
    return {
        name: (arm.at_width(width) if arm.widths == widths else arm, measure)
        for name, (arm, measure) in arms.items()
    }


def _follows(arm: ModelConfig, baseline: ModelConfig, in_any_part: bool) -> bool:
    """Whether it is matched by its hidden width: if they differ only in their blocks or parts."""
    differing = {key for key, value in arm if value != getattr(baseline, key)}
    differing -= {"name"} | arm.unused | baseline.unused
    has_hidden = not {arm.block, baseline.block} & {"none", "dense"}
    fits = differing.isdisjoint(_OF_THE_SHAPE) if in_any_part else differing <= _OF_THE_BLOCK
    return has_hidden and bool(differing) and fits


def _by_width(sizers: list[_Sizer], kind: str, amount: int | str | None) -> Matched:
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
