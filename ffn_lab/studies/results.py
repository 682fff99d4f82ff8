"""From a study's folder to its results: each arm's values, and the differences between arms."""

import shlex
from collections.abc import Iterable
from typing import Literal

import numpy as np
from pydantic import JsonValue

from ffn_lab.config import settings
from ffn_lab.records.folders import RunFolder, StudyFolder
from ffn_lab.records.results import (
    ArmResult,
    Budget,
    Curves,
    Difference,
    Estimate,
    Results,
    TrialResult,
)
from ffn_lab.records.run import MEASURES, BlockHealth, Metric, SplitName, Summary
from ffn_lab.records.study import ArmPlan, Plan, Trial
from ffn_lab.studies import stats
from ffn_lab.studies.trials import ArmTrials, Outcomes, finished, status, trials_of

_LAST_SHARE = 0.2  # An arm that gains more than the margin in this much of training is marked.
_Score = Metric | Literal["balanced_accuracy"]


def gather(folder: StudyFolder, split: SplitName | None = None) -> Results:
    plan, outcomes = folder.plan(), folder.outcomes()
    split = split or plan.split
    arms = [_arm(plan, arm, folder, outcomes, split) for arm in plan.arms]
    statuses = {trial.status for arm in arms for trial in (*arm.search, *arm.trials)}
    shared, differing = _settings(plan, arms)
    return Results(
        status="finished" if statuses <= {"finished", "diverged"} else "incomplete",
        study=plan.name,
        question=plan.question,
        workdir=str(folder.path),
        dataset=plan.dataset,
        metric=plan.metric,
        split=split,
        margin=plan.margin,
        budget=Budget(kind=plan.budget[0], amount=plan.budget[1]) if plan.budget else None,
        data_cautions=plan.data_cautions,
        folds=plan.folds,
        seeds=plan.seeds,
        seeds_added_later=plan.seeds - plan.first_seeds,
        command=shlex.join([*plan.command, f"--seeds={plan.seeds}"]),
        shared_settings=shared,
        differing_settings=differing,
        arms=arms,
        differences=[_difference(plan, arms[i], arms[j]) for i, j in plan.contrasts],
    )


def _arm(
    plan: Plan, arm: ArmPlan, folder: StudyFolder, outcomes: Outcomes, split: SplitName
) -> ArmResult:
    trials = trials_of(plan, arm, outcomes)
    balanced = _estimate(plan, trials, outcomes, split, "balanced_accuracy")
    summaries = {t.name: summary for t in trials.seeds if (summary := finished(t, outcomes))}
    folders = [folder.trial(name) for name in summaries]
    rate, decay = trials.search.best or (None, None)
    curves = {name: _curves(folders, name, plan.metric) for name in ("train", "validation")}
    sizes = [scores.examples for s in summaries.values() if (scores := s.scores(split))]
    return ArmResult(
        name=arm.name,
        folder=arm.folder,
        factors=arm.factors,
        params=arm.params,
        params_by_part=arm.params_by_part,
        flops_per_example=arm.flops_per_example,
        learning_rate=rate,
        weight_decay=decay,
        **dict(_estimate(plan, trials, outcomes, split, plan.metric)),
        balanced_accuracy=None if balanced.mean is None else balanced,
        examples=sizes[0] if sizes else None,
        training_seconds=_mean(summary.training_seconds for summary in summaries.values()),
        latency_ms=_mean(summary.latency_ms for summary in summaries.values()),
        still_improving=_still_improving(plan, curves[plan.tuning_split]),
        rate_at_edge=trials.search.at_edge,
        trials=[_trial(trial, outcomes, split, plan.metric) for trial in trials.seeds],
        search=[_trial(t, outcomes, plan.tuning_split, plan.metric) for t in trials.searched],
        curves=curves,
        profile=_profile(folders),
    )


def _value(trial: Trial, outcomes: Outcomes, split: SplitName, score: _Score) -> float | None:
    summary = finished(trial, outcomes)
    scores = summary.scores(split) if summary else None
    return scores.value(score) if scores else None


def _estimate(
    plan: Plan, trials: ArmTrials, outcomes: Outcomes, split: SplitName, score: _Score
) -> Estimate:
    """One value a seed or, with folds, each fold's mean over its seeds."""
    values = [_value(trial, outcomes, split, score) for trial in trials.seeds]
    values = values or [None] * plan.trials_an_arm
    if plan.folds:
        values = [_mean(values[at : at + plan.seeds]) for at in range(0, len(values), plan.seeds)]
    whole = [value for value in values if value is not None] if None not in values else []
    interval = stats.interval(whole, len(plan.contrasts), are_folds=bool(plan.folds))
    return Estimate(values=values, mean=_mean(whole), interval=interval)


def _trial(trial: Trial, outcomes: Outcomes, split: SplitName, metric: Metric) -> TrialResult:
    outcome = outcomes.get(trial.name)
    diagnosis = outcome.diagnosis if isinstance(outcome, Summary) else None
    return TrialResult(
        folder=f"trials/{trial.name}",
        seed=trial.seed,
        fold=trial.fold,
        learning_rate=trial.learning_rate,
        weight_decay=trial.weight_decay,
        status=status(trial, outcomes),
        message=(outcome.message if outcome else None) or diagnosis,
        value=_value(trial, outcomes, split, metric),
    )


def _curves(folders: list[RunFolder], split: str, metric: Metric) -> Curves:
    logs = [[line for line in folder.metrics() if line.split == split] for folder in folders]
    return Curves(
        steps=[line.step for line in logs[0]] if logs else [],
        values=[[getattr(line, metric) for line in log] for log in logs],
    )


def _profile(folders: list[RunFolder]) -> list[BlockHealth]:
    """Each block's measures at the end of training: the median over seeds."""

    def median(blocks: tuple[BlockHealth, ...], measure: str) -> float | None:
        values = [getattr(block, measure) for block in blocks]
        return None if None in values else float(np.median(values))

    last = [lines[-1].blocks for folder in folders if (lines := folder.probes())]
    return [
        seeds[0].model_copy(update={measure: median(seeds, measure) for measure in MEASURES})
        for seeds in zip(*last, strict=True)
    ]


def _still_improving(plan: Plan, curves: Curves) -> bool:
    if len(curves.steps) < 2:
        return False
    steps, mean = np.array(curves.steps), np.array(curves.values).mean(0)
    merit = mean if plan.metric == "accuracy" else -mean
    cut = np.abs(steps[:-1] - (1 - _LAST_SHARE) * steps[-1]).argmin()
    return bool(merit[-1] - merit[: cut + 1].max() > plan.margin)


def _difference(plan: Plan, arm: ArmResult, baseline: ArmResult) -> Difference:
    gap = stats.paired_difference(
        arm.values,
        baseline.values,
        margin=plan.margin,
        contrasts=len(plan.contrasts),
        higher_is_better=plan.metric == "accuracy",
        resolution=1 / arm.examples if plan.metric == "accuracy" and arm.examples else 0.0,
        are_folds=bool(plan.folds),
    )
    return Difference(arm=arm.name, baseline=baseline.name, **dict(gap))


def _settings(
    plan: Plan, arms: list[ArmResult]
) -> tuple[dict[str, JsonValue], dict[str, list[JsonValue]]]:
    """The settings that all arms share, and each arm's value of every other."""
    each = [
        settings.as_json(settings.as_settings(planned.config))
        | {"train.learning_rate": arm.learning_rate, "train.weight_decay": arm.weight_decay}
        for planned, arm in zip(plan.arms, arms, strict=True)
    ]
    columns = {key: [own.get(key) for own in each] for own in each for key in own}
    differing = {k: values for k, values in columns.items() if values.count(values[0]) < len(each)}
    return {key: values[0] for key, values in columns.items() if key not in differing}, differing


def _mean(values: Iterable[float | None]) -> float | None:
    """None if there is no value, or if one is missing."""
    numbers = list(values)
    return float(np.mean(np.array(numbers, float))) if numbers and None not in numbers else None
