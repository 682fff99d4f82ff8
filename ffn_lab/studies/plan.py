"""A study's plan, as study.json stores it, and the trials that follow from it."""

import functools
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from ffn_lab import settings, stats
from ffn_lab.config import Config
from ffn_lab.records import Record, RunFolder, StudyFolder
from ffn_lab.studies import tuning
from ffn_lab.studies.tuning import Point


class ArmPlan(BaseModel):
    name: str
    folder: str
    factors: dict[str, Any]
    config: Config
    learning_rates: list[float]
    weight_decays: list[float]
    params: int | None  # Trees have none.
    params_by_part: dict[str, int] | None
    flops_per_example: int | None
    trial_seconds: float  # Estimates.
    setup_seconds: float
    compile_seconds: float = 0.0  # Part of the setup, which each fold needs again.


class Plan(BaseModel):
    name: str
    question: str
    definition: dict[str, Any]
    command: list[str]
    dataset: str
    data_cautions: list[str] = []
    metric: str
    split: str
    margin: float
    budget: tuple[str, int | None] | None  # With repeats, each has its own amount.
    contrasts: list[tuple[int, int]]
    folds: int | None = None
    seeds: int
    first_seeds: int  # How many were planned before any result was seen.
    arms: list[ArmPlan]

    @property
    def tuning_split(self) -> str:
        return "train" if self.split == "train" else "validation"

    @property
    def trials_an_arm(self) -> int:
        """After its search."""
        return self.seeds * (self.folds or 1)

    def estimated_seconds(self, jobs: int) -> float:
        """Allowing one more point for each search, since most are widened once."""
        work = [
            arm.setup_seconds
            + arm.compile_seconds * ((self.folds or 1) - 1)
            + arm.trial_seconds * (self.trials_an_arm + first_points(arm) + bool(first_points(arm)))
            for arm in self.arms
        ]
        return sum(work) / jobs + max(
            arm.setup_seconds + arm.trial_seconds / 2 for arm in self.arms
        )


def first_points(arm: ArmPlan) -> int:
    count = len(arm.learning_rates) * len(arm.weight_decays)
    return count if count > 1 else 0


@dataclass(frozen=True)
class Trial:
    arm: ArmPlan
    folder: RunFolder
    seed: int
    point: Point
    is_search: bool = False
    fold: int | None = None

    @property
    def config(self) -> Config:
        rate, decay = self.point
        values = {"seed": self.seed, "train.learning_rate": rate, "train.weight_decay": decay}
        if self.is_search:
            values["probes.enabled"] = False
        if self.fold is not None:
            values["data.fold"] = self.fold
        return settings.replace(self.arm.config, values)

    @functools.cached_property
    def summary(self) -> Record:
        return self.folder.summary() or {"status": "missing"}

    @property
    def status(self) -> str:
        return str(self.summary["status"])

    def value(self, split: str, metric: str) -> float | None:
        return self.summary[split].get(metric) if self.status == "finished" else None


@dataclass(frozen=True)
class ArmTrials:
    """An arm's trials as the disk has them now. Its seeds follow once its search has ended."""

    searched: list[Trial]
    seeds: list[Trial]
    outcome: tuning.Outcome

    @property
    def pending(self) -> list[Trial]:
        return [t for t in (*self.searched, *self.seeds) if t.status in ("missing", "interrupted")]


def trials_of(plan: Plan, arm: ArmPlan, folder: StudyFolder) -> ArmTrials:
    @functools.cache
    def searched(point: Point) -> Trial:
        name = f"tune_lr{point[0]:g}" + (f"_wd{point[1]:g}" if len(arm.weight_decays) > 1 else "")
        return Trial(
            arm,
            folder.trial(f"{arm.folder}/{name}"),
            _seed(tuning.SEED_OFFSET),
            point,
            is_search=True,
        )

    def _seed(offset: int) -> int:
        return (arm.config.seed + offset) % 2**31

    def score(point: Point) -> tuning.Score | None:
        trial = searched(point)
        if trial.status != "finished":
            return tuning.Score(None) if trial.status in ("diverged", "failed") else None
        merit = stats.merit(trial.summary[plan.tuning_split], plan.metric)
        return tuning.Score(merit, learned="diagnosis" not in trial.summary)

    def reported(repeat: int, fold: int | None, point: Point) -> Trial:
        seed = _seed(repeat * (plan.folds or 1) + (fold or 0))
        name = f"seed_{seed}" if fold is None else f"fold_{fold}_seed_{seed}"
        return Trial(arm, folder.trial(f"{arm.folder}/{name}"), seed, point, fold=fold)

    outcome = tuning.search(arm.learning_rates, arm.weight_decays, score)
    seeds = [
        reported(repeat, fold, outcome.best)
        for fold in (range(plan.folds) if plan.folds else [None])
        for repeat in range(plan.seeds)
        if outcome.best
    ]
    return ArmTrials([searched(point) for point in outcome.points], seeds, outcome)
