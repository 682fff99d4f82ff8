"""The study's end of one worker on a node."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import replace
from typing import Any, TypeVar

import ray

from ffn_lab.errors import LabError, RunError, first_line
from ffn_lab.records.files import WriteError
from ffn_lab.records.folders import RunFolder
from ffn_lab.records.study import Plan, Trial
from ffn_lab.studies.executors import LostError, scheduling, worker
from ffn_lab.studies.executors.remote import archives, roster
from ffn_lab.studies.executors.remote.host import Host
from ffn_lab.studies.executors.remote.placement import Layout, Node
from ffn_lab.studies.executors.worker import Fitness, Launch
from ffn_lab.system import startup

_SECONDS_TO_BE_PLACED = 20
_Result = TypeVar("_Result")
# The second thread takes `interrupt` while the first runs a trial.
_HOST: Any = ray.remote(max_concurrency=2)(Host)


class Actor(scheduling.Worker):
    def __init__(self, node: Node, layout: Layout, launch: Launch, threads: Executor) -> None:
        super().__init__()
        self.node, self.layout, self._threads = node, layout, threads
        self.examination: Future[Fitness | LabError] | None = None
        self.is_lost = False
        self.complaint: str | None = None  # Of its node's disk.
        environment = (
            {"FFN_LAB_VERBOSE": "1"} if startup.flag_in_environment("FFN_LAB_VERBOSE") else {}
        )
        if node.gpus and not layout.gpus:  # Ray hides no GPU from an actor that asks for none.
            environment["CUDA_VISIBLE_DEVICES"] = ""
        offline = launch.offline or startup.flag_in_environment("FFN_LAB_OFFLINE")
        self._host = _HOST.options(
            scheduling_strategy=roster.on(node), **layout.resources(node)
        ).remote(
            worker.registered,
            replace(launch, plugins=(), offline=offline, node=node.name),
            environment,
        )
        self._asked, self.placed = time.monotonic(), self._host.sweep.remote().future()

    @property
    def is_queued(self) -> bool:
        """Whether it seems to wait for resources that other work on the cluster holds."""
        return not self.placed.done() and time.monotonic() - self._asked > _SECONDS_TO_BE_PLACED

    @property
    def finding(self) -> Fitness | BaseException | None:
        """What came of its examination, once that has ended."""
        if not (self.examination and self.examination.done()):
            return None
        return self.examination.exception() or self.examination.result()

    @property
    def fitness(self) -> Fitness | None:
        """None unless it can run trials."""
        found = self.finding
        is_sound = not (self.is_lost or self.complaint)
        return found if isinstance(found, Fitness) and not found.misfit and is_sound else None

    def examine(self, plan: "ray.ObjectRef[Plan]", parcel: "ray.ObjectRef[Any]") -> None:
        call = self._host.examine.remote(worker.examine, plan, parcel)
        self.examination = self._then(call, lambda found: found)

    def run(self, trial: Trial, folder: RunFolder) -> Future[RunFolder]:
        def receive(answer: tuple[bytes | None, LabError | None]) -> RunFolder:
            content, error = answer
            if isinstance(error, WriteError):
                self.complaint = error.cause
                raise LostError(f"On the node {self.node.name}: {error.cause}")
            if content:
                archives.unpack(content, folder.path, replace=True)
            if error:
                raise error
            return folder

        if self.needs_new_process(trial):  # Its host finds the same, and replaces the process.
            self.compiled.clear()
        self.compiled.add(trial.compiled_as)
        begun = archives.pack(folder.path, folder.path) if folder.has_begun else None
        call = self._host.run.remote(worker.run_trial, trial, folder.path, begun)
        self.work = future = self._then(call, receive)
        return future

    def interrupt(self) -> None:
        if not self.is_idle:
            self._host.interrupt.remote()

    def end(self) -> None:
        ray.kill(self._host)

    def _then(self, call: "ray.ObjectRef[Any]", take: Callable[[Any], _Result]) -> Future[_Result]:
        """`take` gets a thread of ours, since Ray's own would hold up every other answer."""
        future: Future[_Result] = Future()

        def finish(done: Future[Any]) -> None:
            try:
                future.set_result(take(self._answer(done)))
            except Exception as error:
                future.set_exception(error)

        def hand_over(done: Future[Any]) -> None:
            with contextlib.suppress(RuntimeError):  # The study has ended.
                self._threads.submit(finish, done)

        call.future().add_done_callback(hand_over)
        return future

    def _answer(self, done: Future[_Result]) -> _Result:
        try:
            return done.result()
        except ray.exceptions.RayTaskError as error:
            cause = f"{type(error.cause).__name__}: {first_line(error.cause)}"
            raise RunError(
                f"The worker on the node {self.node.name} failed with {cause}."
            ) from None
        except ray.exceptions.RayError as error:
            self.is_lost = True
            is_short = isinstance(error, ray.exceptions.OutOfMemoryError)
            what = "ran out of memory" if is_short else "is gone"
            raise LostError(f"Its worker on the node {self.node.name} {what}.") from None
