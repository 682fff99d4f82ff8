"""Intervals over seeds, and the verdicts that they allow. docs/studies.md gives the method."""

import bisect
import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from ffn_lab.records.results import Gap

ALPHA = 0.05
POWER = 0.8
MAX_SEEDS = 1000


def interval(
    values: Sequence[float], contrasts: int = 1, *, are_folds: bool = False
) -> tuple[float, float] | None:
    """Student's 95% interval of the mean, with Bonferroni's correction. One value has none."""
    if len(values) < 2:
        return None
    deviation = float(np.std(values, ddof=1)) * _overlap(len(values), are_folds)
    return _around(float(np.mean(values)), deviation, len(values), contrasts)


def paired_difference(
    arm: Sequence[float | None],
    baseline: Sequence[float | None],
    *,
    margin: float,
    contrasts: int = 1,
    higher_is_better: bool = True,
    resolution: float = 0.0,
    are_folds: bool = False,
) -> Gap:
    """`arm` − `baseline`, seed by seed or fold by fold. A missing value withholds the verdict.

    `resolution` is the metric's smallest step, such as one example's worth of accuracy.
    """
    if None in arm or None in baseline:
        return Gap()
    differences = np.subtract(np.array(arm, float), np.array(baseline, float))
    mean, seeds = float(differences.mean()), len(differences)
    if seeds < 2:
        return Gap(mean=mean)
    deviation = float(differences.std(ddof=1))
    if deviation < 1e-6 * resolution:
        # Counts can tie by luck, which is no certainty. Their rounding alone has this deviation.
        deviation = resolution / math.sqrt(6)
    low, high = _around(mean, deviation * _overlap(seeds, are_folds), seeds, contrasts)
    if -margin <= low and high <= margin:
        return Gap(mean=mean, interval=(low, high), verdict="equivalent")
    if low > 0 or high < 0:
        return Gap(
            mean=mean,
            interval=(low, high),
            verdict="better" if (low > 0) == higher_is_better else "worse",
        )
    if are_folds:  # More folds of the same rows would not settle it.
        return Gap(mean=mean, interval=(low, high), verdict="no detectable difference")
    sought = max(abs(mean), margin)
    needed = seeds_needed(sought, deviation, contrasts, at_least=seeds + 1)
    return Gap(
        mean=mean,
        interval=(low, high),
        verdict="no detectable difference",
        sought=sought,
        seeds_needed=needed,
    )


def seeds_needed(effect: float, deviation: float, contrasts: int, at_least: int = 2) -> int | None:
    """The fewest seeds with which a paired t-test finds `effect` four times in five."""

    def is_enough(seeds: int) -> bool:
        shift = effect / deviation * math.sqrt(seeds)
        return not special.nctdtr(seeds - 1, shift, _critical(seeds, contrasts)) > 1 - POWER

    counts = range(at_least, MAX_SEEDS + 1)
    place = bisect.bisect_left(counts, True, key=is_enough)
    return counts[place] if place < len(counts) else None


def _overlap(count: int, are_folds: bool) -> float:
    """Folds share training rows, so the variance of their mean is s²·(1/k + 1/(k − 1)), and not
    s²/k (Nadeau and Bengio 2003). This is the factor on the deviation."""
    return math.sqrt(1 + count / (count - 1)) if are_folds else 1.0


@functools.cache
def _critical(seeds: int, contrasts: int) -> float:
    return float(-special.stdtrit(seeds - 1, ALPHA / 2 / max(1, contrasts)))


def _around(mean: float, deviation: float, seeds: int, contrasts: int) -> tuple[float, float]:
    half = _critical(seeds, contrasts) * deviation / math.sqrt(seeds)
    return mean - half, mean + half
