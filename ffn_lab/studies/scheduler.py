"""Keeps each job busy until no trial is missing, preferring the arm that it has compiled."""

import queue
import time
from dataclasses import dataclass

from ffn_lab.console import Bar, duration, say, warn
from ffn_lab.records import Record, StudyFolder
from ffn_lab.studies import pool
from ffn_lab.studies.plan import ArmPlan, Plan, Trial, trials_of

# TensorFlow never frees a compiled step, so a worker is replaced after this many arms or folds.
_ARMS_A_WORKER = 6


@dataclass
class _Job:
    gpus: str | None
    worker: pool.Worker | None = None
    arm: ArmPlan | None = None
    fold: int = 0
    arms_compiled: int = 0
    trial: Trial | None = None
    step: int = 0

    def has_compiled(self, trial: Trial) -> bool:
        return trial.arm is self.arm and (trial.fold or 0) == self.fold

    def retire(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker, self.arm, self.arms_compiled = None, None, 0


class Scheduler:
    def __init__(
        self, plan: Plan, folder: StudyFolder, launch: pool.Launch, machine: Record
    ) -> None:
        self._plan, self._folder, self._launch = plan, folder, launch
        each = plan.arms[0].config.runtime.replicas or 1
        self._jobs = [_Job(pool.gpus_for(n, machine["gpus"], each)) for n in range(machine["jobs"])]
        self._inbox: queue.SimpleQueue[tuple[pool.Worker, Record]] = queue.SimpleQueue()
        self._trials = {arm.name: trials_of(plan, arm, folder) for arm in plan.arms}
        self._done, self._work_done, self._started = 0, 0.0, time.monotonic()

    def run(self) -> None:
        try:
            with Bar(1.0) as bar:
                while self._assign():
                    self._receive(*self._inbox.get())
                    self._show(bar)
        finally:
            for job in self._jobs:
                if job.worker:
                    job.worker.dismiss()
            for job in self._jobs:
                job.retire()

    def _left(self, arm: ArmPlan) -> int:
        trials = self._trials[arm.name]
        return len(trials.pending) + (0 if trials.seeds else self._plan.trials_an_arm)

    def _assign(self) -> bool:
        """Give each idle job a trial, and say whether any job has one."""
        for job in self._jobs:
            if job.trial is None and (trial := self._next(job)):
                is_new = not job.has_compiled(trial)
                if is_new and job.arms_compiled == _ARMS_A_WORKER:
                    job.retire()
                job.arms_compiled += is_new
                job.worker = job.worker or pool.Worker(self._launch, self._inbox, job.gpus)
                job.arm, job.fold, job.trial, job.step = trial.arm, trial.fold or 0, trial, 0
                config = trial.config.model_dump(mode="json")
                job.worker.send("trial", config=config, folder=str(trial.folder.path))
        return any(job.trial for job in self._jobs)

    def _next(self, job: _Job) -> Trial | None:
        running = [other.trial for other in self._jobs if other.trial]

        def priority(trial: Trial) -> tuple[bool, float]:
            helpers = sum(other.arm is trial.arm for other in running)
            work = self._left(trial.arm) * trial.arm.trial_seconds
            return job.has_compiled(trial), work / (1 + 3 * helpers)

        taken = [trial.folder for trial in running]
        free = [t for arm in self._trials.values() for t in arm.pending if t.folder not in taken]
        return max(free, key=priority, default=None)

    def _receive(self, worker: pool.Worker, message: Record) -> None:
        job = next((job for job in self._jobs if job.worker is worker), None)
        if job is None:
            return  # The last word of a worker that was retired.
        if "step" in message:
            job.step = message["step"]
            return
        trial, job.trial = job.trial, None
        if "error" in message:
            job.retire()
        if trial is None:
            return
        label = f"{trial.arm.name}, {trial.folder.path.name}"
        if "error" in message:
            warn(f"The trial {label} failed: {message['error']}")
            trial.folder.write_summary({"status": "failed", "message": message["error"]})
        trials = self._trials[trial.arm.name] = trials_of(self._plan, trial.arm, self._folder)
        self._done, self._work_done = self._done + 1, self._work_done + trial.arm.trial_seconds
        ended = next(t for t in (*trials.searched, *trials.seeds) if t.folder == trial.folder)
        value = ended.value(self._plan.tuning_split, self._plan.metric)
        measure = f"{self._plan.tuning_split} {self._plan.metric}"
        say(f"{label}: " + (ended.status if value is None else f"{measure} {value:.4f}"))

    def _show(self, bar: Bar) -> None:
        begun = sum(
            job.trial.arm.trial_seconds * job.step / (job.trial.arm.config.train.steps or 1)
            for job in self._jobs
            if job.trial
        )
        done = self._work_done + begun
        left = max(0.0, sum(self._left(a) * a.trial_seconds for a in self._plan.arms) - begun)
        total = self._done + sum(map(self._left, self._plan.arms))
        elapsed = time.monotonic() - self._started
        # The plan's pace at first, and the measured one more and more.
        pace = (elapsed + 60) / (done + 60 * len(self._jobs))
        bar.update(
            done / (done + left), f"{self._done}/{total} trials, about {duration(left * pace)} left"
        )
