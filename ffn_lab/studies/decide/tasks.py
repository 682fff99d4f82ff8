"""Each block's one figure on a task with a known answer. docs/challenge.md has the method."""

import math
from collections.abc import Sequence

import numpy as np

from ffn_lab.config.kinds import FACT_VALUES, TaskName
from ffn_lab.store.results import ArmResult, Quantity, TaskResult, TaskScore
from ffn_lab.store.study import ArmPlan, Plan
from ffn_lab.studies.decide import rounds, stats

LEARNED = 0.9  # The validation accuracy at which the parity counts as learned.

Arms = Sequence[tuple[ArmPlan, ArmResult]]


def of(task: TaskName, plan: Plan, results: Sequence[ArmResult]) -> TaskResult:
    """Arms whose seeds have not all finished are left out."""
    blocks: dict[str, list[tuple[ArmPlan, ArmResult]]] = {}
    for planned, arm in zip(plan.arms, results, strict=True):
        arms = blocks.setdefault(str(arm.factors["arm"]), [])
        if arm.mean is not None:
            arms.append((planned, arm))
    measure = {"facts": _capacity, "smooth": _slope, "parity": _examples}[task]
    scores = [
        measure(name, arms) if arms else TaskScore(name=name) for name, arms in blocks.items()
    ]
    return TaskResult(task=task, blocks=scores, absent=plan.absent)


def _capacity(name: str, arms: Arms) -> TaskScore:
    """A fact holds log₂(values) bits, and the loss is what is still missing of them."""
    facts = np.array([planned.config.data.train_examples for planned, _ in arms], float)
    facts /= (arms[0][1].params_by_part or {})["blocks"]
    bits = math.log2(FACT_VALUES)
    stored = facts * (bits - _by_seed(arms) / math.log(2))
    figure = _mean(max(stored.T, key=np.mean))
    return TaskScore(name=name, figure=figure, x=list(facts * bits), y=list(stored.mean(0)))


def _slope(name: str, arms: Arms) -> TaskScore:
    units = np.array([planned.config.model.block_args["hidden"] for planned, _ in arms], float)
    errors = np.log(_by_seed(arms))
    figure = _mean(np.polyfit(np.log(units), errors.T, 1)[0]) if len(units) > 1 else None
    return TaskScore(name=name, figure=figure, x=list(units), y=list(np.exp(errors.mean(0))))


def _examples(name: str, arms: Arms) -> TaskScore:
    """At the learning rate that needs the fewest. Every seed has to learn it."""
    found = []
    for planned, arm in arms:
        curves = arm.curves["validation"]
        seen = [step * planned.config.train.examples_per_step for step in curves.steps]
        needed = np.log([_crossing([0, *seen], [0.5, *seed]) for seed in curves.values])
        if figure := _mean(needed) if np.isfinite(needed).all() else None:
            figure = Quantity(value=np.exp(figure.value), interval=tuple(np.exp(figure.interval)))
        score = TaskScore(name=name, figure=figure, x=[*seen], y=list(np.mean(curves.values, 0)))
        found.append((needed.mean(), -max(score.y), score))
    return min(found, key=lambda each: each[:2])[2]


def _crossing(x: list[int], y: list[float]) -> float:
    at = next((at for at, accuracy in enumerate(y) if accuracy >= LEARNED), None)
    return float(np.interp(LEARNED, y[at - 1 : at + 1], x[at - 1 : at + 1])) if at else math.inf


def _by_seed(arms: Arms) -> np.ndarray:
    """(seed, arm), for the seeds that all have, at the best learning rate that each has tried."""
    values = ([trial.value for trial in arm.trials] for _, arm in arms)
    return np.array(list(zip(*values, strict=False)), float)


def _mean(seeds: np.ndarray) -> Quantity | None:
    interval = stats.interval(tuple(map(stats.Reading, seeds)), rounds.ALPHA, are_folds=False)
    return Quantity(value=seeds.mean(), interval=interval) if interval else None
