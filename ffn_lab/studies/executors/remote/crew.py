"""A study's workers on the cluster: started, checked, and replaced as nodes come and go."""

import itertools
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import ray

from ffn_lab.errors import InputError
from ffn_lab.records.files import WriteError
from ffn_lab.records.folders import RunFolder
from ffn_lab.records.study import Machine, Plan, Trial
from ffn_lab.studies.executors import Waiting, scheduling
from ffn_lab.studies.executors.remote import inputs
from ffn_lab.studies.executors.remote.actor import Actor
from ffn_lab.studies.executors.remote.placement import Layout, Node, Pairing
from ffn_lab.studies.executors.remote.roster import Roster
from ffn_lab.studies.executors.worker import Fitness, Launch
from ffn_lab.system.console import warn

_SECONDS_BETWEEN_CHECKS = 0.5
_FALSE_STARTS = 3  # How often a node's workers may die before they are ready.


class Crew:
    def __init__(self, launch: Launch, roster: Roster, layout: Layout, most: int) -> None:
        self.layout = layout
        self._launch, self._roster, self._most = launch, roster, most
        self._nodes: list[Node] = []
        self._actors: list[Actor] = []
        self._threads, self._pairing = ThreadPoolExecutor(4), Pairing()
        self._study: tuple[Any, Any] | None = None  # The plan and its parcel, in Ray's store.
        self._found: dict[Node, Fitness] = {}
        self._false_starts = Counter[Node]()
        self._checked, self._is_stalled = 0.0, False

    def begin(self, plan: Plan) -> dict[Node, Fitness]:
        """Return once each node that has given the study a worker has passed its checks."""
        self._study = ray.put(plan), ray.put(inputs.parcel(plan, self._launch.plugins))
        while True:
            self.refresh()
            placed = {actor.node for actor in self._actors if actor.placed.done()}
            if placed and placed <= self._found.keys():
                self._roster.has_begun = True
                return self._found
            if not (self._actors or self._roster.is_inspecting):
                raise InputError(
                    "No node of the cluster can run the trials, for the reasons above. Add one "
                    "that can, with `ray start --address=HOST:PORT`."
                )
            time.sleep(_SECONDS_BETWEEN_CHECKS / 4)

    def machine(self) -> Machine:
        return Machine(
            jobs=self.refresh(),
            threads=self.layout.threads,
            gpus=sum(node.gpus for node in self._found) if self.layout.gpus else 0,
            builds=frozenset(own.build for own in self._found.values()),
        )

    def refresh(self) -> int:
        """Follow the cluster's changes, and count the workers, with those that are starting."""
        if time.monotonic() - self._checked >= _SECONDS_BETWEEN_CHECKS:
            self._hear()
            self._fill()
            self._checked = time.monotonic()
        return min(self._most, len(self._actors))

    def start(self, waiting: Waiting) -> tuple[Trial, Future[RunFolder]] | None:
        # A worker that is starting counts already, or its seeds would go to another kind.
        known = {actor: actor.fitness or self._found.get(actor.node) for actor in self._actors}
        kinds = {actor: own.device for actor, own in known.items() if own}
        present = Counter(kinds.values())
        loads = {kind: self._pairing.load(kind, present) for kind in present}

        def allows(actor: Actor, trial: Trial, folder: RunFolder) -> bool:
            return self._pairing.allows(kinds[actor], trial, folder, present)

        ready = [actor for actor in kinds if actor.fitness and actor.node in self._nodes]
        ready.sort(key=lambda actor: loads[kinds[actor]])
        if not (found := scheduling.match(waiting, ready, allows)):
            return None
        actor, trial, folder = found
        self._pairing.started(kinds[actor], trial)
        return trial, actor.run(trial, folder)

    def close(self) -> None:
        """The running trials save, and come back as far as they have got."""
        try:
            for actor in self._actors:
                actor.interrupt()
            wait([a.work for a in self._actors if a.work], scheduling.SECONDS_TO_SAVE)
        finally:
            for actor in self._actors:
                actor.end()
            self._threads.shutdown()

    def _hear(self) -> None:
        """Act on what the workers have found out about their nodes."""
        deaths: dict[Node, BaseException] = {}
        for actor in self._actors:
            node, found = actor.node, actor.finding
            if isinstance(found, InputError | WriteError):
                self._roster.refuse(node, str(found))
            elif isinstance(found, BaseException):
                deaths[node], actor.is_lost = found, True
            elif problem := actor.complaint or (found and found.misfit):
                self._roster.leave_out(node, problem)
            elif found and node not in self._found:
                self._found[node] = found
                for caution in found.cautions:
                    warn(f"On the node {node.name}: {caution}")
        for node, error in deaths.items():
            self._false_starts[node] += 1
            if self._false_starts[node] >= _FALSE_STARTS:
                self._roster.leave_out(node, f"Its workers fail as they start. {error}")

    def _fill(self) -> None:
        nodes = self._nodes = self._roster.usable()
        if nodes:
            self.layout = self.layout.eased(nodes)
        for actor in list(self._actors):
            is_spare = actor.node not in nodes or actor.layout != self.layout
            if actor.is_idle and (is_spare or actor.is_lost):
                self._actors.remove(actor)
                actor.end()
        room = self._most - sum(not actor.is_queued for actor in self._actors)
        vacancies = self.layout.vacancies(nodes, Counter(actor.node for actor in self._actors))
        for node in itertools.islice(vacancies, max(0, room)):
            self._actors.append(Actor(node, self.layout, self._launch, self._threads))
        for actor in self._actors:
            if self._study and not actor.examination:
                actor.examine(*self._study)
        is_stalled = all(actor.is_queued for actor in self._actors)
        if is_stalled and not self._is_stalled and (self._actors or self._roster.has_begun):
            cause = "Other work may hold the GPUs or cores" if self._actors else "No node is left"
            warn(f"The study has no worker. {cause}. It waits until one can start, or for Ctrl-C.")
        self._is_stalled = is_stalled
