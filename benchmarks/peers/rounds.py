"""A peer's side of the benchmark: it works without end, and is timed whenever the driver asks."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable

WARM_UP_SECONDS = 0.5


class Rounds:
    """Call `tick` after each piece of work. It blocks between rounds, while others are timed.

    The driver writes a round's length in seconds, and reads one JSON line in return.
    """

    def __init__(self, params: int | None = None, finish: Callable[[], object] = lambda: 0) -> None:
        self._params = params
        self._finish = finish  # Waits for a GPU's queue.
        self._began: float | None = None
        self._seconds, self._work = WARM_UP_SECONDS, 0.0

    def tick(self, work: float) -> None:
        if self._began is None:
            self._finish()
            _send({"params": self._params})
        else:
            self._work += work
            if time.perf_counter() - self._began < self._seconds:
                return
            self._finish()
            rate = self._work / (time.perf_counter() - self._began)
            _send({"rate": rate, "peak_mb": _peak_mb()})
            line = sys.stdin.readline()
            if not line:
                os._exit(0)
            self._seconds = float(line)
        self._began, self._work = time.perf_counter(), 0.0


def _peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _send(message: dict[str, object]) -> None:
    print(f"\nrounds: {json.dumps(message)}", flush=True)
