"""Where a study stands: its verdicts so far, and the trials that it still wants.

This is a pure function of the plan and of what has been observed. It touches no file and no
process, so benchmarks/verdicts.py can run it on made-up scores.
"""

from ffn_lab.records.results import Gap
from ffn_lab.records.run import SplitName
from ffn_lab.records.study import Look, Plan, Trial
from ffn_lab.studies import stats
from ffn_lab.studies.arms import ArmTrials
from ffn_lab.studies.observed import Observations
from ffn_lab.studies.stats import Rule


def next_trials(plan: Plan, observed: Observations) -> list[Trial]:
    """The trials that can run now. When there are none, the study is over."""
    return Standing(plan, observed).pending()


class Standing:
    def __init__(self, plan: Plan, observed: Observations, split: SplitName | None = None) -> None:
        """The verdicts are on `split`. Only those on the plan's own split decide when to stop."""
        self.plan, self.observed, self._split = plan, observed, split or plan.split
        self.arms: list[ArmTrials] = []
        # In a ladder, each arm over its sizes, by its line and its series.
        self.lines: dict[tuple[str, str], list[ArmTrials]] = {}
        for arm in plan.arms:
            line = self.lines.setdefault((arm.rung.line, arm.rung.series), []) if arm.rung else []
            line.append(own := ArmTrials(plan, arm, observed, line))
            self.arms.append(own)
            own.readings(plan.least_seeds, plan.split)
        self.gaps = [self._judge(self.arms[i], self.arms[j]) for i, j in plan.contrasts]

    def pending(self) -> list[Trial]:
        return [
            trial
            for arm in self.arms
            for trial in arm.trials.values()
            if trial.name not in self.observed or self.observed[trial.name].status == "interrupted"
        ]

    def rule(self, alpha: float) -> Rule:
        """For one contrast. Bonferroni's correction divides a look's share among all of them."""
        plan = self.plan
        return Rule(alpha / len(plan.contrasts), plan.margin, plan.sign, bool(plan.folds))

    def _judge(self, arm: ArmTrials, baseline: ArmTrials) -> Gap:
        # A winner on the test split is checked too, so that the final table needs no training.
        splits = dict.fromkeys((self.plan.split, self._split, "test"))
        gaps, seeds, is_settled = dict.fromkeys(splits, Gap()), 0, False
        for look in self.plan.looks:
            if look.seeds <= seeds or (look.is_auto and is_settled):
                continue
            found = {split: self._look(arm, baseline, look, split) for split in splits}
            for split, gap in found.items():
                # A verdict that was reached has been paid for. Only another one replaces it.
                if gap and (gap.is_decided or not gaps[split].is_decided):
                    gaps[split] = gap
            if (own := found[self.plan.split]) is None or own.limit == "unchecked":
                break
            seeds, own = look.seeds, gaps[self.plan.split]
            ours, theirs = (each.readings(seeds, self.plan.split) or () for each in (arm, baseline))
            is_stuck = stats.divergence_bars_a_verdict(ours, theirs, self.plan.sign)
            is_settled = own.is_decided or own.limit == "rows" or is_stuck
        return gaps[self._split]

    def _look(
        self, arm: ArmTrials, baseline: ArmTrials, look: Look, split: SplitName
    ) -> Gap | None:
        """None until the seeds of this look have ended."""
        ours, theirs = arm.readings(look.seeds, split), baseline.readings(look.seeds, split)
        if ours is None or theirs is None:
            return None
        rule = self.rule(look.alpha)
        gap = stats.compare(ours, theirs, rule)
        if not (gap.has_winner and gap.interval) or self.plan.is_format_1:
            return gap
        # The winner has to beat the loser at the loser's best learning rate, whichever that is.
        winner, loser = (arm, baseline) if gap.verdict == "better" else (baseline, arm)
        races = {point: loser.race(point, look.seeds, winner, rule) for point in loser.rivals()}
        (low, high), is_positive = gap.interval, gap.interval[0] > 0
        doubts: list[tuple[str | None, float]] = []
        for point, state in races.items():
            if state == "waiting":
                doubts.insert(0, ("unchecked", point[0]))
            elif state == "in" and (rival := loser.readings(look.seeds, split, point)):
                other = stats.compare(
                    *((ours, rival) if loser is baseline else (rival, theirs)), rule
                )
                ends = other.interval or (low, high)
                low, high = (min(low, ends[0]), high) if is_positive else (low, max(high, ends[1]))
                if ends[0] <= 0 if is_positive else ends[1] >= 0:
                    doubts.append(("rows" if other.limit == "rows" else "rate", point[0]))
        changes: dict[str, object] = {"interval": (low, high)}
        if doubts:
            limit, rate = doubts[0]
            changes |= {"verdict": "no detectable difference", "limit": limit, "rival_rate": rate}
        return gap.model_copy(update=changes)
