"""What a ladder shows over its sizes: the multipliers, the trend, and the effect of length.

Like `StudyState`, it is a pure function of the scores. docs/challenge.md has the method.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import optimize, special

from ffn_lab.store.results import (
    Difference,
    Longer,
    Order,
    Quantity,
    Rival,
    SizedGap,
    Trend,
    Withheld,
)
from ffn_lab.store.run import SplitName
from ffn_lab.studies.decide import rounds, stats
from ffn_lab.studies.decide.arms import ArmTrials
from ffn_lab.studies.decide.state import StudyState

# The lowest of several noisy means is a little too low, and more so where the curve is flat. That
# adds up over the sizes, and an interval at 95% would cover too rarely in the worst case.
_MULTIPLIER_ALPHA = 0.02
_FARTHEST = math.log(1e6)  # No end of an interval is sought beyond this multiplier.
_TRIMMED = 0.2  # Of the rounds of timing, at each end, since other load may stall a few.

Timings = Mapping[str, Sequence[float]]  # For each arm, its step's seconds in each round.


def rivals(
    state: StudyState, split: SplitName, differences: Sequence[Difference], timings: Timings
) -> list[Rival]:
    """One for each comparison. `differences` has one for each of the plan's contrasts."""
    gaps: dict[tuple[str, str, str], list[SizedGap]] = {}
    longer: dict[tuple[str, str], Longer] = {}
    for (i, j), difference in zip(state.plan.contrasts, differences, strict=True):
        arm, baseline = state.plan.arms[i], state.plan.arms[j]
        if not (rung := arm.rung):
            continue
        gap = SizedGap(size=rung.size, params=arm.params, **dict(difference))
        if rung.times_longer == 1:
            gaps.setdefault((arm.line, baseline.line, rung.series), []).append(gap)
        else:
            order = _order(gaps[arm.line, baseline.line, ""][0], gap)
            longer[arm.line, baseline.line] = Longer(
                **dict(gap), times=rung.times_longer, order=order
            )
    found = []
    # As with the verdicts, all of the trends share one chance of being false.
    alpha = (1 - rounds.KEPT_BACK) * rounds.ALPHA / max(1, len(gaps))
    for (challenger, name, series), sizes in gaps.items():
        rival = Rival(name=name, challenger=challenger, series=series, sizes=sizes)
        pair = _Pair(state.lines[challenger, series], state.lines[name, series], split)
        lack = "one size" if len(sizes) == 1 else pair.lack
        in_compute, in_time = (
            lack or pair.compute_multiplier(),
            lack or pair.time_multiplier(timings),
        )
        changes: dict[str, object] = {
            "withheld" if isinstance(in_compute, str) else "compute_multiplier": in_compute,
            "time_withheld" if isinstance(in_time, str) else "time_multiplier": in_time,
            "longer": longer.get((challenger, name)),
        }
        if not lack:
            change = pair.gap_change(alpha)
            changes |= {"gap_change": change, "trend": _trend(sizes, change, state.plan.margin)}
        found.append(Rival.model_validate(dict(rival) | changes))
    return found


class _Pair:
    """Two arms over the same sizes. Arrays have a row for each arm and a column for each size."""

    def __init__(self, ours: list[ArmTrials], theirs: list[ArmTrials], split: SplitName) -> None:
        self._arms, self._plan = [*ours, *theirs], ours[0].plan
        # A seed may bring like luck to every size, so only the seeds that all of them have count.
        seeds = min(arm.seeds for arm in self._arms)
        found = [arm.readings(seeds, split) or () for arm in self._arms] if seeds else [()]
        self.lack: Withheld | None = "no scores" if min(map(len, found)) < 2 else None
        # Leaving those seeds out would flatter the arm.
        if any(None in readings for readings in found):
            self.lack = "diverged"
        self._readings = [tuple(filter(None, readings)) for readings in found]

    def gap_change(self, alpha: float) -> Quantity:
        spread = self._spread(np.outer([1, -1], self._last_minus_first))
        return Quantity(value=spread.mean, interval=spread.interval(alpha), level=1 - alpha)

    def compute_multiplier(self) -> Quantity | Withheld:
        if not all(flops := [arm.arm.training_flops for arm in self._arms]):
            return "no FLOPs"
        return self._multiplier(np.log(np.array(flops, float)).reshape(2, -1, 1))

    def time_multiplier(self, timings: Timings) -> Quantity | Withheld:
        arms = [arm.arm for arm in self._arms]
        if not all(arm.name in timings for arm in arms):
            return "not timed"
        seconds = [np.multiply(timings[arm.name], arm.config.train.steps or 1) for arm in arms]
        return self._multiplier(np.log(seconds).reshape(2, len(arms) // 2, -1))

    def _multiplier(self, costs: np.ndarray) -> Quantity | Withheld:
        """The mean horizontal distance between two curves is the area between them / their drop.

        `costs` are logarithms. Its last axis has one for each time that they were measured.
        """
        sign = self._plan.metric.sign
        means = np.reshape(
            [np.mean([r.value for r in readings]) for readings in self._readings], (2, -1)
        )
        steps = np.diff(np.median(costs, 2).mean(0))
        span, drop = steps.sum(), sign * np.outer([0.5, 0.5], self._last_minus_first)
        is_rising = (sign * np.diff(means) > 0).all() and (steps > 0).all()
        if not is_rising or self._spread(drop).interval(rounds.ALPHA)[0] <= 0:
            return "no gain"
        widths = (np.append(steps, 0) + np.append(0, steps)) / 2  # The trapezoid rule.
        area = sign * np.outer([1, -1], widths)

        def end(distance: float, side: int) -> float:
            """Fieller's method: area − distance × drop is 0 at the true distance."""
            return self._spread(area - distance * drop).interval(_MULTIPLIER_ALPHA)[side]

        distance = self._spread(area).mean / self._spread(drop).mean
        if abs(distance) > span / 2:  # The two curves then share too little of their scores' range.
            return "too far"
        if end(-_FARTHEST, 0) <= 0 or end(_FARTHEST, 1) >= 0:
            return "no gain"
        ends = (optimize.brentq(end, -_FARTHEST, _FARTHEST, (side,)) for side in (0, 1))
        offset, error = _trimmed_mean(widths @ (costs[1] - costs[0]) / span)
        below, above = (math.hypot(at - distance, error) for at in ends)
        value, low, high = (math.exp(distance + offset + shift) for shift in (0, -below, above))
        return Quantity(value=value, interval=(low, high), level=1 - _MULTIPLIER_ALPHA)

    @property
    def _last_minus_first(self) -> list[int]:
        return [-1, *[0] * (len(self._arms) // 2 - 2), 1]

    def _spread(self, weights: np.ndarray) -> stats.Spread:
        return stats.combined(weights.ravel(), self._readings, bool(self._plan.folds))


def _trimmed_mean(values: np.ndarray) -> tuple[float, float]:
    """With half of its interval (Tukey and McLaughlin 1963). One value is exact."""
    cut, ordered = int(_TRIMMED * len(values)), np.sort(values)
    kept = ordered[cut : len(values) - cut]
    if len(kept) == 1:
        return float(kept[0]), 0.0
    squares = len(values) * np.clip(values, kept[0], kept[-1]).var()
    error = math.sqrt(squares / len(kept) / (len(kept) - 1))
    return float(kept.mean()), float(-special.stdtrit(len(kept) - 1, _MULTIPLIER_ALPHA / 2) * error)


def _order(short: SizedGap, long: SizedGap) -> Order:
    if not (short.is_decided and long.is_decided):
        return "unknown"
    if short.verdict == long.verdict:
        return "holds"
    return "reverses" if short.has_winner and long.has_winner else "changes"


def _trend(sizes: list[SizedGap], change: Quantity, margin: float) -> Trend:
    """Of the first lead that is known, whichever arm has it."""
    low, high = change.interval
    if {sizes[0].verdict, sizes[-1].verdict} == {"better", "worse"}:
        return "reverses"
    if -margin <= low and high <= margin:
        return "holds"
    if low <= 0 <= high:
        return "unknown"
    widest = max(sizes[0], sizes[-1], key=lambda gap: abs(gap.mean or 0))
    lead = next((gap for gap in sizes if gap.has_winner), widest).mean or 0
    return "grows" if lead * change.value > 0 else "shrinks"
