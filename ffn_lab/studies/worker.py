"""A worker process: one JSON request a line on standard input, replies on standard output."""

import contextlib
import gc
import json
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ffn_lab import plugins, startup
from ffn_lab.config import Config, RuntimeConfig
from ffn_lab.errors import DivergedError, InterruptError, LabError, first_line
from ffn_lab.records import Record, RunFolder


class _Handlers:
    def __init__(self, offline: bool, send: Callable[[Record], None]) -> None:
        self._offline, self._send = offline, send
        self._session: Any = None

    def machine(self, runtime: Record, jobs: int | None) -> Record:
        from ffn_lab.studies import planner

        return planner.machine(RuntimeConfig.model_validate(runtime), jobs)

    def plan(self, configs: Record, budget: Any, repeats: int, jobs: int | None) -> Record:
        from ffn_lab.studies import planner

        parsed = {name: Config.model_validate(config) for name, config in configs.items()}
        return planner.plan_arms(parsed, budget, repeats, jobs, self._offline)

    def trial(self, config: Record, folder: str) -> Record:
        from ffn_lab.training import cluster
        from ffn_lab.workflows import session, train

        parsed, run = Config.model_validate(config), RunFolder(Path(folder))
        resume = (run.path / run.MARKER).exists()
        if self._session is None:
            self._session = session.Session(
                cluster.start(parsed.runtime, quiet=True), self._offline
            )
        try:
            with self._session.cluster.explaining_failures():
                train.execute(
                    self._session,
                    self._session.prepare(parsed),
                    run,
                    resume=resume,
                    on_progress=lambda step: self._send({"step": step}),
                )
        except DivergedError:
            pass  # A result like any other: its summary says so.
        gc.collect()  # A Keras model is full of cycles, and its weights are outside Python's count.
        return {}


def main() -> None:
    offline, *plugin_files = sys.argv[1:]
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a plug-in prints must not be read as a reply.
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()

    def send(message: Record) -> None:
        with contextlib.suppress(BrokenPipeError):
            replies.write(json.dumps(message) + "\n")

    handlers = _Handlers(offline == "True", send)
    try:
        startup.load_tensorflow()
        plugins.load(plugin_files)
        while True:
            request = json.loads(requests.get())
            send({"result": getattr(handlers, request.pop("do"))(**request)})
    except InterruptError:
        pass
    except LabError as error:
        send({"error": str(error), "exit_status": error.exit_status})
    except Exception as error:
        if startup.flag_in_environment("FFN_LAB_VERBOSE"):
            traceback.print_exc()
        send({"error": f"{type(error).__name__}: {first_line(error)}.", "exit_status": 1})
    os._exit(0)  # Nothing is left to save, and the listening thread holds standard input.


def _listen(requests: queue.SimpleQueue[str]) -> None:
    for line in sys.stdin:
        requests.put(line)
    # The study has ended, or died. A trial in progress answers this by saving.
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
