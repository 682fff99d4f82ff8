"""Which worker takes which trial: an arm stays with a worker that has compiled it."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from ffn_lab.store.folders import RunFolder
from ffn_lab.store.study import Grouping, Trial
from ffn_lab.studies.run.executors import Group, Waiting

# TensorFlow never frees a compiled step, so a process is replaced after this many arms or folds.
_ARMS_A_PROCESS = 8
SECONDS_TO_SAVE = 60


class Worker:
    """A place for one group at a time."""

    def __init__(self) -> None:
        self.work: Future[Any] | None = None
        self.compiled: set[tuple[str, int]] = set()

    @property
    def is_idle(self) -> bool:
        return self.work is None or self.work.done()

    def needs_new_process(self, trial: Trial) -> bool:
        is_full = len(self.compiled) == _ARMS_A_PROCESS and trial.compiled_as not in self.compiled
        return is_full or bool(self.work and self.work.exception())


_Worker = TypeVar("_Worker", bound=Worker)


def match(
    waiting: Waiting,
    workers: Sequence[_Worker],
    allows: Callable[[_Worker, Trial, RunFolder], bool] = lambda *_: True,
) -> tuple[_Worker, Trial, RunFolder] | None:
    """Best is an arm that an idle worker has compiled, and next one that no worker has."""
    idle = [each for each in workers if each.is_idle]
    holders: dict[tuple[str, int], list[_Worker]] = {}
    for each in idle:
        for arm in each.compiled:
            holders.setdefault(arm, []).append(each)
    taken = {arm for each in workers for arm in each.compiled}
    preferences: tuple[Callable[[Trial], Sequence[_Worker]], ...] = (
        lambda trial: holders.get(trial.compiled_as, ()),
        lambda trial: () if trial.compiled_as in taken else idle,
        lambda trial: idle,
    )
    matches = (
        (each, trial, folder)
        for candidates in preferences
        for trial, folder in waiting
        for each in candidates(trial)
        if allows(each, trial, folder)
    )
    return next(matches, None)


def group_of(first: Trial, waiting: Waiting, groups: Mapping[str, Grouping]) -> Group:
    """`first` and its fellows. Those of one seed share their batches, so they go together."""
    fellows = [pair for pair in waiting if pair[0].compiled_as == first.compiled_as]
    fellows.sort(key=lambda pair: (pair[0] is not first, pair[0].seed != first.seed, pair[0].seed))
    return fellows[: size_of(first, groups)]


def size_of(trial: Trial, groups: Mapping[str, Grouping]) -> int:
    return groups.get(trial.arm.name, Grouping()).size
