"""What runs inside a worker process. Only these functions load TensorFlow for a study."""

import contextlib
import functools
import gc
import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import tqdm

from ffn_lab.backend import startup
from ffn_lab.config import RuntimeConfig
from ffn_lab.config.given import PathLike
from ffn_lab.errors import InputError, LabError, RunError, first_line
from ffn_lab.store.study import ArmPlan, Machine, Plan, Proposal, Speeds, Stamp
from ffn_lab.studies.define.definition import Study
from ffn_lab.studies.run import reuse
from ffn_lab.studies.run.executors import Group
from ffn_lab.studies.run.grouping import Grouping
from ffn_lab.system import environment, plugins

if TYPE_CHECKING:
    from ffn_lab.tools.session import Session

_SECONDS_AFTER_THE_STUDY = 5  # For a trial to save, once its study has died.
# A compiled step goes on computing what its plug-ins did when they were checked.
_TRACED: set[tuple[str, int]] = set()


@dataclass(frozen=True)
class Launch:
    """What every worker of a study needs."""

    plugins: tuple[PathLike, ...]
    together: int | None = None  # The size of a group, if the user has chosen it.


@dataclass(frozen=True)
class Fitness:
    """What a worker on another machine finds, when it looks at a plan."""

    node: str
    device: str
    build: str
    precision: str  # What `auto` means there.
    pace: float = 1.0  # A trial's time there, over the plan's estimate.
    cautions: tuple[str, ...] = ()
    misfit: str | None = None  # Why it cannot hold the largest model.
    groups: dict[str, Grouping] = field(default_factory=dict)


def begin(study: int) -> None:
    """The first thing that a new process does. `study` is the id of the one that started it."""
    startup.claim_process()
    os.setsid()  # Ctrl-C reaches the study alone, which then stops its workers.
    os.dup2(2, 1)  # Whatever a plug-in prints must stay out of --json's output.
    # PyTorch's export makes a progress bar, whose usual lock would outlive a worker that is killed.
    tqdm.tqdm.set_lock(threading.RLock())
    threading.Thread(target=_end_with, args=(study,), daemon=True).start()


def registered(launch: Launch) -> list[plugins.Part]:
    with _working(launch):
        return plugins.registered(launch.plugins)


def renew(launch: Launch, plan: Plan, runtime: RuntimeConfig) -> Plan:
    with _working(launch):
        from ffn_lab.studies.define import unchanged

        return unchanged.renewed(plan, _session(launch, runtime), launch.plugins)


def survey(launch: Launch, plan: Plan, jobs: int | None) -> Machine:
    with _working(launch):
        from ffn_lab.studies.define import planner

        return planner.machine(plan.arms[0].config.runtime, jobs)


def groups(launch: Launch, plan: Plan, sharing: int) -> dict[str, Grouping]:
    """For each arm, when so many workers are `sharing` a device."""
    with _working(launch):
        return _groups(launch, plan, sharing)


def examine(launch: Launch, plan: Plan, sharing: int) -> Fitness:
    """For a plan that was made on another machine. Its data must be the same."""
    with _working(launch):
        from ffn_lab.studies.define import digests, planner, unchanged

        for arm in plan.arms:
            unchanged.check_inputs(arm, _session(launch, plan.arms[0].config.runtime))
        arm = max(plan.arms, key=lambda arm: arm.params or 0)
        session = _session(launch, arm.config.runtime)
        devices, node = session.cluster.devices, socket.gethostname()
        cautions = tuple(f"On the node {node}: {caution}" for caution in devices.cautions)
        found = Fitness(node, devices.model, digests.build(arm.config.runtime), devices.precision)
        try:
            pace, groups = planner.pace(arm, session), _groups(launch, plan, sharing)
            return replace(found, pace=pace, cautions=cautions, groups=groups)
        except InputError as error:
            return replace(found, misfit=f"On the node {node}: {error}")


def propose(launch: Launch, study: Study, command: list[str], jobs: int | None) -> Proposal:
    with _working(launch):
        from ffn_lab.studies.define import planner

        start = functools.partial(_session, launch)
        return planner.propose(study, command, jobs, launch.plugins, start)


def compile_ahead(launch: Launch, arm: ArmPlan, size: int) -> None:
    with _working(launch):
        from ffn_lab.tools import groups, train

        session = _session(launch, arm.config.runtime)
        _check_plugins(launch, arm, (arm.name, 0), session)
        groups.compile_ahead(train.prepare(session, arm.config), size)


def run_group(launch: Launch, group: Group, size: int) -> None:
    """Diverging is a result like any other, and the trial's summary says so."""
    with _working(launch):
        from ffn_lab.studies.define import digests, unchanged
        from ffn_lab.tools import groups, train

        first, folders = group[0][0], [folder for _, folder in group]
        runtime = first.arm.config.runtime
        session = _session(launch, runtime)
        unchanged.check_trial(first, session)  # The others have the same arm and the same data.
        _check_plugins(launch, first.arm, first.compiled_as, session)
        build, node, device = digests.build(runtime), socket.gethostname(), session.cluster.devices
        for trial, folder in group:
            identity = reuse.identity(trial)
            folder.write_stamp(
                Stamp(identity=identity, build=build, node=node, device=device.model)
            )
        with session.cluster.explaining_failures():
            runs = [train.prepare(session, trial.config()) for trial, _ in group]
            groups.execute(runs, folders, size)
        gc.collect()  # A Keras model is full of cycles, and its weights are outside Python's count.


def speeds(launch: Launch, arms: Sequence[ArmPlan]) -> Speeds:
    with _working(launch):
        from ffn_lab.tools import speeds, train
        from ffn_lab.tools.network import Network

        session = _session(launch, arms[0].config.runtime)
        with session.cluster.explaining_failures():
            for arm in arms:
                _check_plugins(launch, arm, (arm.name, 0), session)
            runs = {arm.name: train.prepare(session, arm.config) for arm in arms}
            networks = {name: run for name, run in runs.items() if isinstance(run, Network)}
            return speeds.of(networks)


def _groups(launch: Launch, plan: Plan, sharing: int) -> dict[str, Grouping]:
    from ffn_lab.tools import groups, train

    if launch.together == 1:
        return {}
    found = {}
    for arm in plan.arms:
        run = train.prepare(_session(launch, arm.config.runtime), arm.config)
        scouting = len(arm.learning_rates) * len(arm.weight_decays)
        at_once = max(scouting, arm.first_points * plan.least_seeds)
        work = groups.Workload(at_once, plan.first_trials(arm) * arm.trial_seconds, sharing)
        found[arm.name] = Grouping(*groups.choose(run, launch.together, work))
    return found


def _check_plugins(
    launch: Launch, arm: ArmPlan, compiled_as: tuple[str, int], session: "Session"
) -> None:
    from ffn_lab.studies.define import unchanged

    if compiled_as not in _TRACED:
        unchanged.check_plugins(arm, session, launch.plugins)
        _TRACED.add(compiled_as)


@functools.cache
def _session(launch: Launch, runtime: RuntimeConfig) -> "Session":
    from ffn_lab.tools.session import Session
    from ffn_lab.training import cluster

    return Session(cluster.start(runtime, quiet=True))


@functools.cache
def _load(launch: Launch) -> None:
    _TRACED.clear()
    startup.load_tensorflow(launch.plugins)
    from ffn_lab.studies.define import digests

    digests.code()  # Before the files can change under it.


@contextlib.contextmanager
def _working(launch: Launch) -> Iterator[None]:
    """Only the lab's own errors leave, since unpickling another might import TensorFlow."""
    try:
        _load(launch)
        yield
    except LabError:
        raise
    except (Exception, SystemExit) as error:
        if environment.is_set("FFN_LAB_VERBOSE"):
            traceback.print_exc()
        raise RunError(f"{type(error).__name__}: {first_line(error)}.") from None


def _end_with(study: int) -> None:
    while os.getppid() == study:
        time.sleep(0.25)
    signal.alarm(_SECONDS_AFTER_THE_STUDY)  # It ends the process, whatever that is doing.
    os.kill(os.getpid(), signal.SIGTERM)
