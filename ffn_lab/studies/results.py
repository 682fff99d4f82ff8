"""From a study's folder to results.json: each arm's values, and the differences between arms."""

import dataclasses
import shlex
from collections.abc import Iterable
from typing import Any

import numpy as np

from ffn_lab import records, settings, stats
from ffn_lab.records import Record, StudyFolder
from ffn_lab.report import profiles
from ffn_lab.studies.plan import ArmPlan, ArmTrials, Plan, Trial, trials_of

_LAST_SHARE = 0.2  # An arm that gains more than the margin in this much of training is marked.


def gather(folder: StudyFolder, split: str | None = None) -> Record:
    plan = Plan.model_validate(folder.plan())
    split = split or plan.split
    trials = [trials_of(plan, arm, folder) for arm in plan.arms]
    arms = [_arm(plan, arm, own, split) for arm, own in zip(plan.arms, trials, strict=True)]
    statuses = {trial.status for own in trials for trial in (*own.searched, *own.seeds)}
    return {
        "format": records.FORMAT,
        "status": "finished" if statuses <= {"finished", "diverged"} else "incomplete",
        "study": plan.name,
        "question": plan.question,
        "workdir": str(folder.path),
        "dataset": plan.dataset,
        "metric": plan.metric,
        "split": split,
        "margin": plan.margin,
        "budget": plan.budget and {"kind": plan.budget[0], "amount": plan.budget[1]},
        "data_cautions": plan.data_cautions,
        "folds": plan.folds,
        "seeds": plan.seeds,
        "seeds_added_later": plan.seeds - plan.first_seeds,
        "command": shlex.join([*plan.command, f"--seeds={plan.seeds}"]),
        **_settings(plan, arms),
        "arms": arms,
        "differences": [_difference(plan, arms[i], arms[j]) for i, j in plan.contrasts],
    }


def _arm(plan: Plan, arm: ArmPlan, trials: ArmTrials, split: str) -> Record:
    balanced = _values(plan, trials, split, "balanced_accuracy")
    finished = [trial for trial in trials.seeds if trial.status == "finished"]
    rate, decay = trials.outcome.best or (None, None)
    curves = {name: _curves(finished, name, plan.metric) for name in ("train", "validation")}
    return {
        **arm.model_dump(
            include={"name", "folder", "factors", "params", "params_by_part", "flops_per_example"}
        ),
        "learning_rate": rate,
        "weight_decay": decay,
        **_values(plan, trials, split, plan.metric),
        "balanced_accuracy": None if balanced["mean"] is None else balanced,
        "examples": finished[0].summary[split]["examples"] if finished else None,
        "training_seconds": _mean(trial.summary["training_seconds"] for trial in finished),
        "latency_ms": _mean(trial.summary["latency_ms"] for trial in finished),
        "still_improving": _still_improving(plan, curves[plan.tuning_split]),
        "rate_at_edge": trials.outcome.at_edge,
        "trials": [_trial(trial, split, plan.metric) for trial in trials.seeds],
        "search": [_trial(trial, plan.tuning_split, plan.metric) for trial in trials.searched],
        "curves": curves,
        "profile": _profile(finished),
    }


def _values(plan: Plan, trials: ArmTrials, split: str, metric: str) -> Record:
    """One value a seed or, with folds, each fold's mean over its seeds."""
    values = [trial.value(split, metric) for trial in trials.seeds] or [None] * plan.trials_an_arm
    if plan.folds:
        folds = (values[at : at + plan.seeds] for at in range(0, len(values), plan.seeds))
        values = [None if None in fold else _mean(fold) for fold in folds]
    whole = [value for value in values if value is not None] if None not in values else []
    interval = stats.interval(whole, len(plan.contrasts), are_folds=bool(plan.folds))
    return {"values": values, "mean": _mean(whole), "interval": interval}


def _trial(trial: Trial, split: str, metric: str) -> Record:
    return {
        "folder": f"trials/{trial.arm.folder}/{trial.folder.path.name}",
        "seed": trial.seed,
        "fold": trial.fold,
        "learning_rate": trial.point[0],
        "weight_decay": trial.point[1],
        "status": trial.status,
        "message": trial.summary.get("message") or trial.summary.get("diagnosis"),
        "value": trial.value(split, metric),
    }


def _curves(trials: list[Trial], split: str, metric: str) -> Record:
    """The steps, and one list of values a seed."""
    logs = [[m for m in trial.folder.lines("metrics") if m["split"] == split] for trial in trials]
    steps = [line["step"] for line in logs[0]] if logs else []
    return {"steps": steps, "values": [[line[metric] for line in log] for log in logs]}


def _profile(trials: list[Trial]) -> list[Record]:
    """Each block's measures at the end of training: the median over seeds."""
    last = [lines[-1]["blocks"] for trial in trials if (lines := trial.folder.lines("probes"))]
    return [
        {key: _median([block[key] for block in seeds]) for key in profiles.MEASURES}
        | {"block": seeds[0]["block"], "kind": seeds[0]["kind"]}
        for seeds in zip(*last, strict=True)
    ]


def _median(values: list[Any]) -> float | None:
    return None if None in values else float(np.median(values))


def _still_improving(plan: Plan, curves: Record) -> bool:
    if len(curves["steps"]) < 2:
        return False
    steps, mean = np.array(curves["steps"]), np.array(curves["values"], float).mean(0)
    merit = mean if plan.metric == "accuracy" else -mean
    cut = np.abs(steps[:-1] - (1 - _LAST_SHARE) * steps[-1]).argmin()
    return bool(merit[-1] - merit[: cut + 1].max() > plan.margin)


def _difference(plan: Plan, arm: Record, baseline: Record) -> Record:
    difference = stats.paired_difference(
        arm["values"],
        baseline["values"],
        margin=plan.margin,
        contrasts=len(plan.contrasts),
        higher_is_better=plan.metric == "accuracy",
        resolution=1 / arm["examples"] if plan.metric == "accuracy" and arm["examples"] else 0.0,
        are_folds=bool(plan.folds),
    )
    return {"arm": arm["name"], "baseline": baseline["name"], **dataclasses.asdict(difference)}


def _settings(plan: Plan, arms: list[Record]) -> Record:
    """The settings that all arms share, and each arm's value of every other."""
    each = [
        settings.as_settings(planned.config)
        | {"train.learning_rate": arm["learning_rate"], "train.weight_decay": arm["weight_decay"]}
        for planned, arm in zip(plan.arms, arms, strict=True)
    ]
    columns = {key: [own.get(key) for own in each] for own in each for key in own}
    differing = {k: values for k, values in columns.items() if values.count(values[0]) < len(each)}
    shared = {key: values[0] for key, values in columns.items() if key not in differing}
    return {"shared_settings": shared, "differing_settings": differing}


def _mean(values: Iterable[Any]) -> float | None:
    numbers = list(values)
    return float(np.mean(numbers)) if numbers else None
