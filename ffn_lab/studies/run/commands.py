"""The commands that run a study, from its request to its results, and `report`."""

import contextlib
import itertools
import shutil
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ffn_lab.config.given import PathLike
from ffn_lab.config.kinds import names_fineweb
from ffn_lab.config.settings import EARLIER_RULES
from ffn_lab.errors import InputError, InterruptError, LabError, RunError
from ffn_lab.report import run_report, study_plan, study_report, trial_tables
from ffn_lab.store.answers import RunReport
from ffn_lab.store.folders import RunFolder, StudyFolder, challengers_in
from ffn_lab.store.results import Results
from ffn_lab.store.run import SPLITS, SplitName, Summary, split_name
from ffn_lab.store.study import DryRun, Machine, Plan, Proposal, Speeds
from ffn_lab.studies import ladders, study_file
from ffn_lab.studies.challenge import OnALadder
from ffn_lab.studies.decide import observed, results
from ffn_lab.studies.decide.state import StudyState, failures, is_complete, next_trials
from ffn_lab.studies.request import Request
from ffn_lab.studies.run import loop, resuming, reuse, sources
from ffn_lab.studies.run.executors import Executor
from ffn_lab.studies.run.executors.launch import Launch
from ffn_lab.studies.run.executors.local import LocalExecutor
from ffn_lab.studies.run.executors.process import Process
from ffn_lab.studies.run.executors.remote import connection
from ffn_lab.studies.run.watching import LiveReport
from ffn_lab.studies.spec import StudySpec
from ffn_lab.system.console import counted, duration, in_bytes, say, warn
from ffn_lab.system.resuming import advised, command

_SEEDS_APART = 10_000  # Beyond those of the scouting and the screening too.
_OTHER_CODE = (
    "The lab's code or a library has changed since this study began, so all of its trials start "
    "again."
)


@dataclass(frozen=True)
class _Study:
    """A worker plans it, because TensorFlow in this process would take the trials' GPU memory."""

    request: Request
    planner: Process
    executor: Executor

    def start(self) -> Results | DryRun:
        request, spec = self.request, self.request.spec()
        folder = StudyFolder.new(request.workdir, spec.name)
        others = reuse.place(request.reuse, folder)
        spec, words, cautions = _with_fresh_seeds(spec, {folder.path.absolute().parent, others})
        proposal = self._outline(spec)
        if proposal.needs:  # Its plan is shown, and has to fit, before the download.
            if request.ray is not None:
                warn("These times are those of this machine's CPU, not the cluster's.")
            shown = study_plan.show(proposal, {})
            if request.dry_run:
                return shown
            _check_room(shown, folder)
        # A dry run needs the plug-ins' graphs only to count the trials that it would reuse.
        with_graphs = not request.dry_run or any(reuse.stamps(others))
        proposal = self.planner.call("with_data", proposal, with_graphs).result()
        imported = self._imported()
        machine = self.executor.set_up(proposal.plan)
        written = study_file.content(request.file) if request.file else {}
        words = request.command(proposal.plan, sources.places(imported)) + words
        origin = {"command": words, "written": written}
        cautions += _earlier_challengers(spec, proposal.plan, folder.path.absolute().parent)
        origin["data_cautions"] = proposal.plan.data_cautions + cautions
        plan = machine.fitted(proposal.plan).model_copy(update=origin)
        if any(a.computation and a.config.train.precision == "auto" for a in proposal.plan.arms):
            # A plug-in's graph depends on the precision, which only the cluster could tell.
            plan = self.planner.call("recorded", plan, True).result()
            self.planner.close()
        ledger = reuse.Ledger(folder, machine.builds, others)
        proposal = proposal.model_copy(update={"plan": plan, "machine": machine})
        shown = study_plan.show(proposal, loop.reusable(plan, ledger, {}))
        if request.dry_run:
            return shown
        _check_room(shown, folder)
        with folder.locked():
            folder.check_unused()
            folder.write_plan(plan)
            sources.keep(folder, imported)
            return self._complete(plan, folder, ledger, has_work=True)

    def resume(self) -> Results | DryRun:
        request, folder = self.request, StudyFolder.to_resume(self.request.workdir)
        others = reuse.place(request.reuse, folder)
        with contextlib.nullcontext() if request.dry_run else folder.locked():
            stored = folder.plan()
            if not request.continues(stored):
                raise InputError(
                    f"--resume continues {stored.name} as it began. Leave out the parts and their "
                    f"settings, or start a new {request.name}."
                )
            plan, grown = resuming.amended(stored, folder, request)
            if grown:
                larger = self.planner.call("with_data", self._outline(grown), True)
                plan = resuming.with_arms(plan, larger.result().plan)
            seen = observed.in_study(folder, plan.metric)
            failed = failures(plan, seen)
            has_work = not plan.earlier_method and bool(failed or next_trials(plan, seen))
            machine = Machine(jobs=1, threads=1, gpus=0, builds=frozenset())
            if has_work or plan.arms != stored.arms or any(arm.computation for arm in plan.arms):
                renewed = self.planner.call("renew", plan).result()
            imported = self._imported() if has_work else {}
            if has_work:  # A finished study keeps its trials, whatever the code.
                plan, machine = renewed, self.executor.set_up(renewed)
            # A verdict on the trials of two versions might only tell those versions apart.
            starts_again = has_work and _code_of(stored) != _code_of(plan)
            if request.dry_run:
                ledger = reuse.Ledger(folder, machine.builds, others if has_work else None)
                return _what_is_left(plan, folder, machine.jobs, ledger, has_work, starts_again)
            if starts_again and (earlier := reuse.set_aside(folder)):
                say(f"{_OTHER_CODE} The study as it stood is kept in {earlier}.")
            folder.write_plan(plan)
            sources.keep(folder, imported)
            if plan.earlier_method:
                return reported(folder, split_name(request.split) if request.split else None)
            for name in failed:
                folder.trial(name).forget_summary()
            ledger = reuse.Ledger(folder, machine.builds, others if has_work else None)
            return self._complete(plan, folder, ledger, has_work=has_work)

    def _imported(self) -> sources.Imported:
        found = self.planner.call("imported").result() if self.request.plugins else {}
        kept = {str(file): found[str(file)] for file in self.request.plugins}
        return kept | {str(file): [] for file in self.request.settings_files}

    def _outline(self, spec: StudySpec) -> Proposal:
        arms = spec.models()
        if spec.ladder and arms[0].config.model.window and not arms[0].config.data.dataset:
            name = self.request.name
            say(f"There is no --dataset, so the {name} uses the default text, Tiny Shakespeare.")
        say(f"Planning {len(arms)} models...")
        runtime = arms[0].config.runtime
        runtime = self.executor.expect(runtime, is_dry=self.request.dry_run)
        outline = self.planner.call("outline", spec, runtime).result()
        if not names_fineweb(outline.plan.arms[0].config.data.dataset):
            self.executor.compile_ahead(outline.plan.arms, outline.machine)
        outline = self.planner.call("timed", outline, spec.hours).result()
        if spec.hours and (seconds := outline.longest_seconds) > 3600 * spec.hours:
            refusal = (
                f"Even the smallest size may take {duration(seconds)} on this machine, which is "
                f"more than --hours={spec.hours:g}. Use a GPU, more hours, or the small ladder."
            )
            if not self.request.dry_run:
                raise InputError(refusal)
            warn(refusal)
        return outline

    def _complete(
        self, plan: Plan, folder: StudyFolder, ledger: reuse.Ledger, *, has_work: bool
    ) -> Results:
        say(f"Folder: {folder.path}")
        request, words = self.request, words_to_resume(self.request)
        with (
            advised(folder.path, request.plugins, *words),
            contextlib.closing(LiveReport(folder)) as live,
            contextlib.closing(self.executor),
        ):
            loop.run(plan, folder, self.executor, ledger, live.rewrite)
            live.close()
            lacks_times = plan.ladder and not folder.speeds().rounds
            if lacks_times or (has_work and (plan.ladder or plan.challengers)):
                _time_in_turns(plan, folder, self.executor)
        shown = split_name(request.split) if request.split else plan.split
        for split in set(SPLITS) - {shown}:  # No report is left to describe fewer trials.
            if split == plan.split or (folder.path / split / "results.json").exists():
                study_report.write(_reports(folder, split), results.gather(folder, split))
        gathered = reported(folder, shown)
        if not is_complete(plan, observed.in_study(folder, plan.metric)):
            advice = (
                f"Fix the cause above, then run: {command(folder.path, request.plugins, *words)}"
            )
            if all(outcome.status == "failed" for outcome in folder.outcomes().values()):
                raise RunError(f"Every trial failed. {advice}")
            warn(f"Some trials could not run. {advice}")
        return gathered


def run(request: Request) -> Results | DryRun:
    with _begun(request) as study:
        return study.resume() if request.resume else study.start()


def report(path: PathLike, split: str | None) -> Results | RunReport:
    if Path(path, StudyFolder.MARKER).expanduser().exists():
        return reported(StudyFolder.existing(path), split_name(split) if split else None)
    return run_report.write(RunFolder.existing(path))


def reported(folder: StudyFolder, split: SplitName | None) -> Results:
    gathered = results.gather(folder, split)
    path = _reports(folder, gathered.split)
    # The report that this one replaces may be of another split, and is then kept under its name.
    if path == folder.path and (other := folder.reported_split()) and other != gathered.split:
        study_report.write(_reports(folder, other), results.gather(folder, other))
    trial_tables.write(folder)
    study_report.show(path, gathered, study_report.write(path, gathered))
    return gathered


def words_to_resume(request: Request) -> list[str]:
    words = [request.name, *([f"--reuse={request.reuse}"] if request.reuse is not None else [])]
    words += [f"--together={request.together}"] if request.together != "auto" else []
    words += [f"--ray={request.ray}"] if request.ray else []
    return words + ([f"--jobs={request.jobs}"] if request.ray and request.jobs else [])


@contextlib.contextmanager
def _begun(request: Request) -> Iterator[_Study]:
    rules = request.everything.get(EARLIER_RULES, ())
    if request.resume:
        arms = StudyFolder.to_resume(request.workdir).plan().arms
        rules = sorted({rule for arm in arms for rule in arm.config.model.earlier_rules})
    launch = Launch(
        plugins=tuple(request.plugins),
        together=None if request.together == "auto" else int(request.together),
        jobs=request.jobs,
        earlier_rules=tuple(rules),  # type: ignore[arg-type]
        is_for_a_cluster=request.ray is not None,
    )
    with contextlib.ExitStack() as stack:
        planner = stack.enter_context(contextlib.closing(Process(launch)))
        if request.ray is None:
            executor: Executor = LocalExecutor(planner)
        else:
            stack.enter_context(connection.connected(connection.checked(request.ray)))
            from ffn_lab.studies.run.executors.remote.executor import RayExecutor  # It imports Ray.

            executor = RayExecutor(planner)
        if isinstance(request, OnALadder) and request.plugins:
            request = request.knowing(planner.call("registered").result())
        yield _Study(request, planner, stack.enter_context(contextlib.closing(executor)))


def _check_room(planned: DryRun, folder: StudyFolder) -> None:
    place = next(path for path in (folder.path / "_").absolute().parents if path.exists())
    if planned.disk_bytes > (free := shutil.disk_usage(place).free):
        raise InputError(
            f"The study needs about {in_bytes(planned.disk_bytes)} of disk, and {place} has "
            f"{in_bytes(free)} free. Make room, or give a --workdir on another disk."
        )


def _with_fresh_seeds(
    spec: StudySpec, places: set[Path | None]
) -> tuple[StudySpec, list[str], list[str]]:
    """A finalist may have been entered for its luck in an earlier study, so those seeds are spent.

    With the spec come the flag that repeats its seed, and a caution if the user has chosen it.
    """
    used = {seed for place in places for seed in reuse.seeds(place)} if spec.challengers[1:] else ()

    def is_spent(first: int) -> bool:
        starts = {first + ladders.of(spec).seed_offset(rung) for rung in spec.rungs} or {first}
        return any((seed - at) % 2**31 < spec.rounds[-1].seeds for seed in used for at in starts)

    if not is_spent(first := spec.models()[0].config.seed):
        return spec, [], []
    if "seed" in spec.base:
        caution = (
            f"An earlier study in this folder has used the seeds from {first} on. If a block was "
            "entered because of it, a false winner is likelier than 5%. Leave out --seed."
        )
        return spec, [], [caution]
    fresh = next(n for n in itertools.count(_SEEDS_APART, _SEEDS_APART) if not is_spent(n))
    say(
        f"Earlier studies in this folder have used the usual seeds, so this one has --seed={fresh}."
    )
    return spec.changed(base=spec.base | {"seed": fresh}), [f"--set=seed={fresh}"], []


def _earlier_challengers(spec: StudySpec, plan: Plan, place: Path) -> list[str]:
    """Each challenge has its own 5%, so ideas that are tried one at a time add up their luck."""
    if len(plan.challengers) != 1:
        return []
    fresh = spec.models()[0].config.seed + _SEEDS_APART
    others = len(reuse.challengers(place) - challengers_in(plan.as_json()))
    caution = (
        f"The folder of this study has seen {counted(others, 'other challenger')}. The more you "
        f"try, the likelier one wins by luck. To confirm a winner, run it with --seed={fresh}."
    )
    return [caution] if others else []


def _code_of(plan: Plan) -> set[str]:
    return {arm.code_digest for arm in plan.arms}


def _what_is_left(
    plan: Plan, folder: StudyFolder, jobs: int, ledger: reuse.Ledger, has_work: bool, anew: bool
) -> DryRun:
    """The time of a trial is that of the arm's own so far, where it has any."""
    if anew:
        say(_OTHER_CODE)
    ended = {} if anew else {n: s for n, s in folder.outcomes().items() if isinstance(s, Summary)}
    seen = {name: observed.of(folder.trial(name), s, plan.metric) for name, s in ended.items()}
    loop.reusable(plan, ledger, seen)
    state, arms = StudyState(plan, seen), []
    for arm in plan.arms:
        own = (s for name, s in ended.items() if name.startswith(f"{arm.folder}/"))
        if times := [(s.seconds, s.setup_seconds, s.together) for s in own if s.setup_seconds]:
            measured = {
                "trial_seconds": statistics.median(seconds + setup for seconds, setup, _ in times),
                "setup_seconds": max(setup * group for _, setup, group in times),  # It compiled.
            }
            arm = arm.model_copy(update=measured)
        arms.append(arm)
    left = state.trials_left() if has_work else Counter[str]()
    most = left + state.trials_in_later_rounds() if has_work else left
    return study_plan.show_rest(plan.model_copy(update={"arms": arms}), jobs, left, most)


def _time_in_turns(plan: Plan, folder: StudyFolder, executor: Executor) -> None:
    """The trials' own times come from other loads, other groups and even other studies."""
    left = StudyState(plan, observed.in_study(folder, plan.metric)).plan.arms
    arms = [arm for arm in left if arm.rung and not arm.condition]
    arms = [arm for arm in arms if not arm.config.model.is_trees]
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


def _reports(folder: StudyFolder, split: SplitName) -> Path:
    """Those on another split than the study's own go into a folder of that split's name."""
    return folder.path if split == folder.plan().split else folder.path / split
