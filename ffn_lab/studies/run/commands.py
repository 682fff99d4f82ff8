"""The commands that run a study, from its request to its results, and `report`."""

import contextlib
import itertools
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ffn_lab.config.given import PathLike
from ffn_lab.config.kinds import names_fineweb
from ffn_lab.errors import InputError, InterruptError, LabError, RunError
from ffn_lab.report import run_report, study_plan, study_report
from ffn_lab.store.answers import RunReport
from ffn_lab.store.folders import RunFolder, StudyFolder
from ffn_lab.store.results import Results
from ffn_lab.store.run import SPLITS, SplitName, split_name
from ffn_lab.store.study import DryRun, Plan, Proposal, Speeds
from ffn_lab.studies.decide import observed, results
from ffn_lab.studies.decide.state import StudyState, failures, next_trials
from ffn_lab.studies.define.challenge import OnALadder
from ffn_lab.studies.define.request import Request
from ffn_lab.studies.define.sizes import ladders
from ffn_lab.studies.run import grouping, loop, resuming, reuse
from ffn_lab.studies.run.executors import Executor
from ffn_lab.studies.run.executors.local import LocalExecutor
from ffn_lab.studies.run.executors.remote import connection
from ffn_lab.studies.run.executors.worker import Launch
from ffn_lab.system import plugins
from ffn_lab.system.console import duration, in_bytes, say, warn
from ffn_lab.system.resuming import advised, command


def run(request: Request) -> Results | DryRun:
    with _executor(request) as executor:
        if isinstance(request, OnALadder) and request.plugins:
            plugins.fingerprints(request.plugins)  # A missing file needs no worker to refuse it.
            request = request.knowing(executor.registered())
        return _resume(request, executor) if request.resume else _start(request, executor)


def report(path: PathLike, split: str | None) -> Results | RunReport:
    if Path(path, StudyFolder.MARKER).expanduser().exists():
        return reported(StudyFolder.existing(path), split_name(split) if split else None)
    return run_report.write(RunFolder.existing(path))


@contextlib.contextmanager
def _executor(request: Request) -> Iterator[Executor]:
    launch = Launch(tuple(request.plugins), grouping.asked(request.together))
    with contextlib.ExitStack() as stack:
        if request.ray is None:
            yield stack.enter_context(contextlib.closing(LocalExecutor(launch)))
        else:
            stack.enter_context(connection.connected(connection.checked(request.ray)))
            from ffn_lab.studies.run.executors.remote.executor import RayExecutor  # It imports Ray.

            yield stack.enter_context(contextlib.closing(RayExecutor(launch)))


def _start(request: Request, executor: Executor) -> Results | DryRun:
    study = request.new_study()
    folder = StudyFolder.new(request.workdir, study.name)
    others = reuse.place(request.reuse, folder)
    config = study.arms[0].config
    if isinstance(request, OnALadder) and config.model.window and not config.data.dataset:
        say(
            f"There is no --dataset, so the {request.name} uses the default text, Tiny Shakespeare."
        )
    say(f"Planning {len(study.arms)} models...")
    is_fetched = names_fineweb(config.data.dataset)
    if isinstance(request, OnALadder) and (request.hours or is_fetched):
        outline = _outline(
            request, executor.propose(replace(study, is_outline=True), [], request.jobs)
        )
        if is_fetched:  # Its plan is shown, and has to fit, before the download.
            shown = study_plan.show(outline, {})
            if request.dry_run:
                return shown
            _check_room(shown, folder)
        request = request.up_to(outline.plan) if request.hours else request
        study = request.new_study()
    proposal = executor.propose(study, request.command(folder), request.jobs)
    ledger = reuse.Ledger(folder, proposal.machine.builds, others)
    shown = study_plan.show(proposal, loop.reusable(proposal.plan, ledger))
    for line in grouping.lines(executor.groups):
        say(line)
    if request.dry_run:
        return shown
    _check_room(shown, folder)
    with folder.locked():
        folder.check_unused()
        folder.write_plan(proposal.plan)
        return _complete(request, proposal.plan, folder, executor, ledger)


def _outline(request: OnALadder, outline: Proposal) -> Proposal:
    """With only the sizes that the hours allow."""
    if request.ray is not None:
        warn("The times of this first plan are those of this machine's CPU, not the cluster's.")
    if not request.hours:
        return outline
    plan = ladders.within(outline.plan, request.hours, outline.machine.jobs)
    if (seconds := plan.longest_seconds(outline.machine.jobs, {})) > 3600 * request.hours:
        refusal = (
            f"Even the smallest size may take {duration(seconds)} on this machine, which is more "
            f"than --hours={request.hours:g}. Use a GPU, more hours, or the small ladder."
        )
        if not request.dry_run:
            raise InputError(refusal)
        warn(refusal)
    return outline.model_copy(update={"plan": plan})


def _check_room(planned: DryRun, folder: StudyFolder) -> None:
    place = next(path for path in (folder.path / "_").absolute().parents if path.exists())
    if planned.disk_bytes > (free := shutil.disk_usage(place).free):
        raise InputError(
            f"The study needs about {in_bytes(planned.disk_bytes)} of disk, and {place} has "
            f"{in_bytes(free)} free. Make room, or give a --workdir on another disk."
        )


def _resume(request: Request, executor: Executor) -> Results:
    folder = StudyFolder.to_resume(request.workdir)
    others = reuse.place(request.reuse, folder)
    with folder.locked():
        stored = folder.plan()
        if isinstance(request, OnALadder) and not request.continues(stored):
            raise InputError(
                f"--resume continues {stored.name} as it began. Leave out the blocks and their "
                f"settings, or start a new {request.name}."
            )
        plan, grown = resuming.amended(stored, folder, request)
        if grown:
            plan = resuming.with_arms(
                plan, executor.propose(grown, plan.command, request.jobs).plan
            )
        seen = observed.in_study(folder, plan.metric)
        failed = failures(plan, seen)
        has_work = failed or next_trials(plan, seen)
        builds = frozenset[str]()
        if has_work:
            plan = executor.renew(plan)
            builds = executor.survey(plan, request.jobs).builds
            _keep_to_one_code(folder, stored, plan)
        elif plan.arms != stored.arms or any(arm.computation for arm in plan.arms):
            executor.renew(plan)  # For its checks. A finished study keeps its trials.
        folder.write_plan(plan)
        for name in failed:
            folder.trial(name).forget_summary()
        ledger = reuse.Ledger(folder, builds, others if has_work else None)
        return _complete(request, plan, folder, executor, ledger, has_work=bool(has_work))


def _keep_to_one_code(folder: StudyFolder, stored: Plan, plan: Plan) -> None:
    """A verdict on the trials of two versions might only tell those versions apart."""
    is_same = {arm.code_digest for arm in stored.arms} == {arm.code_digest for arm in plan.arms}
    if not is_same and (earlier := reuse.set_aside(folder)):
        say(
            "The lab's code or a library has changed since this study began, so all of its trials "
            f"start again. The study as it stood is kept in {earlier}."
        )


def _complete(
    request: Request,
    plan: Plan,
    folder: StudyFolder,
    executor: Executor,
    ledger: reuse.Ledger,
    *,
    has_work: bool = True,
) -> Results:
    say(f"Folder: {folder.path}")
    words = words_to_resume(request)
    with advised(folder.path, request.plugins, *words):
        loop.run(plan, folder, executor, ledger)
        lacks_times = plan.ladder and not folder.speeds().rounds
        if lacks_times or (has_work and (plan.ladder or plan.challengers)):
            _time_in_turns(plan, folder, executor)
    shown = split_name(request.split) if request.split else plan.split
    for split in SPLITS:  # No report is left to describe fewer trials than the others.
        if split != shown and (
            split == plan.split or (folder.path / split / "results.json").exists()
        ):
            study_report.write(_reports(folder, split), results.gather(folder, split))
    gathered = reported(folder, shown)
    if gathered.status == "incomplete":
        advice = f"Fix the cause above, then run: {command(folder.path, request.plugins, *words)}"
        if all(outcome.status == "failed" for outcome in folder.outcomes().values()):
            raise RunError(f"Every trial failed. {advice}")
        warn(f"Some trials could not run. {advice}")
    return gathered


def words_to_resume(request: Request) -> list[str]:
    words = [request.name]
    if request.reuse is not None:
        words.append(f"--reuse={request.reuse}")
    if (together := grouping.asked(request.together)) is not None:
        words.append(f"--together={together}")
    if request.ray is not None:
        words.append(f"--ray={request.ray}")
        if request.jobs:
            words.append(f"--jobs={request.jobs}")
    return words


def _time_in_turns(plan: Plan, folder: StudyFolder, executor: Executor) -> None:
    """The trials' own times come from other loads, other groups and even other studies."""
    left = StudyState(plan, observed.in_study(folder, plan.metric)).plan.arms
    arms = [arm for arm in left if arm.rung and arm.rung.times_longer == 1]
    say("Timing the blocks in turns...")
    try:
        sizes = itertools.groupby(arms, lambda arm: arm.rung and arm.rung.label)
        timed = [executor.speeds(list(of_size)) for _, of_size in sizes]
        if rounds := {name: times for each in timed for name, times in each.rounds.items()}:
            usual = {name: time for each in timed for name, time in each.step_seconds.items()}
            folder.write_speeds(Speeds(step_seconds=usual, rounds=rounds))
    except InterruptError:
        raise
    except LabError as error:
        warn(f"The blocks could not be timed side by side: {error}")


def reported(folder: StudyFolder, split: SplitName | None) -> Results:
    gathered = results.gather(folder, split)
    path = _reports(folder, gathered.split)
    # The report that this one replaces may be of another split, and is then kept under its name.
    if path == folder.path and (other := folder.reported_split()) and other != gathered.split:
        study_report.write(_reports(folder, other), results.gather(folder, other))
    study_report.write(path, gathered)
    study_report.show(path, gathered)
    return gathered


def _reports(folder: StudyFolder, split: SplitName) -> Path:
    """Those on another split than the study's own go into a folder of that split's name."""
    return folder.path if split == folder.plan().split else folder.path / split
