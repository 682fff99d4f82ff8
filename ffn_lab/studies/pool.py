"""Starts worker processes and talks to them."""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ffn_lab.errors import InputError, RunError
from ffn_lab.records import Record

_SECONDS_TO_SAVE = 60


@dataclass(frozen=True)
class Launch:
    """What every worker of a study is started with."""

    plugins: Sequence[str | Path]
    offline: bool


class Worker:
    """Its messages arrive in `inbox` as (worker, message). After an error, the process is gone."""

    def __init__(
        self,
        launch: Launch,
        inbox: "queue.SimpleQueue[tuple[Worker, Record]]",
        gpus: str | None = None,
    ) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if gpus is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpus
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "ffn_lab.studies.worker",
                str(launch.offline),
                *launch.plugins,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches the study alone, which then stops its workers.
        )
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()

    def send(self, do: str, **arguments: Any) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `_listen` reports the death.
            print(json.dumps({"do": do} | arguments), file=self._process.stdin, flush=True)

    def dismiss(self) -> None:
        """Ask the process to save and end."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def close(self) -> None:
        self.dismiss()
        try:
            self._process.wait(_SECONDS_TO_SAVE)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _listen(self, inbox: "queue.SimpleQueue[tuple[Worker, Record]]") -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                inbox.put((self, json.loads(line)))
        cause = f"The worker process ended with status {self._process.wait()}; was memory short?"
        inbox.put((self, {"error": cause, "exit_status": 1}))


def ask(launch: Launch, do: str, **arguments: Any) -> Record:
    """One request, in a process of its own, so that this one never takes a GPU's memory."""
    inbox: queue.SimpleQueue[tuple[Worker, Record]] = queue.SimpleQueue()
    with contextlib.closing(Worker(launch, inbox)) as worker:
        worker.send(do, **arguments)
        reply = inbox.get()[1]
    if "error" in reply:
        raise (InputError if reply["exit_status"] == 2 else RunError)(reply["error"])
    result: Record = reply["result"]
    return result


def gpus_for(job: int, gpus: int, each: int) -> str | None:
    """CUDA_VISIBLE_DEVICES for a job: its own GPUs, shared in turn when jobs outnumber them."""
    if not gpus:
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(gpus)]
    return ",".join(names[(job * each + offset) % gpus] for offset in range(each))
