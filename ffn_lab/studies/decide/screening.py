"""Successive halving among several challengers (Jamieson and Talwalkar 2016).

The best of many looks better than it is. So the screening has seeds of its own and reads only the
validation split, and the verdicts on those that it keeps come from other seeds and the test split.
"""

import math

from ffn_lab.store.study import Halving, Plan, Trial
from ffn_lab.studies.decide import rounds
from ffn_lab.studies.decide.observed import Observations
from ffn_lab.studies.decide.sweep import Sweep

FINALISTS = 2


def schedule(challengers: int) -> list[Halving]:
    """Each round has twice the seeds of the one before, and the last has at least four."""
    if challengers < 2:
        return []
    kept = [math.ceil(challengers / 2)]
    while kept[-1] > FINALISTS:
        kept.append(math.ceil(kept[-1] / 2))
    first = max(1, rounds.FIRST_ROUND // 2 ** (len(kept) - 1))
    return [Halving(seeds=first * 2**number, kept=count) for number, count in enumerate(kept)]


class Screening:
    """At the smallest size. Like `StudyState`, it is a pure function of the scores."""

    def __init__(self, plan: Plan, observed: Observations) -> None:
        self._plan = plan
        self._sweeps = {
            name: Sweep(plan, plan.smallest(name), observed, None, job="screen")
            for name in (plan.challengers if plan.screening else ())
        }
        # Each challenger's score after each of its rounds. None if it diverged.
        self.scores: dict[str, list[float | None]] = {name: [] for name in self._sweeps}
        self.finalists = plan.challengers  # There are none until the last round has ended.
        for halving in plan.screening:
            self.finalists = self._halved(halving)

    @property
    def trials(self) -> list[Trial]:
        """All that are wanted so far."""
        return [trial for sweep in self._sweeps.values() for trial in sweep.trials.values()]

    def _halved(self, halving: Halving) -> list[str]:
        found = {name: self._sweeps[name].bottom(halving.seeds) for name in self.finalists}
        bottoms = {name: bottom for name, bottom in found.items() if bottom}
        if not found or len(bottoms) < len(found):
            return []
        for name, bottom in bottoms.items():
            self.scores[name].append(
                None if bottom.diverged else -self._plan.metric.sign * bottom.cost[0]
            )
        ranked = sorted(bottoms, key=lambda name: (bottoms[name].diverged, bottoms[name].cost))
        kept = ranked[: halving.kept]
        if halving is self._plan.screening[-1]:  # Each finalist widens the other's intervals.
            limit = bottoms[ranked[0]].cost[0] + self._plan.margin
            kept = [name for name in kept if bottoms[name].cost[0] <= limit]
        return [name for name in bottoms if name in kept]
