"""The executor: it plans on this machine, and keeps the cluster's nodes filled with workers."""

import math
from concurrent.futures import Future
from dataclasses import replace

from ffn_lab.config import Config, RuntimeConfig
from ffn_lab.errors import either
from ffn_lab.records.folders import RunFolder
from ffn_lab.records.study import Machine, Plan, Proposal, Trial
from ffn_lab.studies.definition import Study
from ffn_lab.studies.executors import Waiting, worker
from ffn_lab.studies.executors.process import Process
from ffn_lab.studies.executors.remote import inputs, roster
from ffn_lab.studies.executors.remote.crew import Crew
from ffn_lab.studies.executors.remote.placement import Layout
from ffn_lab.studies.executors.worker import Launch
from ffn_lab.system.plugins import Part

_POINTS_OF_A_SEARCH = 3


class RayExecutor:
    """It needs a connection to Ray for as long as it lives."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._planner = launch, Process()
        self._crew: Crew | None = None

    @property
    def jobs(self) -> int:
        return self._crew.refresh() if self._crew else 0

    def registered(self) -> list[Part]:
        return self._planner.call(worker.registered, self._launch).result()

    def propose(self, study: Study, command: list[str], jobs: int | None) -> Proposal:
        """The plan is made here, on the CPU, so that it names this machine's files."""
        crew = self._gather(study, jobs)
        runtime = study.arms[0].config.runtime
        runtime = runtime.model_copy(
            update={"threads": crew.layout.threads, "replicas": runtime.replicas or 1}
        )
        on_cpu = runtime.model_copy(update={"device": "cpu"})
        here = replace(
            study, arms=tuple(replace(a, config=_on(a.config, on_cpu)) for a in study.arms)
        )
        proposal = self._planner.call(worker.propose, self._launch, here, command, 1).result()
        self._planner.end()
        arms = [a.model_copy(update={"config": _on(a.config, runtime)}) for a in proposal.plan.arms]
        plan = proposal.plan.model_copy(update={"arms": arms})
        found = crew.begin(plan)
        pace = min(own.pace for own in found.values())
        arms = [arm.model_copy(update={"trial_seconds": arm.trial_seconds * pace}) for arm in arms]
        kinds = either(sorted({own.device for own in found.values()}), "and")
        return Proposal(
            plan=plan.model_copy(update={"arms": arms}),
            machine=crew.machine(),
            device=f"{kinds} on {len(found)} node(s) of the Ray cluster",
            overview=proposal.overview,
        )

    def survey(self, plan: Plan, jobs: int | None) -> Machine:
        self._planner.end()
        crew = self._gather(plan, jobs)
        crew.begin(plan)
        return crew.machine()

    def start(self, waiting: Waiting) -> tuple[Trial, Future[RunFolder]] | None:
        return self._crew.start(waiting) if self._crew else None

    def close(self) -> None:
        self._planner.interrupt()
        self._planner.end()
        self._dismiss()

    def _dismiss(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.close()

    def _gather(self, study: Study | Plan, jobs: int | None) -> Crew:
        self._dismiss()  # Those for a grown study's plan. Its stored settings may differ.
        configs, is_new = [arm.config for arm in study.arms], isinstance(study, Study)
        layout = Layout.of(roster.alive(), configs[0].runtime, jobs, is_new=is_new)
        # More workers than trials that can run at once would only keep others from the cluster.
        seeds = max(look.seeds for look in study.looks) * (configs[0].data.folds or 1)
        most = min(jobs or math.inf, len(configs) * max(_POINTS_OF_A_SEARCH, seeds))
        nodes = roster.Roster(layout.capacity, inputs.fingerprints(configs))
        self._crew = Crew(self._launch, nodes, layout, int(most))
        self._crew.refresh()
        return self._crew


def _on(config: Config, runtime: RuntimeConfig) -> Config:
    return config.model_copy(update={"runtime": runtime})
