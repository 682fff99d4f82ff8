"""Runs trials in processes on this machine."""

import math
import os
from collections.abc import Sequence

import psutil

from ffn_lab.backend import cards
from ffn_lab.config import RuntimeConfig
from ffn_lab.store.folders import RunFolder
from ffn_lab.store.study import ArmPlan, Grouping, Machine, Plan, Speeds, Trial
from ffn_lab.studies.run.executors import Started, Waiting, scheduling
from ffn_lab.studies.run.executors.process import Process
from ffn_lab.system import environment

_CARD_BYTES_A_WORKER = 2**32
_LEAST_TO_TAKE_TURNS = 4  # Trials in a group. A larger model keeps a card busy by itself.


class LocalExecutor:
    """It keeps each arm in the process that has compiled it. The planner's is its first."""

    def __init__(self, planner: Process) -> None:
        self._launch, self._workers = planner.launch, [planner]
        self._ahead: list[ArmPlan] = []  # Arms that get a worker of their own at once.
        self._takes_turns = False
        self._groups: dict[str, Grouping] = {}

    @property
    def jobs(self) -> int:
        return len(self._workers)

    def expect(self, runtime: RuntimeConfig, *, is_dry: bool) -> RuntimeConfig:
        """The other workers load TensorFlow meanwhile."""
        suited = 0 if is_dry else environment.cpu_jobs(runtime.threads)
        for _ in range(self.jobs, min(self._launch.jobs or suited, suited)):
            self._workers.append(Process(self._launch))
            self._workers[-1].call("registered")
        return runtime

    def set_up(self, plan: Plan) -> Machine:
        first, runtime = self._workers[0], plan.arms[0].config.runtime
        machine = first.call("machine", runtime).result()
        turns = 0 if self._launch.jobs else _workers_in_turns(machine, plan)
        sharing = math.ceil(max(turns, machine.jobs) / (machine.gpus or 1))
        self._groups = first.call("groups", plan, sharing).result()
        least = min((group.size for group in self._groups.values()), default=1)
        if turns > machine.jobs and least >= _LEAST_TO_TAKE_TURNS:
            machine = machine.model_copy(update={"jobs": turns})
            self._takes_turns, self._ahead = True, list(plan.arms)
        # The first workers can see all of the GPUs. With one or none, they can stay.
        while self.jobs > (0 if machine.gpus > 1 else machine.jobs):
            self._workers.pop().close()
        for job in range(self.jobs, machine.jobs):
            gpus = gpus_for(job, machine.gpus, runtime.replicas or 1)
            self._workers.append(
                Process(self._launch, {"CUDA_VISIBLE_DEVICES": gpus} if gpus else None)
            )
        return machine.model_copy(update={"groups": self._groups})

    def start(self, waiting: Waiting) -> Started | None:
        for each, arm in zip(self._workers, self._ahead, strict=False):
            each.call("compile_ahead", arm, self._groups[arm.name].size)
            each.compiled.add((arm.name, 0))
        self._ahead = []
        if not (found := scheduling.match(waiting, self._workers, self._allows)):
            return None
        chosen, first, _ = found
        group = scheduling.group_of(first, waiting, self._groups)
        size = scheduling.size_of(first, self._groups)
        future = chosen.run(group, size)
        return [trial for trial, _ in group], future

    def speeds(self, arms: Sequence[ArmPlan]) -> Speeds:
        return self._workers[0].call("speeds", arms).result()

    def close(self) -> None:
        for each in self._workers:
            each.interrupt()
        for each in self._workers:
            each.end()

    def _allows(self, idle: Process, trial: Trial, _: RunFolder) -> bool:
        """A small group trains in less time than another worker would take to compile it."""
        holders = [each for each in self._workers if trial.compiled_as in each.compiled]
        return not self._takes_turns or not holders or idle in holders


def _workers_in_turns(machine: Machine, plan: Plan) -> int:
    """How many could share the GPUs. Small models spend their time compiling and writing."""
    if not machine.gpus:
        return 0
    by_cards = machine.gpus * (cards.memory() // _CARD_BYTES_A_WORKER)
    by_memory = psutil.virtual_memory().total // environment.BYTES_A_JOB
    return min(len(plan.arms), by_cards, by_memory, environment.usable_cores())


def gpus_for(job: int, gpus: int, each: int) -> str | None:
    """CUDA_VISIBLE_DEVICES for a job: its own GPUs, shared in turn when jobs outnumber them."""
    if not gpus:
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(gpus)]
    return ",".join(names[(job * each + offset) % gpus] for offset in range(each))
