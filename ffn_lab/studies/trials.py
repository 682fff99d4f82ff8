"""Which trials a study has, given those that have ended. Nothing here touches a file."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from ffn_lab.records.results import TrialStatus
from ffn_lab.records.run import Outcome, Summary
from ffn_lab.records.study import ArmPlan, Plan, Trial
from ffn_lab.studies import search
from ffn_lab.studies.search import Point

Outcomes = Mapping[str, Outcome]  # By the trial's name.


@dataclass(frozen=True)
class ArmTrials:
    """An arm's seeds follow once its search has ended."""

    searched: list[Trial]
    seeds: list[Trial]
    search: search.Standing

    @property
    def all(self) -> list[Trial]:
        return [*self.searched, *self.seeds]


def next_trials(plan: Plan, outcomes: Outcomes) -> list[Trial]:
    """The trials that can run now. When there are none, the study is over."""
    return [
        trial
        for arm in plan.arms
        for trial in trials_of(plan, arm, outcomes).all
        if status(trial, outcomes) in ("missing", "interrupted")
    ]


def status(trial: Trial, outcomes: Outcomes) -> TrialStatus:
    return outcomes[trial.name].status if trial.name in outcomes else "missing"


def finished(trial: Trial, outcomes: Outcomes) -> Summary | None:
    summary = outcomes.get(trial.name)
    return summary if summary and summary.status == "finished" else None


def trials_of(plan: Plan, arm: ArmPlan, outcomes: Outcomes) -> ArmTrials:
    def trial(name: str, seed: int, point: Point, is_search: bool, fold: int | None) -> Trial:
        return Trial(
            name=f"{arm.folder}/{name}",
            arm=arm,
            seed=seed,
            learning_rate=point[0],
            weight_decay=point[1],
            is_search=is_search,
            fold=fold,
        )

    def seed_at(offset: int) -> int:
        return (arm.config.seed + offset) % 2**31

    @functools.cache
    def searched(point: Point) -> Trial:
        name = f"tune_lr{point[0]:g}" + (f"_wd{point[1]:g}" if len(arm.weight_decays) > 1 else "")
        return trial(name, seed_at(search.SEED_OFFSET), point, True, None)

    def score(point: Point) -> search.Score | None:
        summary = finished(searched(point), outcomes)
        if summary and (scores := summary.scores(plan.tuning_split)):
            return search.Score(scores.merit(plan.metric), learned=summary.diagnosis is None)
        has_ended = status(searched(point), outcomes) in ("diverged", "failed")
        return search.Score(None) if has_ended else None

    def reported(repeat: int, fold: int | None, point: Point) -> Trial:
        seed = seed_at(repeat * (plan.folds or 1) + (fold or 0))
        name = f"seed_{seed}" if fold is None else f"fold_{fold}_seed_{seed}"
        return trial(name, seed, point, False, fold)

    standing = search.search(arm.learning_rates, arm.weight_decays, score)
    seeds = [
        reported(repeat, fold, standing.best)
        for fold in (range(plan.folds) if plan.folds else [None])
        for repeat in range(plan.seeds)
        if standing.best
    ]
    return ArmTrials([searched(point) for point in standing.points], seeds, standing)
