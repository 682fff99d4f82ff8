"""The study's loop: ask which trials can run, hand them to the executor, and take them back."""

import contextlib
import signal
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait

from ffn_lab.errors import InterruptError, LabError
from ffn_lab.records.folders import RunFolder, StudyFolder
from ffn_lab.records.run import Failure, Outcome
from ffn_lab.records.study import Plan, Trial
from ffn_lab.studies.executors import Executor
from ffn_lab.studies.progress import Progress
from ffn_lab.studies.trials import next_trials

_SECONDS_BETWEEN_LOOKS = 1.0


def run(plan: Plan, folder: StudyFolder, executor: Executor) -> None:
    """Run until no trial is missing. The executor is closed at the end, however that comes."""
    outcomes = folder.outcomes()
    running: dict[Future[RunFolder], Trial] = {}
    try:
        with contextlib.closing(executor), Progress(plan, folder, executor.jobs) as progress:
            while pending := next_trials(plan, outcomes):
                left = progress.trials_left(outcomes)
                while len(running) < executor.jobs:
                    if not (waiting := _by_urgency(pending, list(running.values()), left)):
                        break
                    trial, future = executor.start([(t, folder.trial(t.name)) for t in waiting])
                    running[future] = trial
                while not (done := wait(running, _SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED).done):
                    progress.show(left, running.values())
                for future in done:
                    trial = running.pop(future)
                    outcomes[trial.name] = _outcome(future, folder.trial(trial.name))
                    progress.ended(trial, outcomes[trial.name])
            progress.show(Counter(), ())
    except (KeyboardInterrupt, InterruptError) as stop:
        raise InterruptError(
            f"Stopped, and saved. Go on with: ablate {folder.resume_flags}",
            stop.exit_status - 128 if isinstance(stop, InterruptError) else signal.SIGINT,
        ) from None


def _by_urgency(pending: list[Trial], running: list[Trial], left: Counter[str]) -> list[Trial]:
    """First the arms with the most work left and the fewest workers, so that all end together."""
    names, helpers = {trial.name for trial in running}, Counter(t.arm.name for t in running)

    def urgency(trial: Trial) -> float:
        return left[trial.arm.name] * trial.arm.trial_seconds / (1 + 3 * helpers[trial.arm.name])

    return sorted((t for t in pending if t.name not in names), key=urgency, reverse=True)


def _outcome(future: Future[RunFolder], folder: RunFolder) -> Outcome:
    error = future.exception()
    if isinstance(error, LabError):
        folder.write_summary(Failure(message=str(error)))
    summary = (folder if isinstance(error, LabError) else future.result()).summary()
    assert summary, "a trial that ends leaves a summary"
    return summary
