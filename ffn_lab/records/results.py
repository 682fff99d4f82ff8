"""A study's results, as results.json stores them."""

from typing import Literal

from pydantic import JsonValue

from ffn_lab.records.base import Real, Record, Stored
from ffn_lab.records.run import BlockHealth, Metric, Size, SplitName

Interval = tuple[float, float]
Verdict = Literal["better", "worse", "equivalent", "no detectable difference", "none"]
TrialStatus = Literal["finished", "diverged", "failed", "interrupted", "missing"]


class TrialResult(Record):
    folder: str
    seed: int
    fold: int | None
    learning_rate: float
    weight_decay: float
    status: TrialStatus
    message: str | None
    value: float | None


class Curves(Record):
    steps: list[int]
    values: list[list[Real]]  # One list a seed.


class Estimate(Record):
    """One value a seed or a fold. The mean and its interval need every one of them."""

    values: list[float | None]
    mean: float | None
    interval: Interval | None


class _Arm(Record):
    name: str
    folder: str
    factors: dict[str, JsonValue]


class ArmResult(Estimate, Size, _Arm):
    learning_rate: float | None  # None until its search has ended.
    weight_decay: float | None
    balanced_accuracy: Estimate | None
    examples: int | None
    training_seconds: float | None
    latency_ms: float | None
    training_seconds_range: Interval | None  # The least and the most among its seeds.
    latency_ms_range: Interval | None
    collapsed: int  # How many of its seeds or folds diverged, or fell far behind the others.
    still_improving: bool
    rate_at_edge: bool
    trials: list[TrialResult]
    search: list[TrialResult]
    rivals: list[TrialResult]  # Seeds at the learning rates that its search did not choose.
    curves: dict[str, Curves]  # Of the train and validation splits.
    profile: list[BlockHealth]


class Gap(Record):
    """A paired difference between two arms."""

    mean: float | None = None
    interval: Interval | None = None
    verdict: Verdict = "none"
    seeds: int | None = None  # Or folds.
    level: float | None = None  # The interval's confidence level.
    # Why it is undecided: too few seeds or rows, a seed that diverged, or the loser's `rival_rate`,
    # which it does not beat or which has not run.
    limit: Literal["seeds", "rows", "divergence", "rate", "unchecked"] | None = None
    rival_rate: float | None = None
    # When the seeds are the limit: a difference, and the number of seeds that would detect it.
    sought: float | None = None
    seeds_needed: int | None = None

    @property
    def has_winner(self) -> bool:
        return self.verdict in ("better", "worse")

    @property
    def is_decided(self) -> bool:
        return self.has_winner or self.verdict == "equivalent"


class _Pair(Record):
    arm: str
    baseline: str


class Difference(Gap, _Pair):
    """The arm minus the baseline."""


class Budget(Record):
    kind: str
    amount: int | None


class TrialCounts(Record):
    run: int
    reused: int


class Results(Stored):
    status: Literal["finished", "incomplete"]
    study: str
    question: str
    workdir: str
    dataset: str
    metric: Metric
    split: SplitName
    margin: float
    budget: Budget | None
    data_cautions: list[str]
    folds: int | None
    seeds: int  # The most that any arm has.
    seeds_added_later: int
    max_seeds: int | None  # With --seeds=auto.
    trials: TrialCounts
    reused_from: list[str]
    builds: int  # More than one if the lab, a library or the device changed during the study.
    is_format_1: bool
    command: str
    shared_settings: dict[str, JsonValue]
    differing_settings: dict[str, list[JsonValue]]  # One value an arm.
    arms: list[ArmResult]
    differences: list[Difference]
