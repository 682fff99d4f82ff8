"""A worker process on this machine.

Its pool is loky's. Python's own would run the user's script again in the process.
"""

import contextlib
import os
import re
import signal
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any

import loky

from ffn_lab.errors import RunError
from ffn_lab.studies.run.executors import Group, scheduling
from ffn_lab.studies.run.executors.launch import Launch, begin
from ffn_lab.system import network


class Process(scheduling.Worker):
    """It starts when it is needed, and is replaced after a failure."""

    def __init__(self, launch: Launch, environment: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self.launch = launch
        # loky would restart a process that grows, and with it drop the compiled model.
        self._environment = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18", "PYTHONFAULTHANDLER": ""}
        self._environment |= network.for_workers() | dict(environment or {})
        self._pool: loky.ProcessPoolExecutor | None = None
        self._pid = 0

    def run(self, group: Group, size: int) -> Future[None]:
        if self.needs_new_process(first := group[0][0]):
            self.end()
        future = self.call("run_group", group, size)
        self.compiled.add(first.compiled_as)
        return future

    def call(self, method: str, *args: object) -> Future[Any]:
        """Of the `Worker` in it."""
        if self._pool is None:
            self._pool = loky.ProcessPoolExecutor(
                1, initializer=begin, initargs=(os.getpid(),), env=self._environment
            )
            self._pid = self._pool.submit(os.getpid).result()
        try:
            pending = self._pool.submit(self.launch.work, method, *args)
        except loky.BrokenProcessPool:  # It died while it was idle.
            self.end()
            return self.call(method, *args)
        future: Future[Any] = Future()
        pending.add_done_callback(lambda done: _pass_on(done, future))
        self.work = future
        return future

    def interrupt(self) -> None:
        """A trial in progress answers this by saving."""
        if not self.is_idle:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGTERM)

    def close(self) -> None:
        self.interrupt()
        self.end()

    def end(self) -> None:
        try:
            wait([self.work] if self.work else [], scheduling.SECONDS_TO_SAVE)
        finally:
            if self._pool:
                self._pool.shutdown(kill_workers=True)
            self._pool, self.work, self.compiled = None, None, set()


def _pass_on(done: Future[Any], future: Future[Any]) -> None:
    """The same outcome, with a worker's death in the lab's words."""
    error = done.exception()
    if isinstance(error, loky.BrokenProcessPool):
        code = re.search(r"\((-?\d+)\)\}", str(error))
        status = f" with status {code[1]}" if code else ""
        future.set_exception(RunError(f"The worker process ended{status}. Was memory short?"))
    elif error:
        future.set_exception(error)
    else:
        future.set_result(done.result())
