"""The search for an arm's learning rate and weight decay: one grid and one rule for all arms."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

MAX_WIDENINGS = 3  # For each of the two settings.
SEED_OFFSET = 1000  # The search has a seed that no reported trial has.

Point = tuple[float, float]  # Learning rate, weight decay.


@dataclass(frozen=True)
class Score:
    merit: tuple[float, ...] | None  # Higher is better. None for a trial that diverged or failed.
    learned: bool = False  # Clearly better than guessing.


@dataclass(frozen=True)
class Standing:
    points: list[Point]  # All that the search has asked for so far.
    missing: list[Point]
    best: Point | None = None  # Once nothing is missing.
    at_edge: bool = False


def most_trials(rates: Sequence[float], decays: Sequence[float]) -> int:
    sizes = [len(axis) + MAX_WIDENINGS * (len(axis) > 1) for axis in (rates, decays)]
    return 0 if sizes == [1, 1] else sizes[0] * sizes[1]


def search(
    rates: Sequence[float], decays: Sequence[float], score: Callable[[Point], Score | None]
) -> Standing:
    """Where the search stands, given the trials that `score` knows of. It keeps no state."""
    grid = [sorted(set(rates)), sorted(set(decays))]
    if not most_trials(*grid):
        return Standing([], [], (rates[0], decays[0]))
    limits = [len(axis) + MAX_WIDENINGS for axis in grid]
    while True:
        points: list[Point] = list(itertools.product(grid[0], grid[1]))
        scores = {point: found for point in points if (found := score(point))}
        if missing := [point for point in points if point not in scores]:
            return Standing(points, missing)
        best = max(points, key=lambda point: scores[point].merit or ())
        # The best of several failures says nothing. Too high a rate is their likeliest cause.
        aim = best if scores[best].learned else (grid[0][0], best[1])
        edges = [
            i for i, axis in enumerate(grid) if len(axis) > 1 and aim[i] in (axis[0], axis[-1])
        ]
        open_edges = [i for i in edges if len(grid[i]) < limits[i]]
        if not open_edges:
            return Standing(points, [], best, at_edge=bool(edges))
        for i in open_edges:
            axis = grid[i]
            ratio = (axis[-1] / axis[0]) ** (1 / (len(axis) - 1))
            beyond = axis[0] / ratio if aim[i] == axis[0] else axis[-1] * ratio
            grid[i] = sorted([*axis, _tidy(beyond, ratio)])


def _tidy(value: float, ratio: float) -> float:
    """A grid in steps of about three goes on as 0.01, 0.03, 0.1."""
    if 2.9 < ratio < 3.4:
        exponent, half = divmod(round(2 * math.log10(value)), 2)
        return float(f"{3 if half else 1}e{exponent}")
    return float(f"{value:.6g}")
