"""The study's loop: ask which trials can run, hand them to the executor, and take them back."""

import contextlib
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait

from ffn_lab.errors import InputError, LabError
from ffn_lab.records.folders import RunFolder, StudyFolder
from ffn_lab.records.run import Failure
from ffn_lab.records.study import Plan, Trial
from ffn_lab.studies import observed
from ffn_lab.studies.executors import Executor
from ffn_lab.studies.progress import Progress
from ffn_lab.studies.reuse import Ledger
from ffn_lab.studies.standing import Standing, next_trials
from ffn_lab.system.console import warn

ATTEMPTS = 2  # For a trial that crashes. One whose input is refused gets one.
_SECONDS_BETWEEN_LOOKS = 1.0


def run(plan: Plan, folder: StudyFolder, executor: Executor, ledger: Ledger) -> None:
    """Run until no trial is missing. The executor is closed at the end, however that comes."""
    seen, attempts = observed.in_study(folder, plan.metric), Counter[str]()
    running: dict[Future[RunFolder], Trial] = {}

    def take_in(trial: Trial, *, is_reused: bool = False) -> None:
        own = folder.trial(trial.name)
        outcome = own.summary()
        assert outcome, "a trial that ends leaves a summary"
        seen[trial.name] = observed.of(own, outcome, plan.metric)
        progress.ended(trial, outcome, is_reused)

    with contextlib.closing(executor), Progress(plan, folder, executor.jobs) as progress:
        while pending := (standing := Standing(plan, seen)).pending():
            if reused := [t for t in pending if t.name not in attempts and ledger.fetch(t)]:
                for trial in reused:
                    take_in(trial, is_reused=True)
                continue
            progress.announce(standing)
            left = progress.trials_left(standing)
            while len(running) < executor.jobs:
                if not (waiting := _by_urgency(pending, list(running.values()), left)):
                    break
                trial, future = executor.start([(t, folder.trial(t.name)) for t in waiting])
                running[future] = trial
                ledger.stamp(trial)  # Now, because it may finish after the study was stopped.
                attempts[trial.name] += 1
            while not (done := wait(running, _SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED).done):
                progress.show(left, running.values())
            for future in done:
                trial, error = running.pop(future), future.exception()
                if not isinstance(error, LabError):
                    future.result()
                elif attempts[trial.name] < ATTEMPTS and not isinstance(error, InputError):
                    warn(f"The trial {trial.label} crashed, and will run again: {error}")
                    continue
                else:
                    folder.trial(trial.name).write_summary(Failure(message=str(error)))
                take_in(trial)
        progress.announce(standing)
        progress.show(Counter(), ())


def reusable(plan: Plan, ledger: Ledger) -> Counter[str]:
    """For each arm of a new study, the trials that are sure to come from other studies."""
    seen, counts = dict[str, observed.Observed](), Counter[str]()
    while found := [(t, own) for t in next_trials(plan, seen) if (own := ledger.peek(t))]:
        for trial, own in found:
            seen[trial.name] = observed.of(*own, plan.metric)
            counts[trial.arm.name] += 1
    return counts


def _by_urgency(pending: list[Trial], running: list[Trial], left: Counter[str]) -> list[Trial]:
    """First the arms with the most work left and the fewest workers, so that all end together.

    A ladder's smaller sizes go before that, so that their verdicts come early.
    """
    names, helpers = {trial.name for trial in running}, Counter(t.arm.name for t in running)

    def urgency(trial: Trial) -> tuple[int, float]:
        arm = trial.arm
        work = left[arm.name] * arm.trial_seconds / (1 + 3 * helpers[arm.name])
        return -arm.rung.amount if arm.rung else 0, work

    return sorted((t for t in pending if t.name not in names), key=urgency, reverse=True)
