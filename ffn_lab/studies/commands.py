"""`ablate`, `compare` and `report`: a study from its request to its results."""

import contextlib
from pathlib import Path

from ffn_lab.config.given import PathLike
from ffn_lab.errors import RunError
from ffn_lab.records.answers import RunReport
from ffn_lab.records.folders import RunFolder, StudyFolder
from ffn_lab.records.results import Results
from ffn_lab.records.run import SplitName, split_name
from ffn_lab.records.study import DryRun, Plan
from ffn_lab.report import run_report, study_plan, study_report
from ffn_lab.studies import loop, results
from ffn_lab.studies.executors import Executor
from ffn_lab.studies.executors.local import LocalExecutor
from ffn_lab.studies.executors.worker import Launch
from ffn_lab.studies.request import Request
from ffn_lab.studies.trials import next_trials, status, trials_of
from ffn_lab.system.console import say


def run(request: Request) -> Results | DryRun:
    launch = Launch(tuple(request.plugins), request.offline)
    with contextlib.closing(LocalExecutor(launch)) as executor:
        return _resume(request, executor) if request.resume else _start(request, executor)


def report(path: PathLike, split: str | None) -> Results | RunReport:
    if Path(path, StudyFolder.MARKER).expanduser().exists():
        return _report(StudyFolder.existing(path), split_name(split) if split else None)
    return run_report.write(RunFolder.existing(path))


def _start(request: Request, executor: LocalExecutor) -> Results | DryRun:
    study = request.new_study()
    folder = StudyFolder.new(request.workdir, study.name)
    say(f"Planning {len(study.arms)} arms...")
    proposal = executor.propose(study, request.command(folder), request.jobs)
    shown = study_plan.show(proposal)
    if request.dry_run:
        return shown
    with folder.locked():
        folder.check_unused()
        folder.begin(proposal.plan)
        return _complete(proposal.plan, folder, executor, None)


def _resume(request: Request, executor: LocalExecutor) -> Results:
    folder = StudyFolder.to_resume(request.workdir)
    plan = request.resumed_plan(folder)
    with folder.locked():
        folder.write_plan(plan)
        reopen_failures(plan, folder)
        if next_trials(plan, folder.outcomes()):
            executor.survey(plan.arms[0].config.runtime, request.jobs)
        return _complete(
            plan, folder, executor, split_name(request.split) if request.split else None
        )


def _complete(
    plan: Plan, folder: StudyFolder, executor: Executor, split: SplitName | None
) -> Results:
    say(f"Folder: {folder.path}")
    loop.run(plan, folder, executor)
    gathered = _report(folder, split)
    if all(trial.status == "failed" for arm in gathered.arms for trial in arm.trials):
        raise RunError("Every trial failed. Fix the cause above, then add --resume.")
    return gathered


def _report(folder: StudyFolder, split: SplitName | None) -> Results:
    gathered = results.gather(folder, split)
    study_report.write(folder, gathered)
    study_report.show(gathered)
    return gathered


def reopen_failures(plan: Plan, folder: StudyFolder) -> None:
    """Let failed trials run again. A search stays closed once a seed has used its choice."""
    outcomes = folder.outcomes()
    for arm in plan.arms:
        trials = trials_of(plan, arm, outcomes)
        is_used = any(folder.trial(trial.name).spec() for trial in trials.seeds)
        for trial in trials.seeds if is_used else trials.all:
            if status(trial, outcomes) == "failed":
                folder.trial(trial.name).forget_summary()
