"""Runs trials in processes on this machine, and keeps an arm with the one that has compiled it.

The pools are loky's. Python's own would run the user's script again in every worker.
"""

import contextlib
import os
import re
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

import loky

from ffn_lab.config import RuntimeConfig
from ffn_lab.errors import RunError
from ffn_lab.records.folders import RunFolder
from ffn_lab.records.study import Machine, Plan, Proposal, Trial
from ffn_lab.studies.definition import Study
from ffn_lab.studies.executors import worker
from ffn_lab.studies.executors.worker import Launch
from ffn_lab.system.plugins import Part

# TensorFlow never frees a compiled step, so a process is replaced after this many arms or folds.
_ARMS_A_PROCESS = 8
_SECONDS_TO_SAVE = 60
_Result = TypeVar("_Result")


class LocalExecutor:
    """It plans in a worker too, so that the study's own process never takes a GPU's memory."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._workers, self._is_spread = [_Worker()], False

    @property
    def jobs(self) -> int:
        return len(self._workers)

    def registered(self) -> list[Part]:
        """What the plug-ins add."""
        return self._workers[0].call(worker.registered, self._launch).result()

    def propose(self, study: Study, command: list[str], jobs: int | None) -> Proposal:
        proposal = (
            self._workers[0].call(worker.propose, self._launch, study, command, jobs).result()
        )
        self._spread(proposal.machine, proposal.plan.arms[0].config.runtime)
        return proposal

    def survey(self, plan: Plan, jobs: int | None) -> Machine:
        """Check the data of a plan that was made earlier, and set up the workers for it."""
        machine = self._workers[0].call(worker.survey, self._launch, plan, jobs).result()
        self._spread(machine, plan.arms[0].config.runtime)
        return machine

    def start(self, waiting: Sequence[tuple[Trial, RunFolder]]) -> tuple[Trial, Future[RunFolder]]:
        def fit(pair: tuple[_Worker, Trial, RunFolder]) -> tuple[bool, bool]:
            """Best is an arm that this worker has compiled, and next one that no worker has."""
            is_taken = any(each.has_compiled(pair[1]) for each in self._workers)
            return pair[0].has_compiled(pair[1]), not is_taken

        pairs = [(each, *job) for job in waiting for each in self._workers if each.is_idle]
        chosen, trial, folder = max(pairs, key=fit)
        return trial, chosen.run(self._launch, trial, folder)

    def close(self) -> None:
        for each in self._workers:
            each.interrupt()
        for each in self._workers:
            each.end()

    def _spread(self, machine: Machine, runtime: RuntimeConfig) -> None:
        if self._is_spread:  # A worker that has its own GPU would report only that one.
            return
        self._is_spread = True
        gpus = [gpus_for(job, machine.gpus, runtime.replicas or 1) for job in range(machine.jobs)]
        # The first worker has seen all of the GPUs. On a CPU it can stay.
        while machine.gpus and self._workers:
            self._workers.pop().end()
        self._workers += map(_Worker, gpus[len(self._workers) :])


def gpus_for(job: int, gpus: int, each: int) -> str | None:
    """CUDA_VISIBLE_DEVICES for a job: its own GPUs, shared in turn when jobs outnumber them."""
    if not gpus:
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(gpus)]
    return ",".join(names[(job * each + offset) % gpus] for offset in range(each))


class _Worker:
    """A place for one process, which starts when it is needed and is replaced after a failure."""

    def __init__(self, gpus: str | None = None) -> None:
        # loky would restart a process that grows, and with it drop the compiled model.
        self._environment = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18", "PYTHONFAULTHANDLER": ""}
        if gpus is not None:
            self._environment["CUDA_VISIBLE_DEVICES"] = gpus
        self._pool: loky.ProcessPoolExecutor | None = None
        self._pid = 0
        self._work: Future[object] | None = None
        self._compiled: list[tuple[str, int]] = []

    @property
    def is_idle(self) -> bool:
        return self._work is None or self._work.done()

    def has_compiled(self, trial: Trial) -> bool:
        return trial.compiled_as in self._compiled

    def run(self, launch: Launch, trial: Trial, folder: RunFolder) -> Future[RunFolder]:
        is_full = len(self._compiled) == _ARMS_A_PROCESS and not self.has_compiled(trial)
        if is_full or (self._work and self._work.exception()):
            self.end()
        future = self.call(worker.run_trial, launch, trial, folder)
        if not self.has_compiled(trial):
            self._compiled.append(trial.compiled_as)
        return future

    def call(self, function: Callable[..., _Result], *args: object) -> Future[_Result]:
        if self._pool is None:
            self._pool = loky.ProcessPoolExecutor(
                1, initializer=worker.begin, initargs=(os.getpid(),), env=self._environment
            )
            self._pid = self._pool.submit(os.getpid).result()
        try:
            pending = self._pool.submit(function, *args)
        except loky.BrokenProcessPool:  # It died while it was idle.
            self.end()
            return self.call(function, *args)
        future: Future[_Result] = Future()
        pending.add_done_callback(lambda done: _pass_on(done, future))
        self._work = future  # type: ignore[assignment]
        return future

    def interrupt(self) -> None:
        """A trial in progress answers this by saving."""
        if not self.is_idle:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGTERM)

    def end(self) -> None:
        try:
            wait([self._work] if self._work else [], _SECONDS_TO_SAVE)
        finally:
            if self._pool:
                self._pool.shutdown(kill_workers=True)
            self._pool, self._work, self._compiled = None, None, []


def _pass_on(done: Future[_Result], future: Future[_Result]) -> None:
    """The same outcome, with a worker's death in the lab's words."""
    error = done.exception()
    if isinstance(error, loky.BrokenProcessPool):
        code = re.search(r"\((-?\d+)\)\}", str(error))
        status = f" with status {code[1]}" if code else ""
        future.set_exception(RunError(f"The worker process ended{status}. Was memory short?"))
    elif error:
        future.set_exception(error)
    else:
        future.set_result(done.result())
